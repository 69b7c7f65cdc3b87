//! What the public ops do alike with their arguments.

use burn::tensor::Tensor;

use super::flat;
use crate::layout::{Precision, WriteMode};

#[track_caller]
pub(super) fn check_residual<const D: usize>(
    operation: &str,
    input: &Tensor<D>,
    residual: &Tensor<D>,
) {
    assert!(
        input.dims() == residual.dims() && input.device() == residual.device(),
        "{operation}: the input is {:?} on {:?}, but the residual is {:?} on {:?}",
        input.dims(),
        input.device(),
        residual.dims(),
        residual.device(),
    );
}

/// Takes a kept residual, or zeros if there is none. One that does not fit stays where it is.
#[track_caller]
pub(super) fn take_residual<const D: usize>(
    operation: &str,
    kept: &mut Option<Tensor<D>>,
    input: &Tensor<D>,
) -> Tensor<D> {
    if let Some(residual) = kept {
        check_residual(operation, input, residual);
    }
    kept.take()
        .unwrap_or_else(|| input.clone().without_autodiff().zeros_like())
}

/// Runs a flat `decode` at `precision` on a destination of any shape and float type.
pub(super) fn write_into<const D: usize>(
    destination: Tensor<D>,
    precision: Precision,
    mode: WriteMode,
    decode: impl FnOnce(Tensor<1>, WriteMode) -> Tensor<1>,
) -> Tensor<D> {
    let (shape, dtype) = (destination.shape(), destination.dtype());
    if dtype.size() > precision.bytes() && mode == WriteMode::Add {
        // Adding at the lower precision would round the destination.
        let decoded = decode(
            flat::flatten(destination.clone(), precision),
            WriteMode::Overwrite,
        );
        return destination.without_autodiff() + decoded.cast(dtype).reshape(shape);
    }
    flat::cast(decode(flat::flatten(destination, precision), mode), dtype).reshape(shape)
}
