//! The backward pass of an integer product: that of a float linear layer.

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend};

use crate::ops::StraightThrough;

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
