//! Every rank steps on the mean gradients of the step before, which travelled while it computed.

use super::{Algorithm, Context, Standing, State};
use crate::collective::{Contribution, Flight, Reducer};
use crate::comm::Call;
use crate::model::{Flat, Parameter};
use crate::{Result, Worker};

/// The name of its array in a checkpoint.
pub(crate) const DELAYED: &str = "delayed";

pub(crate) struct Delayed {
    agrees_in_background: bool,
    flight: Option<Flight>,
    /// The means that the model has yet to receive.
    arrived: Option<Flat>,
}

impl Delayed {
    pub fn new(agrees_in_background: bool) -> Self {
        Self {
            agrees_in_background,
            flight: None,
            arrived: None,
        }
    }
}

impl Algorithm for Delayed {
    fn mean(&mut self, own: Result<Contribution>, context: &mut Context) -> Result<Option<Flat>> {
        let Context {
            parameters,
            reducer,
            worker,
            ..
        } = context;
        self.settle(reducer, worker)?;
        if !self.agrees_in_background {
            let proposal = reducer.propose(Call::Step, parameters, own, self.arrived.is_some());
            let Some(summation) = reducer.agree(proposal, worker)? else {
                return Ok(None);
            };
            self.flight = Some(reducer.start_sum(summation, parameters, worker)?);
            return Ok(self.arrived.take());
        }
        // A fault in the gradients waits for the next call, as it does on the other ranks, so all
        // apply the same means. A model that those would not fit is refused before the others hear.
        reducer.check(parameters)?;
        let proposal = reducer.propose(Call::Step, parameters, own, self.arrived.is_some());
        self.flight = Some(reducer.start_step(proposal, parameters, worker)?);
        Ok(self.arrived.take())
    }

    fn standing(&self) -> Standing {
        Standing {
            is_behind: self.flight.is_some() || self.arrived.is_some(),
            ..Standing::default()
        }
    }

    fn settle(&mut self, reducer: &mut Reducer, worker: &Worker) -> Result<()> {
        if let Some(flight) = self.flight.take() {
            self.arrived = reducer.land(flight, worker)?;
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
