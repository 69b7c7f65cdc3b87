//! The backward passes of [`GradientOps`].

use std::sync::atomic::Ordering;

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, BackendTensor, TensorMetadata};
use burn::backend::{DispatchKindConversion, DispatchTensor};
use burn::tensor::Tensor;

use super::{CustomBackward, GradientOps, GradientProduct};
use crate::compat::{GradientHook, HookBackward, depth_of};

/// Forward passes that have no backward pass would otherwise make each graph deeper than the last.
const MOST_PADDING: usize = 1 << 15;

impl<B: Backend, C: CheckpointStrategy> GradientOps for Autodiff<B, C>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn as_linear(
        output: FloatTensor<Self>,
        input: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        bias: FloatTensor<Self>,
        [for_input, for_weight]: [Option<GradientProduct>; 2],
    ) -> FloatTensor<Self> {
        let op = LinearBackward.prepare::<C>([input.node(), weight.node(), bias.node()]);
        match op.compute_bound().stateful() {
            OpsKind::Tracked(mut op) => {
                let mut source = |product: Option<GradientProduct>, other_factor| match product {
                    Some(product) => Source::Product(product),
                    None => Source::Factor(op.checkpoint(other_factor)),
                };
                let saved = Saved {
                    for_weight: weight.is_tracked().then(|| source(for_weight, &input)),
                    for_input: input.is_tracked().then(|| source(for_input, &weight)),
                };
                op.finish(saved, output.into_primitive())
            }
            OpsKind::UnTracked(op) => op.finish(output.into_primitive()),
        }
    }

    fn as_product(
        output: FloatTensor<Self>,
        input: FloatTensor<Self>,
        product: GradientProduct,
    ) -> FloatTensor<Self> {
        record::<B, C, _>(ProductBackward, product, input, output)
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

/// What gives each factor's gradient, if it needs one.
#[derive(Clone, Debug)]
struct Saved {
    for_input: Option<Source>,
    for_weight: Option<Source>,
}

#[derive(Clone, Debug)]
enum Source {
    /// The other factor, in floats.
    Factor(NodeId),
    Product(GradientProduct),
}

impl<B: Backend> Backward<B, 3> for LinearBackward
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = Saved;

    fn backward(self, ops: Ops<Saved, 3>, grads: &mut Gradients, checkpointer: &mut Checkpointer) {
        let [input, weight, bias] = ops.parents;
        let grad = grads.consume::<B>(&ops.node);
        let mut gradient = |source, in_floats: fn(_, _) -> _| match source {
            Source::Factor(other) => {
                in_floats(checkpointer.retrieve_node_output(other), grad.clone())
            }
            Source::Product(product) => applied::<B>(&product, grad.clone()),
        };
        if let Some((input, source)) = input.zip(ops.state.for_input) {
            grads.register::<B>(input.id, gradient(source, B::linear_x_backward));
        }
        if let Some((weight, source)) = weight.zip(ops.state.for_weight) {
            grads.register::<B>(weight.id, gradient(source, B::linear_weight_backward));
        }
        if let Some(bias) = bias {
            grads.register::<B>(bias.id, B::linear_bias_backward(grad));
        }
    }
}

fn applied<B: Backend>(product: &GradientProduct, gradient: FloatTensor<B>) -> FloatTensor<B>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    let gradient = DispatchTensor::from_backend(BackendTensor::<B>::Float(gradient));
    let result = (product.0)(Tensor::from_dispatch(gradient)).into_dispatch();
    let result = DispatchTensor::try_into_backend(result);
    result.expect("a product stays on its backend").float()
}

#[derive(Debug)]
struct ProductBackward;

impl<B: Backend> Backward<B, 1> for ProductBackward
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = GradientProduct;

    fn backward(self, ops: Ops<GradientProduct, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let gradient = grads.consume::<B>(&ops.node);
        if let [Some(input)] = ops.parents {
            grads.register::<B>(input.id, applied::<B>(&ops.state, gradient));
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
