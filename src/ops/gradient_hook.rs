//! Shows every gradient that Burn's backward pass makes, while the pass is under way.

// The generated dispatch names NdArray, which Burn has deprecated.
#![cfg_attr(feature = "ndarray", allow(deprecated))]

use std::fmt;
use std::sync::Arc;

use burn::backend::ops::FloatTensorOps;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, DispatchTensor, TensorMetadata, backend_extension};
use burn::tensor::{Shape, Tensor};

/// What the pass has added up so far for some tensor of the graph, of any rank.
pub(crate) struct Gradient(pub DispatchTensor);

impl Gradient {
    pub fn shape(&self) -> Shape {
        self.0.shape()
    }

    pub fn into_flat(self) -> Tensor<1> {
        let flat = Shape::new([self.shape().num_elements()]);
        Tensor::from_dispatch(Dispatch::float_reshape(self.0, flat))
    }
}

/// Burn holds the graph's lock when it calls this, so it must record no op.
#[derive(Clone)]
pub(crate) struct GradientHook(pub Arc<dyn Fn(Gradient) + Send + Sync>);

impl fmt::Debug for GradientHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GradientHook")
    }
}

#[backend_extension(
    Autodiff,
    Flex: cfg(feature = "flex"),
    NdArray: cfg(feature = "ndarray"),
    Cube: cfg(feature = "_cube"),
    Fusion: cfg(feature = "_cube"),
)]
pub(crate) trait HookOps: Backend {
    #[fusion(default)]
    fn gradient_hook(loss: FloatTensor<Self>, _hook: GradientHook) -> FloatTensor<Self> {
        loss
    }
}

/// `loss`, with a backward pass that calls `hook`. The pass must start from this very tensor.
pub(crate) fn with_gradient_hook(loss: Tensor<1>, hook: GradientHook) -> Tensor<1> {
    Tensor::from_dispatch(Dispatch::gradient_hook(loss.into_dispatch(), hook))
}
