//! An op whose backward pass is a closure on the host, such as an exchange with other ranks.

// The generated dispatch names NdArray, which Burn has deprecated.
#![cfg_attr(feature = "ndarray", allow(deprecated))]

use std::fmt;
use std::sync::Arc;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{Tensor, TensorData};

/// From the output's gradient to the input's. Burn holds the graph's lock when it calls this, so it
/// must record no op.
#[derive(Clone)]
pub(crate) struct CustomBackward(pub Arc<dyn Fn(Tensor<1>) -> TensorData + Send + Sync>);

impl fmt::Debug for CustomBackward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CustomBackward")
    }
}

#[backend_extension(
    Autodiff,
    Flex: cfg(feature = "flex"),
    NdArray: cfg(feature = "ndarray"),
    Cube: cfg(feature = "_cube"),
    Fusion: cfg(feature = "_cube"),
)]
pub(crate) trait CustomBackwardOps: Backend {
    #[fusion(default)]
    fn custom_backward(
        output: FloatTensor<Self>,
        _input: FloatTensor<Self>,
        _back: CustomBackward,
    ) -> FloatTensor<Self> {
        output
    }
}

/// Returns `output`, whose gradient from now on reaches `input` by way of `back`.
pub(crate) fn with_custom_backward(
    output: Tensor<1>,
    input: Tensor<1>,
    back: CustomBackward,
) -> Tensor<1> {
    Tensor::from_dispatch(Dispatch::custom_backward(
        output.into_dispatch(),
        input.into_dispatch(),
        back,
    ))
}
