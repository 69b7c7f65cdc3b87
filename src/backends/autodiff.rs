//! The backward passes of [`GradientOps`].

use std::sync::atomic::Ordering;

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Autodiff, Backend, BackendTensor, TensorMetadata};
use burn::backend::{DispatchKindConversion, DispatchTensor};
use burn::tensor::{IntDType, Tensor};

use super::{BlockOps, CustomBackward, GradientOps};
use crate::compat::{GradientHook, HookBackward, depth_of};
use crate::layout::Blocks;

/// Forward passes that have no backward pass would otherwise make each graph deeper than the last.
const MOST_PADDING: usize = 1 << 15;

impl<B: BlockOps, C: CheckpointStrategy> GradientOps for Autodiff<B, C>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn as_linear(
        output: FloatTensor<Self>,
        input: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        bias: FloatTensor<Self>,
    ) -> FloatTensor<Self> {
        let op = LinearBackward.prepare::<C>([input.node(), weight.node(), bias.node()]);
        match op.compute_bound().stateful() {
            OpsKind::Tracked(mut op) => {
                let saved = Saved {
                    input: weight.is_tracked().then(|| op.checkpoint(&input)),
                    weight: input.is_tracked().then(|| op.checkpoint(&weight)),
                };
                op.finish(saved, output.into_primitive())
            }
            OpsKind::UnTracked(op) => op.finish(output.into_primitive()),
        }
    }

    fn as_product(
        output: FloatTensor<Self>,
        input: FloatTensor<Self>,
        codes: IntTensor<Self>,
        scales: IntTensor<Self>,
        terms: IntTensor<Self>,
        format: Blocks,
    ) -> FloatTensor<Self> {
        let weights = ([codes, scales, terms], format);
        record::<B, C, _>(BlocksBackward, weights, input, output)
    }

    fn custom_backward(
        output: FloatTensor<Self>,
        mut input: FloatTensor<Self>,
        back: CustomBackward,
    ) -> FloatTensor<Self> {
        let depth = depth_of(&input.node());
        let lacking = back
            .last_depth
            .load(Ordering::Relaxed)
            .saturating_sub(depth);
        let padding = if lacking > MOST_PADDING { 0 } else { lacking };
        for _ in 0..padding {
            input = record::<B, C, _>(IdentityBackward, (), input.clone(), input);
        }
        back.last_depth
            .store(depth + padding + 1, Ordering::Relaxed);
        record::<B, C, _>(ClosureBackward, back, input, output)
    }

    fn gradient_hook(loss: FloatTensor<Self>, hook: GradientHook) -> FloatTensor<Self> {
        record::<B, C, _>(HookBackward, hook, loss.clone(), loss)
    }
}

/// Records `output` in the graph as the result of an op on `input` alone.
fn record<B: Backend, C: CheckpointStrategy, T: Backward<B, 1>>(
    backward: T,
    state: T::State,
    input: FloatTensor<Autodiff<B, C>>,
    output: FloatTensor<Autodiff<B, C>>,
) -> FloatTensor<Autodiff<B, C>> {
    let op = backward.prepare::<C>([input.node()]);
    match op.compute_bound().stateful() {
        OpsKind::Tracked(op) => op.finish(state, output.into_primitive()),
        OpsKind::UnTracked(op) => op.finish(output.into_primitive()),
    }
}

#[derive(Debug)]
struct LinearBackward;

/// Each factor is saved only if the other needs a gradient.
#[derive(Clone, Debug)]
struct Saved {
    input: Option<NodeId>,
    weight: Option<NodeId>,
}

impl<B: Backend> Backward<B, 3> for LinearBackward {
    type State = Saved;

    fn backward(self, ops: Ops<Saved, 3>, grads: &mut Gradients, checkpointer: &mut Checkpointer) {
        let [input, weight, bias] = ops.parents;
        let grad = grads.consume::<B>(&ops.node);
        if let Some((input, weight)) = input.zip(ops.state.weight) {
            let weight = checkpointer.retrieve_node_output(weight);
            grads.register::<B>(input.id, B::linear_x_backward(weight, grad.clone()));
        }
        if let Some((weight, input)) = weight.zip(ops.state.input) {
            let input = checkpointer.retrieve_node_output(input);
            grads.register::<B>(weight.id, B::linear_weight_backward(input, grad.clone()));
        }
        if let Some(bias) = bias {
            grads.register::<B>(bias.id, B::linear_bias_backward(grad));
        }
    }
}

#[derive(Debug)]
struct BlocksBackward;

impl<B: BlockOps> Backward<B, 1> for BlocksBackward {
    type State = ([IntTensor<B>; 3], Blocks);

    fn backward(self, ops: Ops<Self::State, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let (grad, ([codes, scales, terms], format)) = (grads.consume::<B>(&ops.node), ops.state);
        if let [Some(input)] = ops.parents {
            let channels = grad.shape()[1];
            let all = B::int_arange(0..channels as i64, &grad.device(), IntDType::I32);
            let rows = B::decode_blocks(all, codes, scales, terms, channels, format);
            grads.register::<B>(input.id, B::float_matmul(grad, rows));
        }
    }
}

#[derive(Debug)]
struct IdentityBackward;

impl<B: Backend> Backward<B, 1> for IdentityBackward {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let gradient = grads.consume::<B>(&ops.node);
        if let [Some(input)] = ops.parents {
            grads.register::<B>(input.id, gradient);
        }
    }
}

#[derive(Debug)]
struct ClosureBackward;

impl<B: Backend> Backward<B, 1> for ClosureBackward
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = CustomBackward;

    fn backward(self, ops: Ops<CustomBackward, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let gradient = grads.consume::<B>(&ops.node);
        if let [Some(input)] = ops.parents {
            let device = gradient.device();
            let gradient = DispatchTensor::from_backend(BackendTensor::<B>::Float(gradient));
            let data = (ops.state.back)(Tensor::from_dispatch(gradient));
            grads.register::<B>(input.id, B::float_from_data(data, &device));
        }
    }
}
