use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, backend_extension};
use burn::tensor::FloatDType;
#[cfg(feature = "_cube")]
use burn::{backend::fusion::custom::TensorSpec, tensor::DType};

#[cfg(feature = "_cube")]
use super::flat;
use crate::layout::{Encoding, Precision, Product, Width};

/// The ops of integer layers that have one scale for each row or channel.
///
/// No tensor is empty or has autodiff, and floats have the stated precision. Words are flat i32.
/// As *rows* they lie one padded row after another. *Packed*, they lie as the backend likes, so
/// they cannot be saved or moved.
#[backend_extension(
    Flex: cfg(feature = "flex"),
    NdArray: cfg(feature = "ndarray"),
    Cube: cfg(feature = "_cube"),
    Fusion: cfg(feature = "_cube"),
)]
pub(crate) trait IntegerOps: Backend {
    /// A cast. Burn's own takes as long on a CPU as a layer's product.
    #[fusion(default)]
    fn convert_floats(tensor: FloatTensor<Self>, dtype: FloatDType) -> FloatTensor<Self> {
        Self::float_cast(tensor, dtype)
    }

    /// Returns the rows of a matrix as words, and a scale for each.
    #[fusion(meta = |matrix, encoding, _| encoded(matrix, 0, encoding))]
    fn encode_rows(
        matrix: FloatTensor<Self>,
        encoding: Encoding,
        precision: Precision,
    ) -> (IntTensor<Self>, FloatTensor<Self>);

    /// Returns the columns of a matrix packed, and a scale for each.
    #[fusion(meta = |matrix, encoding, _| encoded(matrix, 1, encoding))]
    fn pack_columns(
        matrix: FloatTensor<Self>,
        encoding: Encoding,
        precision: Precision,
    ) -> (IntTensor<Self>, FloatTensor<Self>);

    /// By default, packed weights are just their rows.
    #[fusion(default)]
    fn pack_rows(rows: IntTensor<Self>, _row_words: usize, _width: Width) -> IntTensor<Self> {
        rows
    }

    #[fusion(default)]
    fn unpack_rows(packed: IntTensor<Self>, _channels: usize, _width: Width) -> IntTensor<Self> {
        packed
    }

    /// Maps the last dimension of `input` to the channels.
    #[fusion(dtype = input, shape = {
        let (mut shape, last) = (input.clone(), input.num_dims() - 1);
        shape[last] = scales.num_elements();
        shape
    })]
    fn multiply_packed(
        input: FloatTensor<Self>,
        packed: IntTensor<Self>,
        scales: FloatTensor<Self>,
        bias: FloatTensor<Self>,
        product: Product,
        precision: Precision,
    ) -> FloatTensor<Self>;
}

#[cfg(feature = "_cube")]
fn encoded(matrix: &TensorSpec, axis: usize, encoding: &Encoding) -> (TensorSpec, TensorSpec) {
    let (lines, len) = (matrix.shape[axis], matrix.shape[1 - axis]);
    let words = lines * encoding.width().row_words(len);
    (flat(words, DType::I32), flat(lines, matrix.dtype))
}
