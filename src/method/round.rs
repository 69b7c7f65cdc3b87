//! How one rank's weights stand to those that all ranks share, under a method with local steps.

use burn::tensor::Tensor;

use super::{Context, LocalState, Replica, State, Tally};
use crate::comm::Description;
use crate::model::{Flat, Parameter, are_present, parameters};
use crate::{Error, Result};

/// The names in a checkpoint of the velocities, and of the means that have arrived.
const VELOCITY: &str = "outer-velocity";
const ARRIVED: &str = "outer-mean";

#[derive(Clone, Default)]
pub(super) struct Round {
    model: Description,
    /// The steps since the replicas were last equal. All ranks have the same count, since a skip counts too.
    pub age: u64,
    pub local: LocalState,
    /// A mean update that has come in the background, until it lands.
    pub arrived: Option<Flat>,
    /// The outer momentum.
    pub velocities: Flat,
}

impl Round {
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
    pub fn adopt(&mut self, context: &Context) -> Result<()> {
        let parameters = context.parameters;
        let model = parameters::describe(parameters);
        if model != self.model && self.age > 0 {
            let change = model.difference(&self.model);
            return Err(Error::setting(
                "model",
                format!("it has changed between exchanges, as {change}"),
            ));
        }
        if model != self.model {
            // A model that comes by mistake must not cost this one its momentum.
            context.reducer.store().check(parameters)?;
            *self = Self::new(parameters);
        }
        Ok(())
    }

    /// Between two exchanges, whether this rank has moved each parameter.
    pub fn moved(&self) -> Option<Vec<bool>> {
        (self.age > 0).then(|| are_present(&self.local.anchors))
    }

    /// The chosen parameters' shared weights. A parameter without an anchor has not left them.
    pub fn shared(&self, replica: &dyn Replica, chosen: &[bool]) -> Result<Flat> {
        let anchors = chosen.iter().zip(&self.local.anchors);
        let is_resting = |(&is_chosen, anchor): (&bool, &Option<_>)| is_chosen && anchor.is_none();
        let resting = replica.read(&anchors.clone().map(is_resting).collect::<Vec<_>>())?;
        let pick = |((&is_chosen, anchor), resting): ((&bool, &Option<Tensor<1>>), _)| {
            anchor.clone().filter(|_| is_chosen).or(resting)
        };
        Ok(anchors.zip(resting).map(pick).collect())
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

    /// Ends the round, and gives this rank the shared weights bit for bit.
    pub fn close(&mut self, replica: &mut dyn Replica) -> Result<()> {
        replica.write(self.forget().anchors)
    }

    /// Ends the round, and takes this rank's weights for the shared ones.
    pub fn forget(&mut self) -> LocalState {
        (self.age, self.arrived) = (0, None);
        std::mem::replace(&mut self.local, LocalState::none(self.velocities.len()))
    }

    pub fn save(&self, parameters: &[Parameter]) -> State {
        let own = match self.model == parameters::describe(parameters) {
            true => self.clone(),
            false => Self::new(parameters),
        };
        State {
            age: own.age,
            arrays: vec![
                (VELOCITY, own.velocities),
                (ARRIVED, own.arrived.unwrap_or_default()),
            ],
            local: (own.age > 0).then_some(own.local),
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
