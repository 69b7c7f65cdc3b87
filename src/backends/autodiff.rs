//! The backward pass of an integer product: that of a float linear layer.

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Autodiff, Backend, TensorMetadata};
use burn::tensor::IntDType;

use crate::layout::Blocks;
use crate::ops::{BlockOps, StraightThrough, ThroughBlocks};

impl<B: Backend, C: CheckpointStrategy> StraightThrough for Autodiff<B, C> {
    fn as_linear(
        output: FloatTensor<Self>,
        input: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        bias: FloatTensor<Self>,
    ) -> FloatTensor<Self> {
        let op = LinearBackward.prepare::<C>([input.node(), weight.node(), bias.node()]);
        match op.compute_bound().stateful() {
            OpsKind::Tracked(mut op) => {
                let kept = Kept {
                    input: weight.is_tracked().then(|| op.checkpoint(&input)),
                    weight: input.is_tracked().then(|| op.checkpoint(&weight)),
                };
                op.finish(kept, output.into_primitive())
            }
            OpsKind::UnTracked(op) => op.finish(output.into_primitive()),
        }
    }
}

#[derive(Debug)]
struct LinearBackward;

/// Each factor is kept only if the other needs a gradient.
#[derive(Clone, Debug)]
struct Kept {
    input: Option<NodeId>,
    weight: Option<NodeId>,
}

impl<B: Backend> Backward<B, 3> for LinearBackward {
    type State = Kept;

    fn backward(self, ops: Ops<Kept, 3>, grads: &mut Gradients, checkpointer: &mut Checkpointer) {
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

impl<B: BlockOps, C: CheckpointStrategy> ThroughBlocks for Autodiff<B, C> {
    fn as_product(
        output: FloatTensor<Self>,
        input: FloatTensor<Self>,
        codes: IntTensor<Self>,
        scales: IntTensor<Self>,
        terms: IntTensor<Self>,
        format: Blocks,
    ) -> FloatTensor<Self> {
        let op = BlocksBackward.prepare::<C>([input.node()]);
        match op.compute_bound().stateful() {
            OpsKind::Tracked(op) => {
                op.finish(([codes, scales, terms], format), output.into_primitive())
            }
            OpsKind::UnTracked(op) => op.finish(output.into_primitive()),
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
