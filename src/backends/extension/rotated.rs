use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, TensorMetadata, backend_extension};
use burn::tensor::Shape;
#[cfg(feature = "_cube")]
use burn::{backend::fusion::custom::TensorSpec, tensor::DType};

#[cfg(feature = "_cube")]
use super::flat;
#[cfg(feature = "_cube")]
use crate::layout::Rotation;

/// The ops of int8 products whose lines go through a [`Rotation`](crate::layout::Rotation).
///
/// No tensor is empty or has autodiff, and floats are f32. Words are flat i32, as rows or packed, as
/// in `IntegerOps`. `terms` are flat [`WeightTerms`](crate::layout::WeightTerms).
#[backend_extension(
    Flex: cfg(feature = "flex"),
    NdArray: cfg(feature = "ndarray"),
    Cube: cfg(feature = "_cube"),
    Fusion: cfg(feature = "_cube"),
)]
pub(crate) trait RotatedOps: Backend {
    /// The mean magnitude of each column, which is not finite if a value is not.
    #[fusion(meta = |matrix| flat(matrix.shape[1], DType::F32))]
    fn mean_magnitudes(matrix: FloatTensor<Self>) -> FloatTensor<Self>;

    /// How many values are not zero in each row, and then in each column.
    #[fusion(default)]
    fn count_nonzero(matrix: FloatTensor<Self>) -> FloatTensor<Self> {
        let ones = Self::float_abs(Self::float_sign(matrix));
        let counts = [1, 0].map(|axis| {
            let counts = Self::float_sum_dim(ones.clone(), axis);
            let shape = Shape::new([counts.shape().num_elements()]);
            Self::float_reshape(counts, shape)
        });
        Self::float_cat(counts.into(), 0)
    }

    /// `matrix` has a column for each channel.
    #[fusion(meta = |matrix| flat(2 * matrix.shape[0] + matrix.shape[1], DType::F32))]
    fn weight_terms(matrix: FloatTensor<Self>) -> FloatTensor<Self>;

    /// Returns what the terms leave of each column, packed, and a scale for each.
    #[fusion(meta = |matrix, _| encoded(matrix))]
    fn pack_rotated_weights(
        matrix: FloatTensor<Self>,
        terms: FloatTensor<Self>,
    ) -> (IntTensor<Self>, FloatTensor<Self>);

    /// Maps the last dimension of `input` to the packed channels.
    #[fusion(dtype = input, shape = {
        let (mut shape, last) = (input.clone(), input.num_dims() - 1);
        shape[last] = scales.num_elements();
        shape
    })]
    fn multiply_rotated(
        input: FloatTensor<Self>,
        packed: IntTensor<Self>,
        scales: FloatTensor<Self>,
        terms: FloatTensor<Self>,
        bias: FloatTensor<Self>,
    ) -> FloatTensor<Self>;

    /// The first half of that: each row's words, its scale, and its product with the direction. The scales
    /// have the input's shape, with 1 as its last dimension.
    #[fusion(meta = |input, _| rounded(input))]
    fn round_input(
        input: FloatTensor<Self>,
        terms: FloatTensor<Self>,
    ) -> (IntTensor<Self>, FloatTensor<Self>, FloatTensor<Self>);

    /// The second half, for any weights that have that direction and those spreads.
    #[fusion(dtype = row_scales, shape = {
        let (mut shape, last) = (row_scales.clone(), row_scales.num_dims() - 1);
        shape[last] = scales.num_elements();
        shape
    })]
    fn multiply_rounded(
        words: IntTensor<Self>,
        row_scales: FloatTensor<Self>,
        offsets: FloatTensor<Self>,
        packed: IntTensor<Self>,
        scales: FloatTensor<Self>,
        terms: FloatTensor<Self>,
        bias: FloatTensor<Self>,
    ) -> FloatTensor<Self>;

    /// A row of weights for each of `wanted`, which are flat i32. The codes of masked weights are not rotated.
    #[fusion(meta = |wanted, _, scales, terms, _| decoded(wanted, scales, terms))]
    fn decode_rotated(
        wanted: IntTensor<Self>,
        packed: IntTensor<Self>,
        scales: FloatTensor<Self>,
        terms: FloatTensor<Self>,
        is_rotated: bool,
    ) -> FloatTensor<Self>;

    /// Multiplies each row by its factor, and rounds the columns. Returns them as rows of words, or
    /// packed, and a scale for each.
    #[fusion(meta = |matrix, _, _| encoded(matrix))]
    fn encode_rotated_columns(
        matrix: FloatTensor<Self>,
        factors: FloatTensor<Self>,
        is_packed: bool,
    ) -> (IntTensor<Self>, FloatTensor<Self>);

    /// The product of every row of words with every packed channel.
    #[fusion(meta = |_, rows, _, channels| matrix_of(rows.shape[0], channels.shape[0]))]
    fn multiply_encoded(
        words: IntTensor<Self>,
        row_scales: FloatTensor<Self>,
        packed: IntTensor<Self>,
        scales: FloatTensor<Self>,
    ) -> FloatTensor<Self>;
}

#[cfg(feature = "_cube")]
fn encoded(matrix: &TensorSpec) -> (TensorSpec, TensorSpec) {
    let (len, lines) = (matrix.shape[0], matrix.shape[1]);
    (
        flat(lines * Rotation { len }.row_words(), DType::I32),
        flat(lines, DType::F32),
    )
}

#[cfg(feature = "_cube")]
fn rounded(input: &TensorSpec) -> (TensorSpec, TensorSpec, TensorSpec) {
    let (mut shape, last) = (input.shape.clone(), input.shape.num_dims() - 1);
    let len = std::mem::replace(&mut shape[last], 1);
    let rows = shape.num_elements();
    (
        flat(rows * Rotation { len }.row_words(), DType::I32),
        TensorSpec::new(shape, DType::F32),
        flat(rows, DType::F32),
    )
}

#[cfg(feature = "_cube")]
fn decoded(wanted: &TensorSpec, scales: &TensorSpec, terms: &TensorSpec) -> TensorSpec {
    matrix_of(wanted.shape[0], (terms.shape[0] - scales.shape[0]) / 2)
}

#[cfg(feature = "_cube")]
fn matrix_of(rows: usize, columns: usize) -> TensorSpec {
    TensorSpec::new(Shape::new([rows, columns]), DType::F32)
}
