use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, backend_extension};
use burn::tensor::{Tensor, TensorData};

use crate::compat::GradientHook;
use crate::layout::Blocks;

/// Each op returns its first argument, and under autodiff gives it a backward pass of ours.
#[backend_extension(
    Autodiff,
    Flex: cfg(feature = "flex"),
    NdArray: cfg(feature = "ndarray"),
    Cube: cfg(feature = "_cube"),
    Fusion: cfg(feature = "_cube"),
)]
pub(crate) trait GradientOps: Backend {
    /// Differentiates `output` as `input * weight + bias`.
    #[fusion(default)]
    fn as_linear(
        output: FloatTensor<Self>,
        _input: FloatTensor<Self>,
        _weight: FloatTensor<Self>,
        _bias: FloatTensor<Self>,
    ) -> FloatTensor<Self> {
        output
    }

    /// Differentiates the matrix `output` as `input` times weights in blocks. Only the backward pass
    /// decodes the weights, so a model's layers never all exist as floats.
    #[fusion(default)]
    fn as_product(
        output: FloatTensor<Self>,
        _input: FloatTensor<Self>,
        _codes: IntTensor<Self>,
        _scales: IntTensor<Self>,
        _terms: IntTensor<Self>,
        _format: Blocks,
    ) -> FloatTensor<Self> {
        output
    }

    #[fusion(default)]
    fn custom_backward(
        output: FloatTensor<Self>,
        _input: FloatTensor<Self>,
        _back: CustomBackward,
    ) -> FloatTensor<Self> {
        output
    }

    #[fusion(default)]
    fn gradient_hook(loss: FloatTensor<Self>, _hook: GradientHook) -> FloatTensor<Self> {
        loss
    }
}

#[derive(Clone)]
pub(crate) struct CustomBackward {
    /// Maps the output's gradient to the input's. It must record no op, since Burn holds the graph's lock.
    pub back: Arc<dyn Fn(Tensor<1>) -> TensorData + Send + Sync>,
    /// The depth of the last such op. The new one lies deeper, so that its backward pass comes first.
    pub last_depth: Arc<AtomicUsize>,
}

impl fmt::Debug for CustomBackward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CustomBackward")
    }
}
