//! Gives an integer product the gradients of the float one.

use burn::backend::Dispatch;
use burn::tensor::Tensor;

use crate::backends::GradientOps;
use crate::ops::flat::cast;

/// Returns `output`, which from now on is differentiated as `input * weight + bias`.
pub(crate) fn with_linear_gradients<const D: usize>(
    output: Tensor<D>,
    input: Tensor<D>,
    weight: Tensor<2>,
    bias: Tensor<1>,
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
        // `reshape`, a size of zero means "as it is".
        let row = weight.sum_dim(0).squeeze_dim::<1>(0) + bias;
        return input.narrow(D - 1, 0, 1) * row.unsqueeze();
    }
    let output = Dispatch::as_linear(
        output.reshape([rows, d_output]).into_dispatch(),
        input.reshape([rows, d_input]).into_dispatch(),
        weight.into_dispatch(),
        bias.into_dispatch(),
    );
    Tensor::<2>::from_dispatch(output).reshape(shape)
}
