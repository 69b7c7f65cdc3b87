//! How one rank's weights stand to those that all ranks share, under a method with local steps.

use std::collections::BTreeMap;

use burn::tensor::Tensor;

use super::{Context, EditMark, LocalState, Replica, State, Tally};
use crate::collective::Replacement;
use crate::comm::Description;
use crate::model::edits::Edit;
use crate::model::{Flat, Parameter, are_present, parameters};
use crate::{Error, Result};

/// The names of a round's arrays in a checkpoint.
pub(crate) const VELOCITY: &str = "outer-velocity";
pub(crate) const ARRIVED: &str = "outer-mean";
pub(crate) const OWED: &str = "owed-gradient";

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
    /// What a run under another method had yet to apply of its gradients. The next step adds it.
    owed: Flat,
}

impl Round {
    fn new(parameters: &[Parameter]) -> Self {
        Self {
            model: parameters::describe(parameters),
            age: 0,
            local: LocalState::none(parameters.len()),
            arrived: None,
            velocities: vec![None; parameters.len()],
            owed: Flat::new(),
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
    pub fn step(
        &mut self,
        replica: &mut dyn Replica,
        mut gradients: Flat,
        samples: u64,
    ) -> Result<()> {
        for (gradient, owed) in gradients.iter_mut().zip(std::mem::take(&mut self.owed)) {
            *gradient = gradient.take().into_iter().chain(owed).reduce(Tensor::add);
        }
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
                ..Tally::default()
            };
            *anchor = anchor.take().or(shared);
        }
        self.age += 1;
        Ok(())
    }

    /// Whether each parameter has left the shared weights, or will in the next step whatever its gradients.
    pub fn moving(&self) -> Vec<bool> {
        let is_owed = |index| matches!(self.owed.get(index), Some(Some(_)));
        (self.local.anchors.iter().enumerate())
            .map(|(index, anchor)| anchor.is_some() || is_owed(index))
            .collect()
    }

    /// For a flush that comes before any step.
    pub fn take_owed(&mut self) -> Option<Flat> {
        Some(std::mem::take(&mut self.owed)).filter(|owed| owed.iter().any(Option::is_some))
    }

    /// An edit is no update: it must not be compressed, nor grow by the outer momentum.
    pub fn note_edits(&mut self, edits: Vec<Edit>) {
        if self.age == 0 {
            // The replicas are equal, so the edited weights are the shared ones.
            for edit in edits.iter().filter(|edit| edit.has_changed) {
                self.velocities
                    .get_mut(edit.index)
                    .into_iter()
                    .for_each(|velocity| edit.spare(velocity));
            }
            return;
        }
        for edit in edits {
            let tally = &mut self.local.tallies[edit.index];
            tally.edit = tally.edit.max(EditMark::Touched);
            if edit.has_changed {
                (tally.edit, tally.has_moved) = (EditMark::Changed, true);
                self.local.anchors[edit.index].get_or_insert(edit.before);
            }
        }
    }

    /// Whether the user has replaced each of the chosen parameters since its last exchange.
    pub fn edited(&self, chosen: &[bool]) -> Vec<bool> {
        let tallies = self.local.tallies.iter().zip(chosen);
        tallies
            .map(|(tally, &is_chosen)| is_chosen && tally.edit != EditMark::None)
            .collect()
    }

    /// Those parameters for an agreement, with any `weights` that are known by then.
    pub fn replacements(&self, chosen: &[bool], mut weights: Flat) -> BTreeMap<usize, Replacement> {
        let edited = self
            .edited(chosen)
            .into_iter()
            .enumerate()
            .filter(|&(_, is_edited)| is_edited);
        let replacement = |(index, _): (usize, bool)| {
            let has_changed = self.local.tallies[index].edit == EditMark::Changed;
            let weights = weights.get_mut(index).and_then(Option::take);
            (
                index,
                Replacement {
                    has_changed,
                    weights,
                },
            )
        };
        edited.map(replacement).collect()
    }

    /// Ends the round, and gives this rank the shared weights bit for bit.
    pub fn close(&mut self, replica: &mut dyn Replica) -> Result<()> {
        replica.write(self.forget().anchors)
    }

    /// A copy to go back to. A copy of the velocities would keep them from changing in place.
    pub fn without_velocities(&self) -> Self {
        Self {
            velocities: Flat::new(),
            ..self.clone()
        }
    }

    pub fn go_back_to(&mut self, copy: Self) {
        *self = Self {
            velocities: std::mem::take(&mut self.velocities),
            ..copy
        };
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
                (OWED, own.owed),
            ],
            local: (own.age > 0).then_some(own.local),
            ..State::default()
        }
    }

    pub fn load(state: State, parameters: &[Parameter]) -> Self {
        let mut arrays = state.arrays.into_iter().map(|(_, array)| array);
        let fresh = Self::new(parameters);
        Self {
            age: state.age,
            local: state.local.unwrap_or(fresh.local),
            velocities: arrays.next().unwrap_or(fresh.velocities),
            arrived: arrays
                .next()
                .filter(|means| means.iter().any(Option::is_some)),
            owed: arrays.next().unwrap_or_default(),
            model: fresh.model,
        }
    }
}
