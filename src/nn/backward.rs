//! How a layer that trains makes the products of its backward pass.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use crate::backends::{GradientProduct, len_limit};
use crate::layout::Rotation;
use crate::ops::{TransposedWeights, weight_product};

/// What the backward pass of a [`QuantizedLinear`](crate::QuantizedLinear) multiplies.
///
/// It has two products: one for the gradient of the input, and one for that of the weights. In int8,
/// each is off by about 1%, whatever the layer's [`LinearPrecision`](crate::LinearPrecision). At the default one,
/// pruned or masked weights give the input's gradient in floats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum BackwardPrecision {
    /// Both in floats, as `Linear` has them.
    #[default]
    Float,
    /// The input's gradient in int8, and the weights' in floats.
    Int8InputGradient,
    /// Both in int8. The layer then keeps a byte for each value of its input, and not the floats.
    Int8,
}

/// The backward pass of one set of float weights.
#[derive(Debug, Default)]
pub(super) struct Backward {
    /// The calls in one graph share these, and they go with that graph.
    transposed: Mutex<Weak<TransposedWeights>>,
}

impl Backward {
    /// The products for the gradients of `input` and of `weights`, or none for floats.
    ///
    /// Rounding would fill the zeros of masked weights, as it would in the forward pass.
    pub fn products(
        &self,
        precision: BackwardPrecision,
        input: &Tensor<2>,
        (weights, is_masked): (&Tensor<2>, bool),
    ) -> [Option<GradientProduct>; 2] {
        if precision == BackwardPrecision::Float || !fits_kernels(input, weights) {
            return [None, None];
        }
        let has_weight_product = precision == BackwardPrecision::Int8 && weights.is_tracked();
        [
            (input.is_tracked() && !is_masked).then(|| self.transposed(weights).input_product()),
            has_weight_product.then(|| weight_product(input.clone())),
        ]
    }

    fn transposed(&self, weights: &Tensor<2>) -> Arc<TransposedWeights> {
        let mut shared = self
            .transposed
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let transposed = shared.upgrade();
        let transposed =
            transposed.unwrap_or_else(|| Arc::new(TransposedWeights::new(weights.clone())));
        *shared = Arc::downgrade(&transposed);
        transposed
    }
}

/// A GPU's kernels have a limit on a tensor's size, and Burn's float product serves beyond it.
fn fits_kernels(input: &Tensor<2>, weights: &Tensor<2>) -> bool {
    let ([rows, _], [inputs, outputs]) = (input.dims(), weights.dims());
    let mut sizes = [rows, inputs, outputs].map(|len| Rotation { len }.padded_len());
    sizes.sort_unstable();
    sizes[1].saturating_mul(sizes[2]) < len_limit(&input.device())
}
