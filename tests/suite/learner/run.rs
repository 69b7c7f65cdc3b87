//! Launches a `Counter` on several ranks, over either kind of loader.

use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::train::{Interrupter, SupervisedTraining};
use burn_compress::{
    CompressedLearner, CompressedOptimizerConfig, DistributedLoader, StepError, Worker, run_threads,
};
use tempfile::TempDir;

use super::counter::{Counter, Loader, data, loader, sorted, validated_on};
use super::seeds;
use crate::support::small_config;

pub enum Train {
    Distributed(DistributedLoader<Vec<u64>>),
    Burns(Loader),
}

impl From<DistributedLoader<Vec<u64>>> for Train {
    fn from(loader: DistributedLoader<Vec<u64>>) -> Self {
        Self::Distributed(loader)
    }
}

impl From<Loader> for Train {
    fn from(loader: Loader) -> Self {
        Self::Burns(loader)
    }
}

#[derive(Clone)]
pub struct Run {
    pub ranks: usize,
    pub config: CompressedOptimizerConfig,
    /// The model's number of weights.
    pub items: usize,
    pub epochs: usize,
    pub accumulation: usize,
    /// Without one, the rate falls from 1 to 0 over the run's steps.
    pub schedule: Option<ModuleLrScheduler>,
    pub adapt: fn(CompressedLearner<Counter>) -> CompressedLearner<Counter>,
    /// Rank 0 interrupts the run once it has trained on so many batches.
    pub stop_after: Option<usize>,
    pub saves: bool,
    pub folder: Arc<TempDir>,
}

impl Run {
    pub fn new(ranks: usize, items: usize) -> Self {
        Self {
            ranks,
            config: small_config("none"),
            items,
            epochs: 1,
            accumulation: 1,
            schedule: Some(0.5.into()),
            adapt: |learner| learner,
            stop_after: None,
            saves: false,
            folder: TempDir::new().unwrap().into(),
        }
    }

    /// The same run with checkpoints in a new folder, and that run stopped after so many batches.
    pub fn with_stop(&self, batches: usize) -> [Self; 2] {
        let rest = Self {
            saves: true,
            folder: TempDir::new().unwrap().into(),
            ..self.clone()
        };
        let first = Self {
            stop_after: Some(batches),
            ..rest.clone()
        };
        [first, rest]
    }

    pub fn on_ranks(&self, ranks: usize) -> Self {
        Self {
            ranks,
            ..self.clone()
        }
    }

    /// `on_batch` is called for each batch that this rank trains on.
    pub fn one_rank(
        &self,
        worker: &Worker,
        train: Train,
        on_batch: impl Fn() + Send + 'static,
    ) -> Result<Counter, StepError<Counter>> {
        let (model, interrupter) = (Counter::new(self.items), Interrupter::new());
        let stop = self.stop_after.filter(|_| worker.rank() == 0);
        let trigger = interrupter.clone();
        model.watch(move |batches| {
            on_batch();
            if stop == Some(batches) {
                trigger.stop(None);
            }
        });
        let optim = super::counter::optimizer(&self.config, worker);
        let mut learner = (self.adapt)(match self.schedule.clone() {
            Some(schedule) => CompressedLearner::new(model, optim, schedule),
            None => CompressedLearner::scheduled(model, optim, super::schedule::decay),
        });
        if self.saves {
            learner = learner.with_checkpoints(self.folder.path().join("resume"));
        }
        let build = |train, valid| -> SupervisedTraining<Counter> {
            validated_on(self.folder.path(), train, valid)
                .num_epochs(self.epochs)
                .grads_accumulation(self.accumulation)
                .with_interrupter(interrupter)
        };
        let result = match train {
            Train::Distributed(train) => learner.launch_on(train, data(2).build(seeds(4)), build),
            Train::Burns(train) => learner.launch(build(train, loader(4).build(seeds(4)))),
        };
        Ok(result?.model)
    }

    /// Each rank's model at the end.
    pub fn over<T: Into<Train>>(
        &self,
        train: impl Fn(&Worker) -> T + Sync,
    ) -> burn_compress::Result<Vec<Counter>> {
        // A scheduler cannot be shared between threads.
        let run = std::sync::Mutex::new(self.clone());
        run_threads(self.ranks, |worker| {
            let run = run.lock().unwrap().clone();
            Ok(run.one_rank(&worker, train(&worker).into(), || {})?)
        })
    }
}

pub fn all_trained(models: &[Counter]) -> Vec<u64> {
    sorted(models.iter().flat_map(Counter::trained))
}

/// Each of the first items so many times, in order.
pub fn each(items: usize, times: usize) -> Vec<u64> {
    (0..items * times).map(|at| (at / times) as u64).collect()
}
