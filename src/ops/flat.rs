//! The backends' ops on flat tensors, for callers that have checked their arguments.

use burn::backend::{Dispatch, DispatchTensor};
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use crate::backends::{CompressionOps, is_gpu};
use crate::layout::{
    BandFormat, Basis, Columns, LowRank, Precision, RecordFormat, SparseFormat, Statistic,
    WriteMode,
};

/// A tensor as the ops take it: flat, at working precision and free of autodiff.
pub(crate) fn flatten<const D: usize>(tensor: Tensor<D>, precision: Precision) -> Tensor<1> {
    let len = tensor.shape().num_elements();
    cast(tensor.without_autodiff().reshape([len]), precision.float())
}

/// Casts only if needed, since a backend may copy even to the same type.
pub(crate) fn cast<const D: usize>(tensor: Tensor<D>, dtype: DType) -> Tensor<D> {
    if tensor.dtype() == dtype {
        tensor
    } else {
        tensor.cast(dtype)
    }
}

/// Concatenates, but returns a single part as it is, which Burn's `cat` would copy.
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

/// A tensor that is about to be overwritten. On a GPU it takes no launch.
pub(crate) fn scratch(len: usize, dtype: DType, device: &Device) -> Tensor<1> {
    if is_gpu(device) {
        Tensor::empty([len], (device, dtype))
    } else {
        zeros(len, dtype, device)
    }
}

/// A flat tensor of `bytes`, whose length is a multiple of the type's size.
pub(crate) fn upload<K: Basic>(bytes: Vec<u8>, dtype: DType, device: &Device) -> Tensor<1, K> {
    let len = bytes.len() / dtype.size();
    Tensor::from_data(
        TensorData::from_bytes_vec(bytes, [len], dtype),
        (device, dtype),
    )
}

/// What an encoder works on: `scale * values + addend`. It returns what its records lack, in the
/// memory of `values` if nobody shares them.
pub(crate) struct Operands {
    pub values: Tensor<1>,
    pub scale: f64,
    pub addend: Tensor<1>,
}

impl Operands {
    /// The new residual takes the place of the old one, and the input stays.
    pub fn onto_residual(input: Tensor<1>, residual: Tensor<1>) -> Self {
        Self {
            values: residual,
            scale: 1.0,
            addend: input,
        }
    }

    fn encode<K: Basic>(
        self,
        op: impl FnOnce(DispatchTensor, f64, DispatchTensor) -> (DispatchTensor, DispatchTensor),
    ) -> (Tensor<1, K>, Tensor<1>) {
        let (values, addend) = (self.values.into_dispatch(), self.addend.into_dispatch());
        let (records, residual) = op(values, self.scale, addend);
        (
            Tensor::from_dispatch(records),
            Tensor::from_dispatch(residual),
        )
    }
}

fn decode(
    records: Tensor<1, Int>,
    values: Tensor<1>,
    op: impl FnOnce(DispatchTensor, DispatchTensor) -> DispatchTensor,
) -> Tensor<1> {
    Tensor::from_dispatch(op(records.into_dispatch(), values.into_dispatch()))
}

pub(crate) fn quantize(
    operands: Operands,
    columns: &Columns,
    format: RecordFormat,
    statistic: Statistic,
) -> (Tensor<1, Int>, Tensor<1>) {
    operands.encode(|values, scale, addend| {
        Dispatch::quantize_columns(values, scale, addend, columns.clone(), format, statistic)
    })
}

pub(crate) fn unquantize(
    records: Tensor<1, Int>,
    values: Tensor<1>,
    columns: &Columns,
    format: RecordFormat,
    mode: WriteMode,
) -> Tensor<1> {
    decode(records, values, |records, values| {
        Dispatch::unquantize_columns(records, values, columns.clone(), format, mode)
    })
}

pub(crate) fn encode_bands(
    operands: Operands,
    bands: &Columns,
    format: BandFormat,
) -> (Tensor<1, Int>, Tensor<1>) {
    operands.encode(|values, scale, addend| {
        Dispatch::encode_bands(values, scale, addend, bands.clone(), format)
    })
}

pub(crate) fn decode_bands(
    records: Tensor<1, Int>,
    values: Tensor<1>,
    bands: &Columns,
    format: BandFormat,
) -> Tensor<1> {
    decode(records, values, |records, values| {
        Dispatch::decode_bands(records, values, bands.clone(), format)
    })
}

pub(crate) fn multiply_rows(
    operands: Operands,
    right: Tensor<1>,
    format: LowRank,
) -> (Tensor<1>, Tensor<1>) {
    operands.encode(|values, scale, addend| {
        Dispatch::multiply_rows(values, scale, addend, right.into_dispatch(), format)
    })
}

pub(crate) fn multiply_columns(matrix: Tensor<1>, left: Tensor<1>, format: LowRank) -> Tensor<1> {
    let (matrix, left) = (matrix.into_dispatch(), left.into_dispatch());
    Tensor::from_dispatch(Dispatch::multiply_columns(matrix, left, format))
}

pub(crate) fn expand(
    factors: [Tensor<1>; 2],
    scale: f64,
    values: Tensor<1>,
    format: LowRank,
    mode: WriteMode,
) -> Tensor<1> {
    let ([left, right], values) = (factors.map(Tensor::into_dispatch), values.into_dispatch());
    Tensor::from_dispatch(Dispatch::expand_factors(
        left, right, scale, values, format, mode,
    ))
}

pub(crate) fn orthonormalize(vectors: Tensor<1>, basis: Basis) -> Tensor<1> {
    Tensor::from_dispatch(Dispatch::orthonormalize(vectors.into_dispatch(), basis))
}

pub(crate) fn narrow_to_bf16(
    operands: Operands,
    precision: Precision,
) -> (Tensor<1, Int>, Tensor<1>) {
    operands
        .encode(|values, scale, addend| Dispatch::narrow_to_bf16(values, scale, addend, precision))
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
    operands: Operands,
    columns: &Columns,
    format: SparseFormat,
) -> (Tensor<1, Int>, Tensor<1>) {
    operands.encode(|values, scale, addend| {
        Dispatch::select_columns(values, scale, addend, columns.clone(), format)
    })
}

pub(crate) fn scatter(
    records: Tensor<1, Int>,
    values: Tensor<1>,
    columns: &Columns,
    format: SparseFormat,
    mode: WriteMode,
) -> Tensor<1> {
    decode(records, values, |records, values| {
        Dispatch::scatter_columns(records, values, columns.clone(), format, mode)
    })
}

pub(crate) fn add_rows(rows: Tensor<1>, len: usize, precision: Precision) -> Tensor<1> {
    Tensor::from_dispatch(Dispatch::add_rows(rows.into_dispatch(), len, precision))
}

/// The L2 norm of each row, with no square that could overflow.
pub(crate) fn norms_of(rows: Tensor<2>) -> Tensor<2> {
    let sizes = rows.clone().abs().max_dim(1).clamp_min(f32::MIN_POSITIVE);
    (rows / sizes.clone()).square().sum_dim(1).sqrt() * sizes
}
