//! What the recurrent twins share. Inside them, a sequence is `[batch, len, width]`.

use burn::module::Module;
use burn::nn;
use burn::tensor::Tensor;

use super::{Linear, share_input};
use crate::ops::SharedInput;

/// The twin of [`nn::GateController`].
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "they are Burn's")]
#[non_exhaustive]
pub struct GateController {
    pub input_transform: Linear,
    pub hidden_transform: Linear,
}

twin_of!(nn::GateController => GateController: input_transform, hidden_transform);

impl GateController {
    /// As Burn's.
    pub fn gate_product(&self, input: Tensor<2>, hidden: Tensor<2>) -> Tensor<2> {
        self.input_transform.forward(input) + self.hidden_transform.forward(hidden)
    }

    /// Multiplies the inputs of all steps at once, which reads the weights only once.
    pub(super) fn over(&self, sequence: &SharedInput<3>) -> Gate<'_> {
        Gate {
            inputs: self.input_transform.0.forward_shared(sequence),
            hidden: &self.hidden_transform,
        }
    }
}

/// All `gates` share their input, and the first `recalling` their hidden state too.
pub(super) fn share_among<'a>(
    gates: impl IntoIterator<Item = &'a mut GateController>,
    recalling: usize,
) {
    let layers =
        |gate: &'a mut GateController| (&mut gate.input_transform, &mut gate.hidden_transform);
    let (inputs, hidden): (Vec<_>, Vec<_>) = gates.into_iter().map(layers).unzip();
    share_input(inputs);
    share_input(hidden.into_iter().take(recalling));
}

/// A gate whose input products are ready for a whole sequence.
pub(super) struct Gate<'a> {
    inputs: Tensor<3>,
    pub hidden: &'a Linear,
}

impl Gate<'_> {
    pub fn input(&self, step: usize) -> Tensor<2> {
        self.inputs.clone().narrow(1, step, 1).squeeze_dim(1)
    }

    pub fn sum(&self, step: usize, hidden: &SharedInput<2>) -> Tensor<2> {
        self.input(step) + self.hidden.0.forward_shared(hidden)
    }
}

/// Calls `advance` with each step and the hidden state before it. Returns all states, and the last.
pub(super) fn unroll(
    sequence: &Tensor<3>,
    is_reversed: bool,
    mut hidden: Tensor<2>,
    mut advance: impl FnMut(usize, Tensor<2>) -> Tensor<2>,
) -> (Tensor<3>, Tensor<2>) {
    let ([batch, len, _], width) = (sequence.dims(), hidden.dims()[1]);
    if len == 0 {
        return (Tensor::zeros([batch, 0, width], &sequence.device()), hidden);
    }
    let mut states = Vec::with_capacity(len);
    for count in 0..len {
        hidden = advance(if is_reversed { len - 1 - count } else { count }, hidden);
        states.push(hidden.clone());
    }
    if is_reversed {
        states.reverse();
    }
    (Tensor::stack(states, 1), hidden)
}

pub(super) fn zero_state(sequence: &Tensor<3>, width: usize) -> Tensor<2> {
    Tensor::zeros(
        [sequence.dims()[0], width],
        (&sequence.device(), sequence.dtype()),
    )
}

pub(super) fn clipped(values: Tensor<2>, clip: Option<f64>) -> Tensor<2> {
    match clip {
        Some(clip) => values.clamp(-clip, clip),
        None => values,
    }
}

/// Runs `work` with the batch first, wherever the caller has it.
pub(super) fn batch_first<State>(
    is_first: bool,
    sequence: Tensor<3>,
    work: impl FnOnce(&Tensor<3>) -> (Tensor<3>, State),
) -> (Tensor<3>, State) {
    if is_first {
        return work(&sequence);
    }
    let (output, state) = work(&sequence.swap_dims(0, 1));
    (output.swap_dims(0, 1), state)
}

/// Direction `index` of a state that has both.
pub(super) fn direction(states: &Tensor<3>, index: usize) -> Tensor<2> {
    states.clone().narrow(0, index, 1).squeeze_dim(0)
}

/// Joins what the two directions gave: their outputs, and their last hidden states.
pub(super) fn joined([ahead, back]: [(Tensor<3>, Tensor<2>); 2]) -> (Tensor<3>, Tensor<3>) {
    (
        Tensor::cat(vec![ahead.0, back.0], 2),
        Tensor::stack(vec![ahead.1, back.1], 0),
    )
}
