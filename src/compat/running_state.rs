//! Brings batch norm's statistics up to date.

use burn::module::Module;

/// Applies the pending updates of every `RunningState` in `model`, as its next forward pass would.
///
/// Until then a visitor reads the old statistics, and any that a mapper writes are lost. Burn has no
/// call for this, but `valid` does it on the way.
pub(crate) fn apply_running_updates(model: &impl Module) {
    model.valid();
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::nn::BatchNormConfig;
    use burn::tensor::{Device, Tensor};

    use super::*;

    #[test]
    fn an_update_shows_only_once_it_is_applied() {
        let device = Device::flex().autodiff();
        let norm = BatchNormConfig::new(1).with_momentum(0.5).init(&device);
        let mean = || norm.running_mean.value().into_scalar::<f32>();
        norm.forward(Tensor::<2>::from_floats([[2.0], [6.0]], &device));
        assert_eq!(mean(), 0.0);
        apply_running_updates(&norm);
        assert_eq!(mean(), 2.0);
    }
}
