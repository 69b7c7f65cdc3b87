//! A sum between its start and its finish, on this thread or in the background.

use super::summation::Sum;
use super::{Outcome, Proposal, Skip, Summation};
use crate::comm::{Call, Pending};
use crate::compat::device::wait_for;
use crate::{Result, Worker};

/// Where a sum is to run.
#[allow(clippy::large_enum_variant, reason = "it is only ever an argument")]
pub(crate) enum Start {
    /// On the thread that waits for it.
    Inline(Summation),
    /// On the sum thread, at once.
    Background(Summation),
    /// On the sum thread, after an agreement on the agreement thread.
    AfterAgreement(Proposal),
}

/// What [`Reducer::start`](super::Reducer::start) gives, and `finish` takes.
pub(crate) struct PendingSum {
    pub(super) call: Call,
    pub(super) stage: Stage,
}

pub(super) enum Stage {
    Agreeing(Pending<Result<Stage>>),
    Inline(Box<Summation>),
    Summing(Pending<Result<Sum>>),
    /// The agreement has failed or has skipped the step, so there has been no sum.
    NotAgreed(Result<Skip>),
    Done(Result<Sum>),
}

impl PendingSum {
    pub(super) fn new(start: Start, worker: &Worker) -> Result<Self> {
        let (call, stage) = match start {
            Start::Inline(summation) => (summation.call, Stage::Inline(Box::new(summation))),
            Start::Background(summation) => {
                let summation = worker.abort_on_error(summation.released())?;
                (summation.call, spawn(summation, worker)?)
            }
            Start::AfterAgreement(proposal) => {
                let (call, proposal) = (proposal.call, proposal.released());
                let agree = |worker: &Worker| match proposal.agree(worker)? {
                    Outcome::Skipped(skip) => Ok(Stage::NotAgreed(Ok(skip))),
                    Outcome::Agreed(summation) => spawn(*summation, worker),
                };
                (call, Stage::Agreeing(worker.spawn_agreement(agree)?))
            }
        };
        Ok(Self { call, stage })
    }

    /// Runs or awaits what is left, so that the finish need not wait.
    pub fn completed(mut self, worker: &Worker) -> Self {
        loop {
            self.stage = match self.stage {
                Stage::Agreeing(agreement) => agreement
                    .wait()
                    .unwrap_or_else(|error| Stage::NotAgreed(Err(error))),
                Stage::Inline(summation) => Stage::Done(summation.run(worker)),
                Stage::Summing(sum) => Stage::Done(sum.wait()),
                Stage::NotAgreed(_) | Stage::Done(_) => return self,
            };
        }
    }
}

/// The job ends with a wait for the device, so that its results can go to another thread.
fn spawn(summation: Summation, worker: &Worker) -> Result<Stage> {
    let job = |worker: &Worker| {
        let device = summation.device.clone();
        let sum = summation.run(worker)?;
        worker.abort_on_error(wait_for(&device)).map(|()| sum)
    };
    worker.spawn_sum(job).map(Stage::Summing)
}
