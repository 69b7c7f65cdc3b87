//! Sends some of a round's updates off, and lands their mean while the local steps go on.

use burn::tensor::Tensor;

use crate::Result;
use crate::method::local::Nesterov;
use crate::method::round::Round;
use crate::method::{EditMark, LocalState, Replica, Tally};
use crate::model::{Flat, Parameter, are_present};

/// For each parameter that was sent: its index, and its start and tally until then.
#[derive(Default)]
pub(super) struct Receipt(Vec<(usize, Option<Tensor<1>>, Tally)>);

impl Receipt {
    pub fn has_inherited(&self) -> bool {
        self.0.iter().any(|(.., tally)| tally.has_inherited)
    }

    /// The samples of every parameter, unless they all have the `most`. Fragments leave at different
    /// steps, so a flush finds each with its own.
    pub fn samples_each(&self, parameters: &[Parameter], most: u64) -> Vec<u64> {
        let mut all = Vec::new();
        for (index, _, tally) in self.0.iter().filter(|sent| sent.2.samples != most) {
            all.resize(parameters.len(), most);
            all[*index] = tally.samples;
        }
        all
    }

    /// The most samples of any parameter, and the mean steps of the trained values.
    pub fn samples_and_steps(&self, parameters: &[Parameter]) -> (u64, u64) {
        let (mut samples, mut values, mut value_steps) = (0, 0, 0);
        for &(index, _, tally) in &self.0 {
            let len = parameters[index].len() as u128 * u128::from(parameters[index].is_trained);
            samples = tally.samples.max(samples);
            (values, value_steps) = (values + len, value_steps + len * u128::from(tally.steps));
        }
        (samples, value_steps.checked_div(values).unwrap_or(1) as u64)
    }
}

impl Round {
    /// How far this rank has moved the chosen parameters. Their next updates count from here.
    pub(super) fn send(
        &mut self,
        replica: &dyn Replica,
        chosen: &[bool],
    ) -> Result<(Flat, Receipt)> {
        let local = &mut self.local;
        let has_moved = |(&is_chosen, tally): (&bool, &Tally)| is_chosen && tally.has_moved;
        let moved: Vec<bool> = chosen.iter().zip(&local.tallies).map(has_moved).collect();
        let (mut updates, mut receipt) = (replica.read(&moved)?, Receipt::default());
        for index in (0..chosen.len()).filter(|&index| chosen[index]) {
            let start = local.starts[index].clone();
            local.starts[index] = updates[index].clone().or(start.clone());
            let from = start.clone().or_else(|| local.anchors[index].clone());
            updates[index] = updates[index]
                .take()
                .zip(from)
                .map(|(now, from)| now - from);
            let tally = std::mem::take(&mut local.tallies[index]);
            receipt.0.push((index, start, tally));
        }
        Ok((updates, receipt))
    }

    /// Makes the next exchange send every anchored parameter that is still trained, so that a flush
    /// delivers residuals too.
    pub(super) fn include_resting(&mut self, parameters: &[Parameter]) {
        let LocalState {
            anchors, tallies, ..
        } = &mut self.local;
        for ((tally, anchor), parameter) in tallies.iter_mut().zip(anchors).zip(parameters) {
            tally.has_moved |= anchor.is_some() && parameter.is_trained;
        }
    }

    /// Takes back [`send`](Self::send), so that the next turn sends those steps too.
    pub(super) fn unsend(&mut self, receipt: Receipt) {
        for (index, start, tally) in receipt.0 {
            self.local.starts[index] = start;
            self.local.tallies[index] += tally;
        }
    }

    /// Keeps the sent samples until their mean lands, since the user may edit the weights before that.
    pub(super) fn note_sent(&mut self, receipt: Receipt) {
        for (index, _, sent) in receipt.0 {
            self.local.tallies[index].sent_samples = sent.samples;
        }
    }

    /// Puts what was just sent back to the shared weights, and forgets its steps.
    pub(super) fn revert(&mut self, replica: &mut dyn Replica, receipt: Receipt) -> Result<()> {
        let mut shared = vec![None; self.velocities.len()];
        for (index, ..) in receipt.0 {
            self.local.starts[index] = None;
            shared[index] = self.local.anchors[index].clone();
        }
        replica.write(shared)
    }

    pub(super) fn note_replaced(&mut self, indices: &[usize]) {
        for &index in indices {
            self.local.tallies[index].is_replaced = true;
        }
    }

    /// Moves the shared weights by the means that have arrived, and this rank's with them.
    ///
    /// This rank keeps its steps since it sent the updates. It also keeps what the codec has
    /// held back of those, or it would take the same steps again while they wait in the residual.
    pub(super) fn land(
        &mut self,
        replica: &mut dyn Replica,
        means: Flat,
        outer: Nesterov,
    ) -> Result<()> {
        let active = are_present(&means);
        let (shared, mut weights) = (self.shared(replica, &active)?, replica.read(&active)?);
        let LocalState {
            anchors,
            starts,
            held_back,
            tallies,
        } = &mut self.local;
        for tally in tallies.iter_mut() {
            (tally.samples, tally.sent_samples) = (tally.unshared_samples(), 0);
        }
        for (index, (mean, shared)) in means.into_iter().zip(shared).enumerate() {
            let Some(((mean, shared), own)) = mean.zip(shared).zip(weights[index].take()) else {
                continue;
            };
            let since = own - starts[index].take().unwrap_or_else(|| shared.clone());
            let shared = match std::mem::take(&mut tallies[index].is_replaced) {
                true => {
                    self.velocities[index] = None;
                    mean
                }
                false => shared + outer.step(mean, &mut self.velocities[index]),
            };
            let held_back = held_back[index].take();
            starts[index] = held_back.map(|held_back| shared.clone() + held_back);
            let start = starts[index]
                .as_ref()
                .unwrap_or(anchors[index].insert(shared));
            // Weights that the user has changed since stay so, and replace the shared ones at their turn.
            weights[index] =
                (tallies[index].edit != EditMark::Changed).then(|| start.clone() + since);
        }
        replica.write(weights)
    }
}
