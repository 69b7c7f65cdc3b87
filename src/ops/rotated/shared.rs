//! One input for several layers.

use std::cell::RefCell;
use std::rc::Rc;

use burn::backend::{Dispatch, DispatchTensor};
use burn::tensor::{DType, Tensor};

use super::RotatedWeights;
use crate::backends::{RotatedOps, len_limit};
use crate::ops::convert;

/// Each row's words, scale and offset.
type Rows = [DispatchTensor; 3];

/// An input that is rounded once for all weights that were [rounded together](RotatedWeights::encode_together).
/// Its clones share that.
#[derive(Clone)]
pub(crate) struct SharedInput<const D: usize> {
    floats: Tensor<D>,
    rounded: Rc<RefCell<Vec<(u64, Rows)>>>,
}

impl<const D: usize> SharedInput<D> {
    pub fn new(floats: Tensor<D>) -> Self {
        let rounded = Rc::default();
        Self { floats, rounded }
    }

    pub fn floats(&self) -> &Tensor<D> {
        &self.floats
    }

    /// `None` if the weights share no terms, or if the input is empty, needs bands or does not fit them.
    pub fn rounded_for(&self, weights: &RotatedWeights) -> Option<Rows> {
        let (key, dims) = (weights.input_key()?, self.floats.dims());
        let ([padded_len, channels], device) = (weights.packed().dims(), weights.packed().device());
        let rows: usize = dims[..D - 1].iter().product();
        let fits = dims[D - 1] == weights.dims()[0]
            && self.floats.device().without_autodiff() == device
            && self.floats.dtype().is_float()
            && (1..len_limit(&device)).contains(&rows.saturating_mul(padded_len.max(channels)));
        if !fits {
            return None;
        }
        let mut rounded = self.rounded.borrow_mut();
        if let Some((_, rows)) = rounded.iter().find(|(known, _)| *known == key) {
            return Some(rows.clone());
        }
        let input = convert(self.floats.clone().without_autodiff(), DType::F32);
        let [_, _, terms, _] = weights.dispatched();
        let rows = Rows::from(Dispatch::round_input(input.into_dispatch(), terms));
        rounded.push((key, rows.clone()));
        Some(rows)
    }

    /// The bits of [`RotatedWeights::multiply`], if the rounding can be shared.
    pub fn times(&self, weights: &RotatedWeights) -> Option<Tensor<D>> {
        let [words, row_scales, offsets] = self.rounded_for(weights)?;
        let [packed, scales, terms, bias] = weights.dispatched();
        let output =
            Dispatch::multiply_rounded(words, row_scales, offsets, packed, scales, terms, bias);
        Some(convert(Tensor::from_dispatch(output), self.floats.dtype()))
    }
}
