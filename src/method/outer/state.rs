//! How one rank's weights stand to those that all ranks share.

use burn::tensor::Tensor;

use crate::Result;
use crate::comm::Description;
use crate::method::local::{self, Nesterov};
use crate::method::{LocalState, Replica, State, Tally};
use crate::model::{Flat, Parameter, are_present, parameters};

/// The name in a checkpoint of the means that have arrived.
const ARRIVED: &str = "outer-mean";

#[derive(Clone, Default)]
pub(super) struct OuterState {
    model: Description,
    /// The steps since the replicas were last equal.
    pub age: u64,
    pub local: LocalState,
    /// The mean update of the fragment that was sent last, until it lands.
    pub arrived: Option<Flat>,
    velocities: Flat,
}

/// For each parameter that was sent: its index, and its start and tally until then.
#[derive(Default)]
pub(super) struct Receipt(Vec<(usize, Option<Tensor<1>>, Tally)>);

impl Receipt {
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

impl OuterState {
    fn new(parameters: &[Parameter]) -> Self {
        Self {
            model: parameters::describe(parameters),
            age: 0,
            local: LocalState::none(parameters.len()),
            arrived: None,
            velocities: vec![None; parameters.len()],
        }
    }

    /// Starts afresh for another model, which a step can bring after `reset_residuals`.
    pub fn adopt(&mut self, parameters: &[Parameter]) -> Result<()> {
        let model = parameters::describe(parameters);
        if model != self.model && self.age > 0 {
            return Err(local::changed_between_exchanges(&model, &self.model));
        }
        if model != self.model {
            *self = Self::new(parameters);
        }
        Ok(())
    }

    pub fn shared(&self, replica: &dyn Replica, chosen: &[bool]) -> Result<Flat> {
        local::shared(&self.local.anchors, replica, chosen)
    }

    /// Steps the inner optimizer, and anchors the weights that move for the first time.
    pub fn step(&mut self, replica: &mut dyn Replica, gradients: Flat, samples: u64) -> Result<()> {
        let shared = self.shared(replica, &are_present(&gradients))?;
        replica.step_inner(gradients)?;
        let LocalState {
            anchors, tallies, ..
        } = &mut self.local;
        for ((anchor, tally), shared) in anchors.iter_mut().zip(tallies).zip(shared) {
            *tally += Tally {
                steps: 1,
                samples,
                has_moved: shared.is_some(),
            };
            *anchor = anchor.take().or(shared);
        }
        self.age += 1;
        Ok(())
    }

    /// How far this rank has moved the chosen parameters. Their next updates count from here.
    pub fn send(&mut self, replica: &dyn Replica, chosen: &[bool]) -> Result<(Flat, Receipt)> {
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
    pub fn include_resting(&mut self, parameters: &[Parameter]) {
        let LocalState {
            anchors, tallies, ..
        } = &mut self.local;
        for ((tally, anchor), parameter) in tallies.iter_mut().zip(anchors).zip(parameters) {
            tally.has_moved |= anchor.is_some() && parameter.is_trained;
        }
    }

    /// Takes back [`send`](Self::send), so that the next turn sends those steps too.
    pub fn unsend(&mut self, receipt: Receipt) {
        for (index, start, tally) in receipt.0 {
            self.local.starts[index] = start;
            self.local.tallies[index] += tally;
        }
    }

    /// Puts what was just sent back to the shared weights, and forgets its steps.
    pub fn revert(&mut self, replica: &mut dyn Replica, receipt: Receipt) -> Result<()> {
        let mut shared = vec![None; self.velocities.len()];
        for (index, ..) in receipt.0 {
            self.local.starts[index] = None;
            shared[index] = self.local.anchors[index].clone();
        }
        replica.write(shared)
    }

    /// Moves the shared weights by the means that have arrived, and this rank's with them.
    ///
    /// This rank keeps its steps since it sent the updates. It also keeps what the codec has
    /// held back of those, or it would take the same steps again while they wait in the residual.
    pub fn land(&mut self, replica: &mut dyn Replica, means: Flat, outer: Nesterov) -> Result<()> {
        let active = are_present(&means);
        let (shared, mut weights) = (self.shared(replica, &active)?, replica.read(&active)?);
        let LocalState {
            anchors,
            starts,
            held_back,
            ..
        } = &mut self.local;
        for (index, (mean, shared)) in means.into_iter().zip(shared).enumerate() {
            let Some(((mean, shared), own)) = mean.zip(shared).zip(weights[index].take()) else {
                continue;
            };
            let since = own - starts[index].take().unwrap_or_else(|| shared.clone());
            let shared = shared + outer.step(mean, &mut self.velocities[index]);
            let held_back = held_back[index].take();
            starts[index] = held_back.map(|held_back| shared.clone() + held_back);
            let start = starts[index]
                .as_ref()
                .unwrap_or(anchors[index].insert(shared));
            weights[index] = Some(start.clone() + since);
        }
        replica.write(weights)
    }

    /// Once all has been exchanged, gives this rank the shared weights bit for bit.
    pub fn close(&mut self, replica: &mut dyn Replica) -> Result<()> {
        replica.write(self.forget().anchors)
    }

    /// Takes this rank's weights for the shared ones.
    pub fn forget(&mut self) -> LocalState {
        self.age = 0;
        std::mem::replace(&mut self.local, LocalState::none(self.velocities.len()))
    }

    pub fn save(&self, parameters: &[Parameter]) -> State {
        let own = if self.model == parameters::describe(parameters) {
            self.clone()
        } else {
            Self::new(parameters)
        };
        State {
            age: own.age,
            arrays: vec![
                (Nesterov::VELOCITY, own.velocities),
                (ARRIVED, own.arrived.unwrap_or_default()),
            ],
            local: Some(own.local),
        }
    }

    pub fn load(state: State, parameters: &[Parameter]) -> Self {
        let mut arrays = state.arrays.into_iter().map(|(_, array)| array);
        let fresh = Self::new(parameters);
        Self {
            age: state.age,
            local: state.local.unwrap_or(fresh.local),
            velocities: arrays.next().unwrap_or(fresh.velocities),
            arrived: arrays.find(|means| means.iter().any(Option::is_some)),
            model: fresh.model,
        }
    }
}
