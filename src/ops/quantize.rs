//! Quantization with an explicit residual.

use burn::tensor::Tensor;

use super::arguments::{check_residual, write_into};
use super::{QuantizedMatrix, flat};
use crate::backends::check_support;
use crate::layout::{Columns, Precision, RecordFormat, WriteMode};
use crate::{Quantization, Result};

/// Quantizes `input + residual`, and returns the codes with the new residual.
///
/// Each run along the last dimension is a *column* with its own two bounds. The new residual is
/// `input + residual - unquantize(codes)`, so nothing is lost if you pass it to the next call.
/// Start from zeros, or let a [`Quantizer`](crate::Quantizer) keep it.
///
/// The new residual is f64 for f64 input and f32 for f32, f16 and bf16. It reuses the old one's
/// memory unless a clone of that is alive. Neither result is tracked by autodiff.
///
/// Below full width, a NaN or an infinity makes its whole column and that column's residual NaN.
///
/// # Errors
///
/// If the width exceeds the float type's, or this build has no kernels for the device.
///
/// # Panics
///
/// If the two tensors differ in shape or device.
///
/// # Example
///
/// ```
/// use burn::prelude::*;
/// use burn_compress::{Quantization, quantize, unquantize};
///
/// let input = Tensor::<2>::from_floats([[1.0, 3.0, -2.0, -6.0]], &Device::flex());
/// let (codes, residual) = quantize(input.clone(), input.zeros_like(), Quantization::new(1)?)?;
///
/// assert_eq!(unquantize(&codes).try_into_vec_as::<f32>()?, [2.0, 2.0, -4.0, -4.0]);
/// assert_eq!(residual.try_into_vec_as::<f32>()?, [-1.0, 1.0, 2.0, -2.0]);
/// # Ok::<(), burn_compress::BoxError>(())
/// ```
pub fn quantize<const D: usize>(
    input: Tensor<D>,
    residual: Tensor<D>,
    quantization: Quantization,
) -> Result<(QuantizedMatrix, Tensor<D>)> {
    let format = check_input(&input, quantization)?;
    check_residual("quantize", &input, &residual);
    Ok(quantize_checked(input, residual, quantization, format))
}

pub(super) fn check_input<const D: usize>(
    input: &Tensor<D>,
    quantization: Quantization,
) -> Result<RecordFormat> {
    let precision = Precision::of(input.dtype())?;
    check_support(&input.device(), precision, input.shape().num_elements())?;
    RecordFormat::new(quantization.bits(), precision)
}

pub(super) fn quantize_checked<const D: usize>(
    input: Tensor<D>,
    residual: Tensor<D>,
    quantization: Quantization,
    format: RecordFormat,
) -> (QuantizedMatrix, Tensor<D>) {
    let (shape, device) = (input.shape(), input.device().without_autodiff());
    let dims @ [count, len] = matrix_dims(&input);
    if count * len == 0 {
        let residual = Tensor::zeros(shape, (&device, format.precision.float()));
        return (QuantizedMatrix::empty(dims, format, device), residual);
    }
    let (records, residual) = flat::quantize(
        flat::Operands::onto_residual(
            flat::flatten(input, format.precision),
            flat::flatten(residual, format.precision),
        ),
        &Columns::uniform(count, len),
        format,
        quantization.statistic(),
    );
    (
        QuantizedMatrix::new(records, dims, format),
        residual.reshape(shape),
    )
}

/// Decodes `matrix` into a new tensor of its [`dims`](QuantizedMatrix::dims) and
/// [`dtype`](QuantizedMatrix::dtype), on its device.
///
/// Code `q` becomes `lower + (q + 0.5) * (upper - lower) / cells`, with 2 cells at 1 bit and
/// `2^bits - 1` otherwise. See [`quantize`] for an example.
pub fn unquantize(matrix: &QuantizedMatrix) -> Tensor<2> {
    let destination = Tensor::empty(matrix.dims(), (&matrix.device(), matrix.dtype()));
    unquantize_into(matrix, destination)
}

/// Decodes `matrix` over `destination`, whose memory is reused unless a clone of it is alive.
///
/// The result has the destination's shape and float type, and is not tracked by autodiff.
///
/// # Panics
///
/// If the destination is on another device, or its last dimension and the product of the others
/// are not the matrix's.
pub fn unquantize_into<const D: usize>(
    matrix: &QuantizedMatrix,
    destination: Tensor<D>,
) -> Tensor<D> {
    write(matrix, destination, WriteMode::Overwrite)
}

/// Adds the decoded `matrix` to `destination`, in one pass. Otherwise like [`unquantize_into`].
///
/// ```
/// use burn::prelude::*;
/// use burn_compress::{Quantization, quantize, unquantize_add};
///
/// let input = Tensor::<1>::from_floats([1.0, 3.0, -4.0], &Device::flex());
/// let (codes, _) = quantize(input.clone(), input.zeros_like(), Quantization::new(1)?)?;
///
/// let sum = unquantize_add(&codes, input.ones_like());
/// assert_eq!(sum.try_into_vec_as::<f32>()?, [3.0, 3.0, -3.0]);
/// # Ok::<(), burn_compress::BoxError>(())
/// ```
pub fn unquantize_add<const D: usize>(
    matrix: &QuantizedMatrix,
    destination: Tensor<D>,
) -> Tensor<D> {
    write(matrix, destination, WriteMode::Add)
}

fn write<const D: usize>(
    matrix: &QuantizedMatrix,
    destination: Tensor<D>,
    mode: WriteMode,
) -> Tensor<D> {
    assert!(
        matrix_dims(&destination) == matrix.dims() && destination.device() == matrix.device(),
        "unquantize: the matrix is {:?} on {:?}, but the destination is {:?} on {:?}",
        matrix.dims(),
        matrix.device(),
        destination.dims(),
        destination.device(),
    );
    let Some(records) = matrix.records() else {
        return destination.without_autodiff();
    };
    let format = matrix.format();
    write_into(destination, format.precision, mode, |values, mode| {
        flat::unquantize(records, values, &matrix.columns(), format, mode)
    })
}

/// The number of columns and their length.
fn matrix_dims<const D: usize>(tensor: &Tensor<D>) -> [usize; 2] {
    match tensor.dims().split_last() {
        Some((&len, leading)) => [leading.iter().product(), len],
        None => [1, 1],
    }
}
