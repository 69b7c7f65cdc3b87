//! A step's exchanges that run while the caller computes.

use super::agreement::{Outcome, Proposal};
use super::summation::Sum;
use super::{Reducer, Skip, Summation};
use crate::comm::{Call, Pending};
use crate::compat::for_another_thread;
use crate::model::{Flat, Parameter};
use crate::ops::device::wait_for;
use crate::{Result, Worker};

/// A step under way. It is counted from its start, and [`Reducer::land`] corrects that.
pub(crate) enum Flight {
    Summing(Pending<Result<Sum>>),
    /// With the steps that it counts as.
    Agreeing(Pending<Result<Agreement>>, u64),
}

pub(crate) enum Agreement {
    Skipped(Skip),
    Summing(Pending<Result<Sum>>),
}

impl Summation {
    /// Waits for the device, so that another thread can take the values.
    pub(super) fn released(mut self) -> Result<Self> {
        self.values = for_another_thread(self.values);
        wait_for(&self.device).map(|()| self)
    }

    /// For a background thread. It waits for the device, so that the results can go to another
    /// thread: see [`Devices::release`](crate::model::Devices::release).
    fn run_and_release(self, worker: &Worker) -> Result<Sum> {
        let device = self.device.clone();
        let sum = self.run(None, worker)?;
        worker.abort_on_error(wait_for(&device)).map(|()| sum)
    }
}

impl Reducer {
    /// Starts the sum of a step that the ranks have agreed on.
    pub fn start_sum(
        &mut self,
        summation: Summation,
        parameters: &[Parameter],
        worker: &Worker,
    ) -> Result<Flight> {
        // Clipping may have written over the values since their scan.
        let summation = worker.abort_on_error(summation.released())?;
        let pending = worker.spawn_sum(|worker| summation.run_and_release(worker))?;
        self.bind(parameters);
        self.begin_sum(parameters);
        self.end_skips();
        self.counts.steps += 1;
        Ok(Flight::Summing(pending))
    }

    /// Starts a sum with its agreement. One of updates is no step, since their steps have been taken.
    pub fn start_step(
        &mut self,
        proposal: Proposal,
        parameters: &[Parameter],
        worker: &Worker,
    ) -> Result<Flight> {
        let steps = u64::from(proposal.call == Call::Step);
        let proposal = proposal.released();
        let pending = worker.spawn_agreement(|worker| match proposal.agree(worker)? {
            Outcome::Skipped(skip) => Ok(Agreement::Skipped(skip)),
            Outcome::Agreed(summation) => worker
                .spawn_sum(|worker| summation.run_and_release(worker))
                .map(Agreement::Summing),
        })?;
        self.bind(parameters);
        self.begin_sum(parameters);
        self.counts.steps += steps;
        Ok(Flight::Agreeing(pending, steps))
    }

    /// Waits for the means, or for `None` if all ranks have skipped the step.
    pub fn land(&mut self, flight: Flight, worker: &Worker) -> Result<Option<Flat>> {
        let (agreement, steps) = match flight {
            Flight::Summing(sum) => (Ok(Agreement::Summing(sum)), 1),
            Flight::Agreeing(agreement, steps) => (agreement.wait(), steps),
        };
        if !matches!(agreement, Ok(Agreement::Summing(_))) {
            self.cancel_sum();
            self.counts.steps -= steps;
        }
        match agreement? {
            Agreement::Skipped(skip) => self.skip(skip, worker).map(|()| None),
            Agreement::Summing(sum) => {
                self.end_skips();
                self.end_sum(sum.wait()).map(Some)
            }
        }
    }
}
