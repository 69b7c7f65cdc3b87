use burn::module::Module;
use burn::nn::activation::Activation;
use burn::nn::{self, LstmState};
use burn::tensor::Tensor;

use super::GateController;
use super::gates::{batch_first, clipped, direction, share_among, unroll, zero_state};
use crate::ops::SharedInput;

/// The twin of [`nn::Lstm`].
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "they are Burn's")]
#[non_exhaustive]
pub struct Lstm {
    pub input_gate: GateController,
    pub forget_gate: Option<GateController>,
    pub output_gate: GateController,
    pub cell_gate: GateController,
    pub d_hidden: usize,
    pub batch_first: bool,
    pub reverse: bool,
    pub clip: Option<f64>,
    pub input_forget: bool,
    pub gate_activation: Activation,
    pub cell_activation: Activation,
    pub hidden_activation: Activation,
}

twin_of!(nn::Lstm => Lstm:
    input_gate, output_gate, cell_gate, d_hidden, batch_first, reverse, clip, input_forget,
    gate_activation, cell_activation, hidden_activation; each forget_gate => then with_siblings);

impl Lstm {
    fn with_siblings(mut self) -> Self {
        let gates = [
            &mut self.input_gate,
            &mut self.output_gate,
            &mut self.cell_gate,
        ];
        share_among(gates.into_iter().chain(&mut self.forget_gate), 4);
        self
    }

    /// As Burn's.
    pub fn forward(
        &self,
        batched_input: Tensor<3>,
        state: Option<LstmState<2>>,
    ) -> (Tensor<3>, LstmState<2>) {
        batch_first(self.batch_first, batched_input, |sequence| {
            self.run(sequence, self.reverse, state)
        })
    }

    fn run(
        &self,
        sequence: &Tensor<3>,
        is_reversed: bool,
        state: Option<LstmState<2>>,
    ) -> (Tensor<3>, LstmState<2>) {
        let zeros = || zero_state(sequence, self.d_hidden);
        let (mut cell, hidden) = state.map_or_else(|| (zeros(), zeros()), LstmState::unpack);
        let gates = [&self.input_gate, &self.output_gate, &self.cell_gate];
        let shared = SharedInput::new(sequence.clone());
        let [input, output, candidate] = gates.map(|gate| gate.over(&shared));
        let forget = (!self.input_forget).then(|| {
            let gate = self.forget_gate.as_ref();
            gate.expect("Lstm: without `input_forget`, it needs a `forget_gate`")
                .over(&shared)
        });
        let (outputs, hidden) = unroll(sequence, is_reversed, hidden, |step, hidden| {
            let hidden = SharedInput::new(hidden);
            let admitted = self.gate_activation.forward(input.sum(step, &hidden));
            let kept = match &forget {
                Some(forget) => self.gate_activation.forward(forget.sum(step, &hidden)),
                None => 1.0 - admitted.clone(),
            };
            let candidate = self.cell_activation.forward(candidate.sum(step, &hidden));
            cell = clipped(kept * cell.clone() + admitted * candidate, self.clip);
            self.gate_activation.forward(output.sum(step, &hidden))
                * self.hidden_activation.forward(cell.clone())
        });
        (outputs, LstmState::new(cell, hidden))
    }
}

/// The twin of [`nn::BiLstm`].
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "they are Burn's")]
#[non_exhaustive]
pub struct BiLstm {
    pub forward: Lstm,
    pub reverse: Lstm,
    pub d_hidden: usize,
    pub batch_first: bool,
}

twin_of!(nn::BiLstm => BiLstm: forward, reverse, d_hidden, batch_first);

impl BiLstm {
    /// As Burn's.
    pub fn forward(
        &self,
        batched_input: Tensor<3>,
        state: Option<LstmState<3>>,
    ) -> (Tensor<3>, LstmState<3>) {
        let start = |index| Some(state.clone()?.map_state(|both| direction(&both, index)));
        batch_first(self.batch_first, batched_input, |sequence| {
            let ahead = self.forward.run(sequence, false, start(0));
            let back = self.reverse.run(sequence, true, start(1));
            (
                Tensor::cat(vec![ahead.0, back.0], 2),
                LstmState::stack(vec![ahead.1, back.1], 0),
            )
        })
    }
}
