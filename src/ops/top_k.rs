//! Top-K selection with an explicit residual.

use burn::tensor::Tensor;

use super::arguments::{check_residual, write_into};
use super::{SparseTensor, flat};
use crate::layout::{Precision, WriteMode};
use crate::{Result, TopK};

/// Selects the largest magnitudes of `input + residual`, and returns them with the new residual.
///
/// The selection is exact. Ties go to the lower index of the flattened tensor, so every backend
/// picks the same values. NaN counts as larger than infinity. The new residual is
/// `input + residual - scatter(selected)`; start from zeros, or let a
/// [`Sparsifier`](crate::Sparsifier) keep it. Types and memory are as for
/// [`quantize`](crate::quantize).
///
/// # Errors
///
/// If this build has no kernels for the device, or a block has 2^32 values or more.
///
/// # Panics
///
/// If the two tensors differ in shape or device.
///
/// # Example
///
/// ```
/// use burn::prelude::*;
/// use burn_compress::{TopK, scatter, top_k};
///
/// let input = Tensor::<1>::from_floats([1.0, -3.0, 2.0, -2.0], &Device::flex());
/// let (selected, residual) = top_k(input.clone(), input.zeros_like(), TopK::global(2))?;
///
/// assert_eq!(selected.indices()?, [1, 2]);
/// assert_eq!(scatter(&selected).try_into_vec_as::<f32>()?, [0.0, -3.0, 2.0, 0.0]);
/// assert_eq!(residual.try_into_vec_as::<f32>()?, [1.0, 0.0, 0.0, -2.0]);
/// # Ok::<(), burn_compress::BoxError>(())
/// ```
pub fn top_k<const D: usize>(
    input: Tensor<D>,
    residual: Tensor<D>,
    selection: TopK,
) -> Result<(SparseTensor, Tensor<D>)> {
    let unfilled = check_input(&input, selection)?;
    check_residual("top_k", &input, &residual);
    Ok(top_k_checked(input, residual, unfilled))
}

/// The result's description, with no records yet.
pub(super) fn check_input<const D: usize>(
    input: &Tensor<D>,
    selection: TopK,
) -> Result<SparseTensor> {
    SparseTensor::unfilled(
        input.shape().num_elements(),
        selection,
        Precision::of(input.dtype())?,
        &input.device(),
    )
}

pub(super) fn top_k_checked<const D: usize>(
    input: Tensor<D>,
    residual: Tensor<D>,
    mut sparse: SparseTensor,
) -> (SparseTensor, Tensor<D>) {
    let (shape, format) = (input.shape(), sparse.format());
    if sparse.is_empty() {
        let residual = Tensor::zeros(shape, (&sparse.device(), sparse.dtype()));
        return (sparse, residual);
    }
    let (input, residual) = (
        flat::flatten(input, format.precision),
        flat::flatten(residual, format.precision),
    );
    if sparse.entries() == 0 {
        return (sparse, (input + residual).reshape(shape));
    }
    let operands = flat::Operands::onto_residual(input, residual);
    let (records, residual) = flat::top_k(operands, &sparse.columns(), format);
    sparse.records = Some(records);
    (sparse, residual.reshape(shape))
}

/// The selected values in a new flat tensor, with zeros for the rest. See [`top_k`] for an example.
pub fn scatter(sparse: &SparseTensor) -> Tensor<1> {
    scatter_into(
        sparse,
        Tensor::empty([sparse.len()], (&sparse.device(), sparse.dtype())),
    )
}

/// Writes the selected values over `destination`, and zeros over the rest of it.
///
/// The result has the destination's shape and float type, and is not tracked by autodiff. It
/// reuses the destination's memory unless a clone of that is alive.
///
/// # Panics
///
/// If the destination is on another device or has another number of values.
pub fn scatter_into<const D: usize>(sparse: &SparseTensor, destination: Tensor<D>) -> Tensor<D> {
    write(sparse, destination, WriteMode::Overwrite)
}

/// Adds the selected values to `destination`. Otherwise like [`scatter_into`].
pub fn scatter_add<const D: usize>(sparse: &SparseTensor, destination: Tensor<D>) -> Tensor<D> {
    write(sparse, destination, WriteMode::Add)
}

fn write<const D: usize>(
    sparse: &SparseTensor,
    destination: Tensor<D>,
    mode: WriteMode,
) -> Tensor<D> {
    assert!(
        destination.shape().num_elements() == sparse.len()
            && destination.device() == sparse.device(),
        "scatter: the source has {} values on {:?}, but the destination is {:?} on {:?}",
        sparse.len(),
        sparse.device(),
        destination.dims(),
        destination.device(),
    );
    match (sparse.records.clone(), mode) {
        (None, WriteMode::Add) => destination.without_autodiff(),
        (None, WriteMode::Overwrite) => destination.without_autodiff().zeros_like(),
        (Some(records), _) => write_into(
            destination,
            sparse.format().precision,
            mode,
            |values, mode| flat::scatter(records, values, &sparse.columns(), sparse.format(), mode),
        ),
    }
}
