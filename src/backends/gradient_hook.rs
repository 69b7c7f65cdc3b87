//! The backward pass of a tap. It is the first to run, and swaps Burn's store of gradients for one
//! that reports each entry, as Burn's own data parallelism has.

use std::marker::PhantomData;

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::{DistributedRegistration, GradID, Gradients};
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, Backend, BackendTensor, DispatchKindConversion, DispatchTensor, TensorPrimitive,
};
use burn::tensor::container::TensorContainer;

use crate::ops::gradient_hook::{Gradient, GradientHook, HookOps};

impl<B: Backend, C: CheckpointStrategy> HookOps for Autodiff<B, C>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn gradient_hook(loss: FloatTensor<Self>, hook: GradientHook) -> FloatTensor<Self> {
        let op = TapBackward.prepare::<C>([loss.node()]);
        match op.compute_bound().stateful() {
            OpsKind::Tracked(op) => op.finish(hook, loss.into_primitive()),
            OpsKind::UnTracked(op) => op.finish(loss.into_primitive()),
        }
    }
}

#[derive(Debug)]
struct TapBackward;

impl<B: Backend> Backward<B, 1> for TapBackward
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = GradientHook;

    fn backward(self, ops: Ops<GradientHook, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let ones = grads.consume::<B>(&ops.node);
        if let [Some(loss)] = ops.parents {
            let reporter = Reporter::<B>(ops.state, PhantomData);
            *grads = Gradients::new_distributed::<B>(loss, ones, Box::new(reporter));
        }
    }
}

struct Reporter<B>(GradientHook, PhantomData<B>);

impl<B: Backend> DistributedRegistration for Reporter<B>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn on_register(&mut self, node: &NodeId, store: &mut TensorContainer<GradID>) {
        if let Some(TensorPrimitive::<B>::Float(gradient)) = store.get(&node.value) {
            let gradient = DispatchTensor::from_backend(BackendTensor::<B>::Float(gradient));
            (self.0.0)(Gradient(gradient));
        }
    }
}
