//! Shows every gradient that Burn's backward pass makes, while the pass is under way.

use burn::backend::Dispatch;
use burn::tensor::Tensor;

use crate::backends::GradientOps;
pub(crate) use crate::compat::{Gradient, GradientHook};

/// Returns `loss` with a backward pass that calls `hook`. The pass must start from the result.
pub(crate) fn with_gradient_hook(loss: Tensor<1>, hook: GradientHook) -> Tensor<1> {
    Tensor::from_dispatch(Dispatch::gradient_hook(loss.into_dispatch(), hook))
}
