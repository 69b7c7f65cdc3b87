//! The backward pass of a detour.

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, Backend, BackendTensor, DispatchKindConversion, DispatchTensor, TensorMetadata,
};
use burn::tensor::Tensor;

use crate::ops::custom_backward::{CustomBackward, CustomBackwardOps};

impl<B: Backend, C: CheckpointStrategy> CustomBackwardOps for Autodiff<B, C>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn custom_backward(
        output: FloatTensor<Self>,
        input: FloatTensor<Self>,
        back: CustomBackward,
    ) -> FloatTensor<Self> {
        let op = DetourBackward.prepare::<C>([input.node()]);
        match op.compute_bound().stateful() {
            OpsKind::Tracked(op) => op.finish(back, output.into_primitive()),
            OpsKind::UnTracked(op) => op.finish(output.into_primitive()),
        }
    }
}

#[derive(Debug)]
struct DetourBackward;

impl<B: Backend> Backward<B, 1> for DetourBackward
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = CustomBackward;

    fn backward(self, ops: Ops<CustomBackward, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let gradient = grads.consume::<B>(&ops.node);
        if let [Some(input)] = ops.parents {
            let device = gradient.device();
            let gradient = DispatchTensor::from_backend(BackendTensor::<B>::Float(gradient));
            let data = (ops.state.0)(Tensor::from_dispatch(gradient));
            grads.register::<B>(input.id, B::float_from_data(data, &device));
        }
    }
}
