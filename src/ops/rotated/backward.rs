//! The two products of a layer's backward pass, in int8.
//!
//! Each rounds both its factors afresh along the axis that it sums over, so every value of the result
//! has scales of its own. An input or an output that is zero throughout gets a gradient of exactly zero.

use std::sync::{Arc, OnceLock};

use burn::backend::{Dispatch, DispatchTensor};
use burn::tensor::{DType, Tensor};

use crate::backends::{GradientProduct, RotatedOps};
use crate::ops::integer::operands::convert;

/// The known factor of a product, rounded along the axis that the product sums over.
#[derive(Debug)]
struct Factor {
    words: DispatchTensor,
    scales: DispatchTensor,
    /// What was taken out at each place on that axis. The gradient is multiplied by it instead, so
    /// that a large channel or row does not swamp a small one that has a large gradient. It is a
    /// mean, since one outlier must not make its whole row count as large.
    sizes: DispatchTensor,
    is_packed: bool,
}

impl Factor {
    /// The product sums over the rows of `matrix`.
    fn new(matrix: Tensor<2>, is_packed: bool) -> Self {
        let matrix = convert(matrix.without_autodiff().dequantize(), DType::F32);
        let sizes = Dispatch::mean_magnitudes(matrix.clone().transpose().into_dispatch());
        let inverses = Tensor::<1>::from_dispatch(sizes.clone())
            .clamp_min(f32::MIN_POSITIVE)
            .recip();
        let (matrix, inverses) = (matrix.into_dispatch(), inverses.into_dispatch());
        let (words, scales) = Dispatch::encode_rotated_columns(matrix, inverses, is_packed);
        Self {
            words,
            scales,
            sizes,
            is_packed,
        }
    }

    /// A packed factor gives the result's columns, and any other its rows.
    fn times(&self, gradient: Tensor<2>) -> Tensor<2> {
        let dtype = gradient.dtype();
        let gradient = convert(gradient, DType::F32).into_dispatch();
        let own = (self.words.clone(), self.scales.clone());
        let other = Dispatch::encode_rotated_columns(gradient, self.sizes.clone(), !self.is_packed);
        let (left, right) = if self.is_packed {
            (other, own)
        } else {
            (own, other)
        };
        let product = Dispatch::multiply_encoded(left.0, left.1, right.0, right.1);
        convert(Tensor::from_dispatch(product), dtype)
    }
}

/// A layer's weights for its input's gradient. The first backward pass that needs them rounds them.
#[derive(Debug)]
pub(crate) struct TransposedWeights {
    matrix: Tensor<2>,
    rounded: OnceLock<Factor>,
}

impl TransposedWeights {
    /// `matrix` has a column for each channel.
    pub fn new(matrix: Tensor<2>) -> Self {
        Self {
            matrix: matrix.without_autodiff(),
            rounded: OnceLock::new(),
        }
    }

    pub fn input_product(self: Arc<Self>) -> GradientProduct {
        GradientProduct(Arc::new(move |gradient| {
            let round = || Factor::new(self.matrix.clone().transpose(), true);
            self.rounded.get_or_init(round).times(gradient.transpose())
        }))
    }
}

/// Rounds `input` now, so that the backward pass keeps a byte for each of its values.
pub(crate) fn weight_product(input: Tensor<2>) -> GradientProduct {
    let input = Factor::new(input, false);
    GradientProduct(Arc::new(move |gradient| input.times(gradient)))
}
