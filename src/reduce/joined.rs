//! Flat tensors that lie back to back in one, so that one launch serves them all.

use burn::tensor::{Device, Tensor};

use crate::ops::flat;

/// Joins tensors of the given lengths. `None` is zero, there and in the result.
pub(super) fn join(
    tensors: Vec<Option<Tensor<1>>>,
    lens: &[usize],
    device: &Device,
) -> Option<Tensor<1>> {
    let dtype = tensors.iter().flatten().next()?.dtype();
    let parts = tensors.into_iter().zip(lens).filter(|&(_, &len)| len > 0);
    let parts =
        parts.map(|(tensor, &len)| tensor.unwrap_or_else(|| flat::zeros(len, dtype, device)));
    Some(flat::joined(parts.collect(), 0))
}

/// The reverse of `join`.
pub(super) fn split(
    joined: Option<Tensor<1>>,
    lens: &[usize],
) -> impl Iterator<Item = Option<Tensor<1>>> {
    let mut end = 0;
    lens.iter().map(move |&len| {
        end += len;
        let whole = joined.clone().filter(|_| len > 0)?;
        Some(if whole.dims() == [len] {
            whole
        } else {
            whole.narrow(0, end - len, len)
        })
    })
}
