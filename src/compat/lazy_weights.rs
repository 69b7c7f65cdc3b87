//! Finds the size of a `Linear` without drawing its weights.

use burn::nn::Linear;
use burn::tensor::Tensor;

/// Returns `[d_input, d_output]`. Until they are drawn, the weights of `LinearLayout::Col` give the
/// transposed shape that they have in files, and only their load mapper shows the layout.
pub(crate) fn weight_dims(Linear { weight, .. }: &Linear) -> [usize; 2] {
    let [rows, columns] = weight.lazy_shape().dims();
    if !weight.is_initialized() {
        let probe = Tensor::zeros([1, 2], &weight.lazy_device());
        if weight.clone().transform_for_load(probe, weight.id).dims() == [2, 1] {
            return [columns, rows];
        }
    }
    [rows, columns]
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
            assert!(!linear.weight.is_initialized());
        }
    }
}
