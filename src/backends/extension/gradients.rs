use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, backend_extension};
use burn::tensor::{Tensor, TensorData};

use crate::compat::GradientHook;

/// Each op returns its first argument, and under autodiff gives it a backward pass of ours.
#[backend_extension(
    Autodiff,
    Flex: cfg(feature = "flex"),
    NdArray: cfg(feature = "ndarray"),
    Cube: cfg(feature = "_cube"),
    Fusion: cfg(feature = "_cube"),
)]
pub(crate) trait GradientOps: Backend {
    /// Differentiates `output` as `input * weight + bias`. `products` give the gradients of the input
    /// and of the weights, where they are not to be Burn's own.
    #[fusion(default)]
    fn as_linear(
        output: FloatTensor<Self>,
        _input: FloatTensor<Self>,
        _weight: FloatTensor<Self>,
        _bias: FloatTensor<Self>,
        _products: [Option<GradientProduct>; 2],
    ) -> FloatTensor<Self> {
        output
    }

    /// Differentiates the matrix `output` as a function of `input` alone.
    #[fusion(default)]
    fn as_product(
        output: FloatTensor<Self>,
        _input: FloatTensor<Self>,
        _product: GradientProduct,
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

/// Maps the gradient of a layer's output to that of one of its factors. None of them has autodiff.
#[derive(Clone)]
pub(crate) struct GradientProduct(pub Arc<dyn Fn(Tensor<2>) -> Tensor<2> + Send + Sync>);

impl fmt::Debug for GradientProduct {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GradientProduct")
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
