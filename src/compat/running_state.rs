//! Batch norm's statistics, which Burn updates late and shares among the copies of a model.

use std::any::Any;
use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::Tensor;

use super::device::catch_fault;

/// Applies the pending updates of every `RunningState` in `model`, as its next forward pass would.
///
/// Until then a visitor reads the old statistics, and any that a mapper writes are lost. Burn has no
/// call for this, but `valid` does it on the way.
pub(crate) fn apply_running_updates(model: &impl Module) {
    model.valid();
}

/// A snapshot of a model's drawn float parameters, which can be put back.
pub(crate) struct FloatSnapshot(HashMap<ParamId, Box<dyn Any + Send>>);

impl FloatSnapshot {
    pub fn of(model: &impl Module) -> Self {
        let mut floats = Self(HashMap::new());
        model.visit(&mut floats);
        floats
    }

    /// Copies of a model share their running statistics, so a change to a copy must be undone. That
    /// can only fail on a lost device, which the caller already has an error for.
    pub fn put_back(mut self, model: &impl Module) {
        drop(catch_fault(|| model.clone().map(&mut self)));
    }
}

impl ModuleVisitor for FloatSnapshot {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if param.is_initialized() {
            self.0.insert(param.id, Box::new(param.clone()));
        }
    }
}

impl ModuleMapper for FloatSnapshot {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let kept = self.0.get(&param.id).and_then(|kept| kept.downcast_ref());
        kept.cloned().unwrap_or(param)
    }
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::nn::BatchNormConfig;
    use burn::tensor::Device;

    use super::*;

    #[test]
    fn an_update_shows_once_it_is_applied_and_in_every_copy() {
        let device = Device::flex().autodiff();
        let norm = BatchNormConfig::new(1).with_momentum(0.5).init(&device);
        let mean = || norm.running_mean.value().into_scalar::<f32>();
        norm.forward(Tensor::<2>::from_floats([[2.0], [6.0]], &device));
        assert_eq!(mean(), 0.0);
        apply_running_updates(&norm);
        assert_eq!(mean(), 2.0);

        let (before, copy) = (FloatSnapshot::of(&norm), norm.clone());
        copy.forward(Tensor::<2>::from_floats([[6.0], [6.0]], &device));
        apply_running_updates(&copy);
        assert_eq!(mean(), 4.0);
        before.put_back(&norm);
        assert_eq!(mean(), 2.0);
    }
}
