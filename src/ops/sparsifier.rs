use burn::tensor::Tensor;

use super::arguments::take_residual;
use super::top_k::{check_input, top_k_checked};
use crate::{Result, SparseTensor, TopK};

/// Selects from a series of tensors of one shape, and carries what each leaves into the next.
///
/// ```
/// use burn::prelude::*;
/// use burn_compress::{Sparsifier, TopK};
///
/// let gradient = Tensor::<1>::from_floats([3.0, 2.0], &Device::flex());
/// let mut sparsifier = Sparsifier::new(TopK::global(1));
/// assert_eq!(sparsifier.top_k(gradient.clone())?.indices()?, [0]);
/// // The smaller value has now built up to 4.
/// assert_eq!(sparsifier.top_k(gradient)?.indices()?, [1]);
/// # Ok::<(), burn_compress::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Sparsifier<const D: usize> {
    selection: TopK,
    residual: Option<Tensor<D>>,
}

impl<const D: usize> Sparsifier<D> {
    /// A sparsifier with no residual yet. The first input sets the shape and the device.
    pub fn new(selection: TopK) -> Self {
        Self {
            selection,
            residual: None,
        }
    }

    /// Changes the selection, and keeps the residual.
    pub fn set_selection(&mut self, selection: TopK) {
        self.selection = selection;
    }

    /// Calls [`top_k`](crate::top_k) with the residual kept here. An error or a panic over the
    /// arguments leaves the residual as it was.
    pub fn top_k(&mut self, input: Tensor<D>) -> Result<SparseTensor> {
        let unfilled = check_input(&input, self.selection)?;
        let residual = take_residual("top_k", &mut self.residual, &input);
        let (sparse, residual) = top_k_checked(input, residual, unfilled);
        self.residual = Some(residual);
        Ok(sparse)
    }

    /// What has come in and not yet gone out, or `None` before the first input and after a reset.
    ///
    /// Holding it across the next [`top_k`](Self::top_k) costs that call a copy.
    pub fn residual(&self) -> Option<Tensor<D>> {
        self.residual.clone()
    }

    /// Discards the residual. The next input may have any shape and device.
    pub fn reset_residual(&mut self) {
        self.residual = None;
    }
}
