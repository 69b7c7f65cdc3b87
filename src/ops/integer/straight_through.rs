//! Gives an integer product the gradients of the float one.

use std::sync::Arc;

use burn::backend::Dispatch;
use burn::tensor::{DType, Tensor};

use super::operands::convert;
use crate::backends::{GradientOps, GradientProduct};
use crate::ops::flat::cast;

/// Returns `output`, which from now on is differentiated as `input * weight + bias`.
///
/// `products` gets the input as a matrix, unless that has no rows. It gives the products for the
/// gradients of the input and of the weights, where they are not to be Burn's own.
pub(crate) fn with_linear_gradients<const D: usize>(
    output: Tensor<D>,
    input: Tensor<D>,
    (weight, bias): (Tensor<2>, Tensor<1>),
    products: impl FnOnce(&Tensor<2>) -> [Option<GradientProduct>; 2],
) -> Tensor<D> {
    let (shape, dtype) = (output.shape(), output.dtype());
    let [d_input, d_output] = weight.dims();
    let rows = shape.num_elements() / d_output;
    let (input, weight, bias) = (
        input.dequantize(),
        cast(weight.dequantize(), dtype),
        cast(bias.dequantize(), dtype),
    );
    if rows == 0 {
        // The gradients are zero, but not every backend can multiply empty matrices to show it. To
        // `reshape`, a size of zero means "as it is", and `narrow` takes an empty tensor out of its graph.
        let row = weight.sum_dim(0).squeeze_dim::<1>(0) + bias;
        return input.sum_dim(D - 1) * row.unsqueeze();
    }
    let input = input.reshape([rows, d_input]);
    let products = products(&input);
    let output = Dispatch::as_linear(
        output.reshape([rows, d_output]).into_dispatch(),
        input.into_dispatch(),
        weight.into_dispatch(),
        bias.into_dispatch(),
        products,
    );
    Tensor::<2>::from_dispatch(output).reshape(shape)
}

/// Returns `output`, which from now on is differentiated as `input` times fixed weights. `input` has rows.
///
/// `decode` gives an f32 row for each channel. Only the backward pass calls it, so a model's layers
/// never all exist as floats.
pub(crate) fn with_input_gradient<const D: usize>(
    output: Tensor<D>,
    input: Tensor<D>,
    decode: impl Fn() -> Tensor<2> + Send + Sync + 'static,
) -> Tensor<D> {
    let (shape, d_input) = (output.shape(), input.dims()[D - 1]);
    let rows = input.shape().num_elements() / d_input;
    let product = GradientProduct(Arc::new(move |gradient| {
        let dtype = gradient.dtype();
        convert(convert(gradient, DType::F32).matmul(decode()), dtype)
    }));
    let output = output.reshape([rows, shape[D - 1]]).into_dispatch();
    let input = input.dequantize().reshape([rows, d_input]).into_dispatch();
    Tensor::<2>::from_dispatch(Dispatch::as_product(output, input, product)).reshape(shape)
}
