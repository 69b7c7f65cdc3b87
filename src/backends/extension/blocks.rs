use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, backend_extension};
#[cfg(feature = "_cube")]
use burn::{backend::fusion::custom::TensorSpec, tensor::DType, tensor::Shape};

#[cfg(feature = "_cube")]
use super::flat;
use crate::layout::Blocks;

/// The ops of integer layers whose weights are in [`Blocks`].
///
/// No tensor is empty or has autodiff, and floats are f32. `terms` are u32, one for each input.
/// Codes and scales are flat i32, which `IntegerOps::pack_rows` turns from rows into packed form.
#[backend_extension(
    Flex: cfg(feature = "flex"),
    NdArray: cfg(feature = "ndarray"),
    Cube: cfg(feature = "_cube"),
    Fusion: cfg(feature = "_cube"),
)]
pub(crate) trait BlockOps: Backend {
    /// Takes a row of weights for each channel. Returns their rows of codes, and of scales.
    #[fusion(meta = |rows, _, format| encoded(rows, format))]
    fn encode_blocks(
        rows: FloatTensor<Self>,
        terms: IntTensor<Self>,
        format: Blocks,
    ) -> (IntTensor<Self>, IntTensor<Self>);

    /// A row of weights for each of `wanted`, which are flat i32, of the packed `channels`.
    #[fusion(meta = |wanted, _, _, _, _, format| decoded(wanted, format))]
    fn decode_blocks(
        wanted: IntTensor<Self>,
        codes: IntTensor<Self>,
        scales: IntTensor<Self>,
        terms: IntTensor<Self>,
        channels: usize,
        format: Blocks,
    ) -> FloatTensor<Self>;

    /// Maps the last dimension of `input` to the packed channels.
    #[fusion(dtype = input, shape = {
        let (mut shape, last) = (input.clone(), input.num_dims() - 1);
        shape[last] = bias.num_elements();
        shape
    })]
    fn multiply_blocks(
        input: FloatTensor<Self>,
        codes: IntTensor<Self>,
        scales: IntTensor<Self>,
        terms: IntTensor<Self>,
        bias: FloatTensor<Self>,
        format: Blocks,
    ) -> FloatTensor<Self>;
}

#[cfg(feature = "_cube")]
fn encoded(rows: &TensorSpec, format: &Blocks) -> (TensorSpec, TensorSpec) {
    let words = |per_row| flat(rows.shape[0] * per_row, DType::I32);
    (words(format.code_words()), words(format.scale_words()))
}

#[cfg(feature = "_cube")]
fn decoded(wanted: &TensorSpec, format: &Blocks) -> TensorSpec {
    TensorSpec::new(Shape::new([wanted.shape[0], format.len]), DType::F32)
}
