//! The extension's ops on flat tensors, for callers that have checked their arguments.

use burn::backend::Dispatch;
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use super::CompressionOps;
use crate::layout::{Columns, Precision, RecordFormat, SparseFormat, Statistic, WriteMode};

/// A tensor as the ops take it: flat, at working precision and free of autodiff.
pub(crate) fn flatten<const D: usize>(tensor: Tensor<D>, precision: Precision) -> Tensor<1> {
    let len = tensor.shape().num_elements();
    cast(tensor.without_autodiff().reshape([len]), precision.float())
}

/// Casts only if needed, since a backend may copy even to the same type.
pub(crate) fn cast<const D: usize>(tensor: Tensor<D>, dtype: DType) -> Tensor<D> {
    match tensor.dtype() == dtype {
        true => tensor,
        false => tensor.cast(dtype),
    }
}

/// Burn's `cat` copies even a single tensor.
pub(crate) fn joined<const D: usize, K: Basic>(
    parts: Vec<Tensor<D, K>>,
    axis: usize,
) -> Tensor<D, K> {
    match <[_; 1]>::try_from(parts) {
        Ok([whole]) => whole,
        Err(parts) => Tensor::cat(parts, axis),
    }
}

/// Flex's own `zeros` and `empty` allocate twice and copy, which for a moment takes double.
pub(crate) fn zeros(len: usize, dtype: DType, device: &Device) -> Tensor<1> {
    Tensor::full([len], 0.0, (device, dtype))
}

/// A flat tensor of `bytes`, whose length is a multiple of the type's size.
pub(crate) fn upload<K: Basic>(bytes: Vec<u8>, dtype: DType, device: &Device) -> Tensor<1, K> {
    let len = bytes.len() / dtype.size();
    Tensor::from_data(
        TensorData::from_bytes_vec(bytes, [len], dtype),
        (device, dtype),
    )
}

pub(crate) fn quantize(
    (input, scale): (Tensor<1>, f64),
    residual: Tensor<1>,
    columns: &Columns,
    format: RecordFormat,
    statistic: Statistic,
) -> (Tensor<1, Int>, Tensor<1>) {
    let (input, residual) = (input.into_dispatch(), residual.into_dispatch());
    let (records, residual) =
        Dispatch::quantize_columns(input, scale, residual, columns.clone(), format, statistic);
    (
        Tensor::from_dispatch(records),
        Tensor::from_dispatch(residual),
    )
}

pub(crate) fn unquantize(
    records: Tensor<1, Int>,
    values: Tensor<1>,
    columns: &Columns,
    format: RecordFormat,
    mode: WriteMode,
) -> Tensor<1> {
    let (records, values) = (records.into_dispatch(), values.into_dispatch());
    Tensor::from_dispatch(Dispatch::unquantize_columns(
        records,
        values,
        columns.clone(),
        format,
        mode,
    ))
}

pub(crate) fn narrow_to_bf16(
    (input, scale): (Tensor<1>, f64),
    residual: Tensor<1>,
    precision: Precision,
) -> (Tensor<1, Int>, Tensor<1>) {
    let (input, residual) = (input.into_dispatch(), residual.into_dispatch());
    let (words, residual) = Dispatch::narrow_to_bf16(input, scale, residual, precision);
    (
        Tensor::from_dispatch(words),
        Tensor::from_dispatch(residual),
    )
}

pub(crate) fn widen_from_bf16(
    words: Tensor<1, Int>,
    values: Tensor<1>,
    precision: Precision,
    mode: WriteMode,
) -> Tensor<1> {
    let (words, values) = (words.into_dispatch(), values.into_dispatch());
    Tensor::from_dispatch(Dispatch::widen_from_bf16(words, values, precision, mode))
}

pub(crate) fn top_k(
    (input, scale): (Tensor<1>, f64),
    residual: Tensor<1>,
    columns: &Columns,
    format: SparseFormat,
) -> (Tensor<1, Int>, Tensor<1>) {
    let (input, residual) = (input.into_dispatch(), residual.into_dispatch());
    let (records, residual) =
        Dispatch::select_columns(input, scale, residual, columns.clone(), format);
    (
        Tensor::from_dispatch(records),
        Tensor::from_dispatch(residual),
    )
}

pub(crate) fn scatter(
    records: Tensor<1, Int>,
    values: Tensor<1>,
    columns: &Columns,
    format: SparseFormat,
    mode: WriteMode,
) -> Tensor<1> {
    let (records, values) = (records.into_dispatch(), values.into_dispatch());
    Tensor::from_dispatch(Dispatch::scatter_columns(
        records,
        values,
        columns.clone(),
        format,
        mode,
    ))
}
