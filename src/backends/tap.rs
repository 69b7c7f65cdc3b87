//! The backward pass of a tap.

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend};

use crate::ops::tap::{Hook, Tap};

impl<B: Backend, C: CheckpointStrategy> Tap for Autodiff<B, C> {
    fn tap(value: FloatTensor<Self>, beside: FloatTensor<Self>, hook: Hook) -> FloatTensor<Self> {
        let op = TapBackward.prepare::<C>([value.node(), beside.node()]);
        match op.compute_bound().stateful() {
            OpsKind::Tracked(op) => op.finish(hook, value.into_primitive()),
            OpsKind::UnTracked(op) => op.finish(value.into_primitive()),
        }
    }
}

#[derive(Debug)]
struct TapBackward;

impl<B: Backend> Backward<B, 2> for TapBackward {
    type State = Hook;

    fn backward(self, ops: Ops<Hook, 2>, grads: &mut Gradients, _: &mut Checkpointer) {
        let grad = grads.consume::<B>(&ops.node);
        for parent in ops.parents.iter().flatten() {
            grads.register::<B>(parent.id, grad.clone());
        }
        if let [Some(value), _] = ops.parents {
            (ops.state.0)(value.order, grads);
        }
    }
}
