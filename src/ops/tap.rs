//! Looks at the gradients while Burn's backward pass is under way.
//!
//! Burn has no hook for that, but it runs its graph by falling depth. So a chain of identities beside
//! the model's graph, joined to the loss, gets a turn at every depth, and changes no gradient.

// The generated dispatch names NdArray, which Burn has deprecated.
#![cfg_attr(feature = "ndarray", allow(deprecated))]

use std::fmt;
use std::sync::Arc;

use burn::backend::autodiff::grads::Gradients;
use burn::backend::tensor::FloatTensor;
use burn::backend::{AutodiffBackend, Backend, Dispatch, DispatchTensor, backend_extension};
use burn::tensor::Tensor;

/// Gets the depth that the pass has come down to. Burn holds the graph's lock, so it must record no op.
#[derive(Clone)]
pub(crate) struct Hook(pub Arc<Look>);

type Look = dyn Fn(usize, &Gradients) + Send + Sync;

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Hook")
    }
}

#[backend_extension(
    Autodiff,
    Flex: cfg(feature = "flex"),
    NdArray: cfg(feature = "ndarray"),
    Cube: cfg(feature = "_cube"),
    Fusion: cfg(feature = "_cube"),
)]
pub(crate) trait Tap: Backend {
    /// `value`, whose gradient goes to `beside` too. The hook then gets the depth of `value`.
    #[fusion(default)]
    fn tap(value: FloatTensor<Self>, _beside: FloatTensor<Self>, _hook: Hook) -> FloatTensor<Self> {
        value
    }
}

/// `loss`, with a backward pass that calls `hook` first at the depth of the loss, and then at
/// each depth below `depth`.
pub(crate) fn tapped(loss: Tensor<1>, depth: usize, hook: &Hook) -> Tensor<1> {
    let tap = |value: Tensor<1>, beside: Tensor<1>| {
        Tensor::from_dispatch(Dispatch::tap(
            value.into_dispatch(),
            beside.into_dispatch(),
            hook.clone(),
        ))
    };
    let constant = loss.clone().detach().set_require_grad(false);
    let root = loss.clone().detach().require_grad();
    tap(
        loss,
        (0..depth).fold(root, |chain, _| tap(chain, constant.clone())),
    )
}

/// A weight of any rank that requires a gradient.
pub(crate) struct Leaf(DispatchTensor);

impl Leaf {
    pub fn new<const D: usize>(weight: Tensor<D>) -> Self {
        Self(weight.into_dispatch())
    }

    /// What the pass has added up for it so far. `D` must be the weight's.
    pub fn gradient<const D: usize>(&self, gradients: &Gradients) -> Option<Tensor<D>> {
        Dispatch::grad(&self.0, gradients).map(Tensor::from_dispatch)
    }
}
