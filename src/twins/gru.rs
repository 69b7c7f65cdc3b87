use burn::module::Module;
use burn::nn;
use burn::nn::activation::Activation;
use burn::tensor::Tensor;

use super::GateController;
use super::gates::{batch_first, clipped, direction, joined, share_among, unroll, zero_state};
use crate::ops::SharedInput;

/// The twin of [`nn::Gru`].
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "they are Burn's")]
#[non_exhaustive]
pub struct Gru {
    pub update_gate: GateController,
    pub reset_gate: GateController,
    pub new_gate: GateController,
    pub d_hidden: usize,
    pub reset_after: bool,
    pub gate_activation: Activation,
    pub hidden_activation: Activation,
    pub clip: Option<f64>,
}

twin_of!(nn::Gru => Gru:
    update_gate, reset_gate, new_gate, d_hidden, reset_after, gate_activation, hidden_activation,
    clip => then with_siblings);

impl Gru {
    fn with_siblings(mut self) -> Self {
        let recalling = if self.reset_after { 3 } else { 2 };
        share_among(
            [
                &mut self.update_gate,
                &mut self.reset_gate,
                &mut self.new_gate,
            ],
            recalling,
        );
        self
    }

    /// As Burn's.
    pub fn forward(&self, batched_input: Tensor<3>, state: Option<Tensor<2>>) -> Tensor<3> {
        self.run(&batched_input, false, state).0
    }

    fn run(
        &self,
        sequence: &Tensor<3>,
        is_reversed: bool,
        state: Option<Tensor<2>>,
    ) -> (Tensor<3>, Tensor<2>) {
        let hidden = state.unwrap_or_else(|| zero_state(sequence, self.d_hidden));
        let gates = [&self.update_gate, &self.reset_gate, &self.new_gate];
        let shared = SharedInput::new(sequence.clone());
        let [update, reset, new] = gates.map(|gate| gate.over(&shared));
        unroll(sequence, is_reversed, hidden, |step, hidden| {
            let shared = SharedInput::new(hidden.clone());
            let [kept, reset] =
                [&update, &reset].map(|gate| self.gate_activation.forward(gate.sum(step, &shared)));
            let recalled = match self.reset_after {
                true => reset * new.hidden.0.forward_shared(&shared),
                false => new.hidden.forward(reset * hidden.clone()),
            };
            let candidate = self.hidden_activation.forward(new.input(step) + recalled);
            clipped((1.0 - kept.clone()) * candidate + kept * hidden, self.clip)
        })
    }
}

/// The twin of [`nn::BiGru`].
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "they are Burn's")]
#[non_exhaustive]
pub struct BiGru {
    pub forward: Gru,
    pub reverse: Gru,
    pub d_hidden: usize,
    pub batch_first: bool,
}

twin_of!(nn::BiGru => BiGru: forward, reverse, d_hidden, batch_first);

impl BiGru {
    /// As Burn's.
    pub fn forward(
        &self,
        batched_input: Tensor<3>,
        state: Option<Tensor<3>>,
    ) -> (Tensor<3>, Tensor<3>) {
        let start = |index| Some(direction(state.as_ref()?, index));
        batch_first(self.batch_first, batched_input, |sequence| {
            joined([
                self.forward.run(sequence, false, start(0)),
                self.reverse.run(sequence, true, start(1)),
            ])
        })
    }
}
