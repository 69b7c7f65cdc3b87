//! Says which samples each step has, and how far a run has come.

use burn_compress::{Batches, Result, Worker};
use serde::{Deserialize, Serialize};

use super::Shared;

/// The progress that a checkpoint holds.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Position {
    /// Rank 0 saves this form when it saves alone. The run resumes with the batch size of its flags.
    Units(usize),
    /// The batch size is that of all workers together. It stays when some are lost, and so does the schedule.
    Steps { steps: usize, batch_size: usize },
}

pub struct Sampler<'a> {
    args: &'a Shared,
    worker: &'a Worker,
    samples: usize,
    /// The batch size of the flags, for all workers that the run has started with.
    batch_size: usize,
    steps_per_unit: usize,
}

impl<'a> Sampler<'a> {
    /// `batch_size` is that of one worker. A unit is one step, or an epoch if `counts_epochs` is set.
    pub fn new(
        args: &'a Shared,
        worker: &'a Worker,
        (samples, batch_size): (usize, usize),
        counts_epochs: bool,
    ) -> Self {
        let batch_size = batch_size * worker.size();
        let steps_per_epoch = samples.div_ceil(batch_size);
        Self {
            args,
            worker,
            samples,
            batch_size,
            steps_per_unit: if counts_epochs { steps_per_epoch } else { 1 },
        }
    }

    /// Shares the samples out among the workers that are there now.
    pub fn steps_from(&self, position: &Position) -> Result<Steps> {
        let (done, batch_size) = match *position {
            Position::Units(units) => (units * self.steps_per_unit, self.batch_size),
            Position::Steps { steps, batch_size } => (steps, batch_size),
        };
        let batches = self.worker.shared_batches(self.samples, batch_size)?;
        Ok(Steps {
            done,
            per_epoch: batches.len(),
            batches,
            batch_size,
            seed: self.args.seed,
            per_unit: (!self.args.has_parts()).then_some(self.steps_per_unit),
        })
    }

    pub fn start(&self) -> Position {
        Position::Steps {
            steps: 0,
            batch_size: self.batch_size,
        }
    }
}

/// One worker's steps from a position on.
pub struct Steps {
    pub done: usize,
    pub per_epoch: usize,
    batches: Batches,
    batch_size: usize,
    seed: u64,
    /// Only a run that neither recovers nor stops within a unit can count in units.
    per_unit: Option<usize>,
}

impl Steps {
    /// The number of each step before `end`, with this worker's samples for it.
    pub fn until(&self, end: usize) -> impl Iterator<Item = (usize, Vec<usize>)> {
        let epochs = self.done / self.per_epoch..;
        let batches = epochs.flat_map(|epoch| self.batches.clone().shuffled(self.seed, epoch));
        (self.done..end).zip(batches.skip(self.done % self.per_epoch))
    }

    pub fn after(&self, step: usize) -> Position {
        let (steps, batch_size) = (step + 1, self.batch_size);
        match self.per_unit {
            Some(per_unit) => Position::Units(steps / per_unit),
            None => Position::Steps { steps, batch_size },
        }
    }
}
