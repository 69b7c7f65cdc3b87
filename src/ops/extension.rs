// The generated dispatch names NdArray, which Burn has deprecated.
#![cfg_attr(feature = "ndarray", allow(deprecated))]

#[cfg(feature = "_cube")]
use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, backend_extension};
#[cfg(feature = "_cube")]
use burn::tensor::{DType, Shape};

use crate::layout::{Columns, Precision, RecordFormat, SparseFormat, Statistic, WriteMode};

/// What a backend must provide.
///
/// Every tensor is flat, not empty, free of autodiff and of the stated precision. Residuals and
/// destinations come by value, so that a backend can write into them when nobody shares them.
#[backend_extension(
    Flex: cfg(feature = "flex"),
    NdArray: cfg(feature = "ndarray"),
    Cube: cfg(feature = "_cube"),
    Fusion: cfg(feature = "_cube"),
)]
pub(crate) trait CompressionOps: Backend {
    /// Quantizes `scale * input + residual`. Returns the records and the new residual.
    #[fusion(meta = |_, _, residual, columns, format, _| {
        (flat(format.words(columns), format.precision.word()), residual.clone())
    })]
    fn quantize_columns(
        input: FloatTensor<Self>,
        scale: f64,
        residual: FloatTensor<Self>,
        columns: Columns,
        format: RecordFormat,
        statistic: Statistic,
    ) -> (IntTensor<Self>, FloatTensor<Self>);

    #[fusion(dtype = values, shape = values)]
    fn unquantize_columns(
        records: IntTensor<Self>,
        values: FloatTensor<Self>,
        columns: Columns,
        format: RecordFormat,
        mode: WriteMode,
    ) -> FloatTensor<Self>;

    /// Selects at least one value of each column of `scale * input + residual`. Returns the
    /// records and the new residual.
    #[fusion(meta = |_, _, residual, columns, format| (flat(format.words(columns), DType::U32), residual.clone()))]
    fn select_columns(
        input: FloatTensor<Self>,
        scale: f64,
        residual: FloatTensor<Self>,
        columns: Columns,
        format: SparseFormat,
    ) -> (IntTensor<Self>, FloatTensor<Self>);

    #[fusion(dtype = values, shape = values)]
    fn scatter_columns(
        records: IntTensor<Self>,
        values: FloatTensor<Self>,
        columns: Columns,
        format: SparseFormat,
        mode: WriteMode,
    ) -> FloatTensor<Self>;

    /// Rounds `scale * input + residual`. Returns two values to a u32, and the new residual.
    #[fusion(meta = |_, _, residual, _| {
        (flat(residual.shape.num_elements().div_ceil(2), DType::U32), residual.clone())
    })]
    fn narrow_to_bf16(
        input: FloatTensor<Self>,
        scale: f64,
        residual: FloatTensor<Self>,
        precision: Precision,
    ) -> (IntTensor<Self>, FloatTensor<Self>);

    #[fusion(dtype = values, shape = values)]
    fn widen_from_bf16(
        words: IntTensor<Self>,
        values: FloatTensor<Self>,
        precision: Precision,
        mode: WriteMode,
    ) -> FloatTensor<Self>;

    /// Cuts the values into `scan_parts` parts, in any way. Returns for each the largest bit
    /// pattern without its sign, and the wrapping sum of all patterns.
    #[fusion(meta = |values, precision| {
        flat(2 * crate::layout::scan_parts(values.shape.num_elements()), precision.word())
    })]
    fn scan_bits(values: FloatTensor<Self>, precision: Precision) -> IntTensor<Self>;
}

#[cfg(feature = "_cube")]
pub(super) fn flat(len: usize, dtype: DType) -> TensorSpec {
    TensorSpec::new(Shape::new([len]), dtype)
}
