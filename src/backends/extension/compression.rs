use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, backend_extension};
#[cfg(feature = "_cube")]
use burn::tensor::DType;

#[cfg(feature = "_cube")]
use super::flat;
use crate::layout::{
    BandFormat, Basis, Columns, LowRank, Precision, RecordFormat, ScanSum, SparseFormat, Statistic,
    WriteMode,
};

/// The ops of the codecs, and the scan.
///
/// Every tensor is flat, not empty, free of autodiff and of the stated precision. A backend writes
/// its result into `values` if nobody shares them, and never into an addend.
///
/// A decoder takes one or more payloads back to back, and adds them in that order.
#[backend_extension(
    Flex: cfg(feature = "flex"),
    NdArray: cfg(feature = "ndarray"),
    Cube: cfg(feature = "_cube"),
    Fusion: cfg(feature = "_cube"),
)]
pub(crate) trait CompressionOps: Backend {
    /// Quantizes `scale * values + addend`. Returns the records and what they lack.
    #[fusion(meta = |values, _, _, columns, format, _| {
        (flat(format.words(columns), format.precision.word()), values.clone())
    })]
    fn quantize_columns(
        values: FloatTensor<Self>,
        scale: f64,
        addend: FloatTensor<Self>,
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

    /// Selects at least one value of each column of `scale * values + addend`. Returns the
    /// records and what they lack.
    #[fusion(meta = |values, _, _, columns, format| (flat(format.words(columns), DType::U32), values.clone()))]
    fn select_columns(
        values: FloatTensor<Self>,
        scale: f64,
        addend: FloatTensor<Self>,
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

    /// Takes the codes and scales of `scale * values + addend`. Returns the records and what they lack.
    #[fusion(meta = |values, _, _, bands, format| (flat(format.words(bands), DType::U32), values.clone()))]
    fn encode_bands(
        values: FloatTensor<Self>,
        scale: f64,
        addend: FloatTensor<Self>,
        bands: Columns,
        format: BandFormat,
    ) -> (IntTensor<Self>, FloatTensor<Self>);

    #[fusion(dtype = values, shape = values)]
    fn decode_bands(
        records: IntTensor<Self>,
        values: FloatTensor<Self>,
        bands: Columns,
        format: BandFormat,
    ) -> FloatTensor<Self>;

    /// Returns the product of `scale * values + addend` with each right vector, and that matrix.
    #[fusion(meta = |values, _, _, _, format| (flat(format.left_len(), values.dtype), values.clone()))]
    fn multiply_rows(
        values: FloatTensor<Self>,
        scale: f64,
        addend: FloatTensor<Self>,
        right: FloatTensor<Self>,
        format: LowRank,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);

    /// The product of each left vector with the matrix.
    #[fusion(meta = |matrix, _, format| flat(format.right_len(), matrix.dtype))]
    fn multiply_columns(
        matrix: FloatTensor<Self>,
        left: FloatTensor<Self>,
        format: LowRank,
    ) -> FloatTensor<Self>;

    /// Writes `scale` times the matrix that the factors stand for.
    #[fusion(dtype = values, shape = values)]
    fn expand_factors(
        left: FloatTensor<Self>,
        right: FloatTensor<Self>,
        scale: f64,
        values: FloatTensor<Self>,
        format: LowRank,
        mode: WriteMode,
    ) -> FloatTensor<Self>;

    /// Turns each vector away from those before it in its set, and gives it a length of one, or of zero.
    #[fusion(dtype = vectors, shape = vectors)]
    fn orthonormalize(vectors: FloatTensor<Self>, basis: Basis) -> FloatTensor<Self>;

    /// Rounds `scale * values + addend`. Returns two values to a u32, and what they lack.
    #[fusion(meta = |values, _, _, _| {
        (flat(values.shape.num_elements().div_ceil(2), DType::U32), values.clone())
    })]
    fn narrow_to_bf16(
        values: FloatTensor<Self>,
        scale: f64,
        addend: FloatTensor<Self>,
        precision: Precision,
    ) -> (IntTensor<Self>, FloatTensor<Self>);

    #[fusion(dtype = values, shape = values)]
    fn widen_from_bf16(
        words: IntTensor<Self>,
        values: FloatTensor<Self>,
        precision: Precision,
        mode: WriteMode,
    ) -> FloatTensor<Self>;

    /// The sum of the consecutive rows of `len` values, from the first to the last.
    #[fusion(meta = |_, len, precision| flat(*len, precision.float()))]
    fn add_rows(rows: FloatTensor<Self>, len: usize, precision: Precision) -> FloatTensor<Self>;

    /// Cuts the rows of `SKETCH_LEN` values into `sketch_parts` parts, in any way. Returns for each
    /// part the buckets' signed sums and then their squares, of the values times `scale`.
    #[fusion(meta = |values, _, _, precision| {
        let parts = crate::layout::sketch_parts(values.shape.num_elements());
        flat(2 * parts * crate::layout::SKETCH_LEN, precision.float())
    })]
    fn sketch(
        values: FloatTensor<Self>,
        scale: f64,
        seed: u32,
        precision: Precision,
    ) -> FloatTensor<Self>;

    /// Cuts each of the first `count` tensors into `scan_parts` parts, in any way. Returns for each
    /// part the largest bit pattern without its sign, and the bits of its `sum`.
    #[fusion(meta = |first, second, third, fourth, count, _, precision| {
        let tensors = [first, second, third, fourth].into_iter().take(*count);
        let parts = tensors.map(|tensor| crate::layout::scan_parts(tensor.shape.num_elements()));
        flat(2 * parts.sum::<usize>(), precision.word())
    })]
    fn scan_bits(
        first: FloatTensor<Self>,
        second: FloatTensor<Self>,
        third: FloatTensor<Self>,
        fourth: FloatTensor<Self>,
        count: usize,
        sum: ScanSum,
        precision: Precision,
    ) -> IntTensor<Self>;
}
