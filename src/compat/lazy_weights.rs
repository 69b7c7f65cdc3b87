//! Finds the size of a `Linear`, and whether it trains, without drawing its weights.

use burn::module::{Module, Param};
use burn::nn::Linear;
use burn::tensor::Tensor;

/// Returns `[d_input, d_output]`. Until they are drawn, the weights of `LinearLayout::Col` give the
/// transposed shape that they have in files, and only their load mapper shows the layout.
pub(crate) fn weight_dims(Linear { weight, .. }: &Linear) -> [usize; 2] {
    let [rows, columns] = weight.lazy_shape().dims();
    match !weight.is_initialized() && is_column_major(weight) {
        true => [columns, rows],
        false => [rows, columns],
    }
}

/// Whether a tensor is transposed in files.
pub(crate) fn is_column_major<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    D == 2 && loaded_probe(param).dims()[0] == 2
}

/// Whether a tensor trains, or will once it is drawn or loaded.
pub(crate) fn will_train<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    let probe = (!param.is_initialized()).then(|| loaded_probe(param));
    // Only with autodiff does a tensor show that.
    Module::valid(probe.as_ref().unwrap_or(param))
        .train()
        .is_require_grad()
}

/// What a load makes of a small tensor whose sizes count up from one.
fn loaded_probe<const D: usize>(param: &Param<Tensor<D>>) -> Param<Tensor<D>> {
    let dims = std::array::from_fn::<_, D, _>(|axis| axis + 1);
    let probe = Tensor::zeros(dims, &param.lazy_device());
    param.clone().transform_for_load(probe, param.id)
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::nn::{LinearConfig, LinearLayout};

    #[test]
    fn both_layouts_give_their_size_and_stay_lazy() {
        for layout in [LinearLayout::Row, LinearLayout::Col] {
            let config = LinearConfig::new(3, 5).with_layout(layout);
            let linear = config.init(&burn::tensor::Device::flex());
            assert_eq!(super::weight_dims(&linear), [3, 5]);
            assert!(super::will_train(&linear.weight));
            assert!(!super::will_train(
                &linear.weight.clone().set_require_grad(false)
            ));
            assert!(!linear.weight.is_initialized());
        }
    }
}
