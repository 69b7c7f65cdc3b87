//! Every rank steps on the mean gradients of the step before, which travelled while it computed.

use super::{Algorithm, Context, Standing, State, Stepped};
use crate::collective::{Contribution, PendingSum, Reducer, Start};
use crate::comm::Call;
use crate::model::edits::Edit;
use crate::model::{Flat, Parameter};
use crate::{Result, Worker};

/// The name of the delayed means in a checkpoint.
pub(crate) const DELAYED: &str = "delayed";

pub(crate) struct Delayed {
    agrees_in_background: bool,
    pending: Option<PendingSum>,
    /// The means that the model has yet to receive.
    arrived: Option<Flat>,
}

impl Delayed {
    pub fn new(agrees_in_background: bool) -> Self {
        Self {
            agrees_in_background,
            pending: None,
            arrived: None,
        }
    }
}

impl Algorithm for Delayed {
    fn mean(&mut self, own: Result<Contribution>, context: &mut Context) -> Result<Stepped> {
        self.finish_sum(context.reducer, context.worker)?;
        let (reducer, parameters) = (&mut *context.reducer, context.parameters);
        let proposal = reducer.propose(Call::Step, parameters, own, self.arrived.is_some());
        let start = if self.agrees_in_background {
            // A fault in the gradients waits for the next call, as it does on the other ranks, so all
            // apply the same means. A model that those would not fit is refused before the others hear.
            reducer.store().check(parameters)?;
            Start::AfterAgreement(proposal)
        } else if let Some(summation) = reducer.agree(proposal, context.worker)? {
            Start::Background(summation)
        } else {
            return Ok(Stepped::Skipped);
        };
        self.pending = Some(context.start(start)?);
        Ok(Stepped::Taken(self.arrived.take()))
    }

    fn standing(&self) -> Standing {
        Standing {
            is_behind: self.pending.is_some() || self.arrived.is_some(),
            ..Standing::default()
        }
    }

    fn finish_sum(&mut self, reducer: &mut Reducer, worker: &Worker) -> Result<()> {
        if let Some(pending) = self.pending.take() {
            self.arrived = reducer.finish(pending, worker)?;
        }
        Ok(())
    }

    fn note_edits(
        &mut self,
        edits: Vec<Edit>,
        reducer: &mut Reducer,
        worker: &Worker,
    ) -> Result<()> {
        self.finish_sum(reducer, worker)?;
        if let Some(means) = &mut self.arrived {
            edits
                .iter()
                .filter(|edit| edit.has_changed)
                .for_each(|edit| edit.spare(&mut means[edit.index]));
        }
        Ok(())
    }

    fn take_delayed(&mut self) -> Option<Flat> {
        self.arrived.take()
    }

    fn save(&self, _: &[Parameter]) -> State {
        State {
            arrays: vec![(DELAYED, self.arrived.clone().unwrap_or_default())],
            ..State::default()
        }
    }

    fn load(&mut self, mut state: State, _: &[Parameter]) {
        let means = state.arrays.pop().map(|(_, means)| means);
        self.arrived = means.filter(|means| means.iter().any(Option::is_some));
    }
}
