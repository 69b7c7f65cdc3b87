//! An op whose backward pass is a closure on the host, such as an exchange with other ranks.

use burn::backend::Dispatch;
use burn::tensor::Tensor;

pub(crate) use crate::backends::CustomBackward;
use crate::backends::GradientOps;

/// Returns `output`, whose gradient from now on reaches `input` by way of `back`.
pub(crate) fn with_custom_backward(
    output: Tensor<1>,
    input: Tensor<1>,
    back: CustomBackward,
) -> Tensor<1> {
    let (output, input) = (output.into_dispatch(), input.into_dispatch());
    Tensor::from_dispatch(Dispatch::custom_backward(output, input, back))
}
