use burn::module::Module;
use burn::nn::activation::Activation;
use burn::nn::{self, RnnState};
use burn::tensor::Tensor;

use super::GateController;
use super::gates::{batch_first, clipped, direction, joined, unroll, zero_state};
use crate::ops::SharedInput;

/// The twin of [`nn::Rnn`].
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "they are Burn's")]
#[non_exhaustive]
pub struct Rnn {
    pub gate: GateController,
    pub d_hidden: usize,
    pub batch_first: bool,
    pub reverse: bool,
    pub clip: Option<f64>,
    pub hidden_activation: Activation,
}

twin_of!(nn::Rnn => Rnn: gate, d_hidden, batch_first, reverse, clip, hidden_activation);

impl Rnn {
    /// As Burn's.
    pub fn forward(
        &self,
        batched_input: Tensor<3>,
        state: Option<RnnState<2>>,
    ) -> (Tensor<3>, RnnState<2>) {
        let (outputs, hidden) = batch_first(self.batch_first, batched_input, |sequence| {
            self.run(sequence, self.reverse, state.map(|state| state.hidden))
        });
        (outputs, RnnState::new(hidden))
    }

    fn run(
        &self,
        sequence: &Tensor<3>,
        is_reversed: bool,
        state: Option<Tensor<2>>,
    ) -> (Tensor<3>, Tensor<2>) {
        let hidden = state.unwrap_or_else(|| zero_state(sequence, self.d_hidden));
        let gate = self.gate.over(&SharedInput::new(sequence.clone()));
        unroll(sequence, is_reversed, hidden, |step, hidden| {
            clipped(
                self.hidden_activation
                    .forward(gate.sum(step, &SharedInput::new(hidden))),
                self.clip,
            )
        })
    }
}

/// The twin of [`nn::BiRnn`].
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "they are Burn's")]
#[non_exhaustive]
pub struct BiRnn {
    pub forward: Rnn,
    pub reverse: Rnn,
    pub d_hidden: usize,
    pub batch_first: bool,
}

twin_of!(nn::BiRnn => BiRnn: forward, reverse, d_hidden, batch_first);

impl BiRnn {
    /// As Burn's.
    pub fn forward(
        &self,
        batched_input: Tensor<3>,
        state: Option<RnnState<3>>,
    ) -> (Tensor<3>, RnnState<3>) {
        let start = |index| Some(direction(&state.as_ref()?.hidden, index));
        let (outputs, hidden) = batch_first(self.batch_first, batched_input, |sequence| {
            joined([
                self.forward.run(sequence, false, start(0)),
                self.reverse.run(sequence, true, start(1)),
            ])
        });
        (outputs, RnnState::new(hidden))
    }
}
