//! Shows each gradient that a backward pass makes, through the store of Burn's own data parallelism.
//! The test in `overlap/ready.rs` pins that, and the order in which they come.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::grads::{DistributedRegistration, GradID, Gradients};
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::backend::ops::FloatTensorOps;
use burn::backend::{Backend, BackendTensor, TensorMetadata, TensorPrimitive};
use burn::backend::{Dispatch, DispatchKindConversion, DispatchTensor};
use burn::tensor::container::TensorContainer;
use burn::tensor::{Shape, Tensor};

/// What the backward pass has added up so far for some tensor of the graph, of any rank.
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

/// Is shown each gradient of a pass. It must record no op, since Burn holds the graph's lock.
#[derive(Clone)]
pub(crate) struct GradientHook(pub Arc<dyn Fn(Gradient) + Send + Sync>);

impl fmt::Debug for GradientHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GradientHook")
    }
}

/// Runs first, and swaps Burn's store of gradients for one that reports each entry.
#[derive(Debug)]
pub(crate) struct HookBackward;

impl<B: Backend> Backward<B, 1> for HookBackward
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
