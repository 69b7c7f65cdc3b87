//! One rank's epochs. Only rank 0 reports to Burn's metrics, and all ranks agree on when to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::data::dataloader::Progress;
use burn::optim::GradientsAccumulator;
use burn::optim::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::train::{
    EventProcessorTraining, InferenceStep, Interrupter, Learner, LearnerEvent, LearnerModel,
    TrainLoader, TrainStep, TrainingComponents, TrainingItem, ValidLoader,
};
use serde::{Deserialize, Serialize};

use super::store::Store;
use crate::comm::Call;
use crate::layout::Version;
use crate::{BoxError, CompressedOptimizer, Error, Result, StepError};

/// A checkpoint's progress.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Position {
    version: Version<2>,
    pub epochs: usize,
    /// Of the schedule, which also moves on at a skipped step.
    steps: u64,
    /// The share of the longest shard that the next epoch has done. Version 1 lacks it.
    #[serde(default)]
    share_done: f64,
}

pub(super) struct Rank {
    pub optim: CompressedOptimizer,
    /// As it was before the first step.
    fresh_scheduler: ModuleLrScheduler,
    scheduler: ModuleLrScheduler,
    rate: ModuleLearningRate,
    pub store: Store,
    pub recovers: bool,
    pub position: Position,
    /// The bits of the compression ratio so far.
    pub ratio: Arc<AtomicU64>,
    pub error: Option<Error>,
    /// Set only by a poll. An interrupter can fire at any time, and on one rank alone.
    is_interrupted: bool,
}

/// Returns the error of a call that has left the model with the caller.
macro_rules! or_return {
    ($result:expr, $model:ident) => {
        match $result {
            Ok(value) => value,
            Err(error) => return Err(StepError::new(error, $model)),
        }
    };
}

impl Rank {
    pub fn new(optim: CompressedOptimizer, scheduler: ModuleLrScheduler) -> Self {
        Self {
            optim,
            fresh_scheduler: scheduler.clone(),
            scheduler,
            rate: 0.0.into(),
            store: Store::None,
            recovers: false,
            position: Position::default(),
            ratio: Arc::new(AtomicU64::new(1f64.to_bits())),
            error: None,
            is_interrupted: false,
        }
    }

    pub fn is_first(&self) -> bool {
        self.optim.worker().rank() == 0
    }

    pub fn failure(&self, cause: impl Into<BoxError>) -> Error {
        Error::rank_failed(self.optim.worker().rank(), cause)
    }

    pub fn resume(&mut self, position: Position) {
        self.scheduler = self.fresh_scheduler.clone();
        (0..position.steps).for_each(|_| self.rate = self.scheduler.step());
        self.position = position;
    }

    pub fn fit<M: LearnerModel>(
        &mut self,
        mut model: M,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        parts: &mut TrainingComponents<M>,
    ) -> Result<M, StepError<M>> {
        let mut first_epoch = 1;
        loop {
            let (error, last) = match self.run_epochs(model, first_epoch, &train, &valid, parts) {
                Err(failed) if matches!(failed.error(), Error::Comm(_)) => failed.into_parts(),
                Ok(model) => return Ok(model),
                Err(failed) => return Err(failed),
            };
            self.store.rescue(&mut self.optim, &last, &self.position);
            if !self.recovers {
                return Err(StepError::new(error, last));
            }
            let position;
            (model, position) = self.optim.recover(last, &self.position)?;
            self.resume(position);
            (first_epoch, self.is_interrupted) = (position.epochs + 1, false);
        }
    }

    /// On the ranks that are there now.
    fn run_epochs<M: LearnerModel>(
        &mut self,
        mut model: M,
        first_epoch: usize,
        train: &TrainLoader<M>,
        valid: &ValidLoader<M>,
        parts: &mut TrainingComponents<M>,
    ) -> Result<M, StepError<M>> {
        let (worker, device) = (
            self.optim.worker(),
            model.devices().into_iter().next().unwrap_or_default(),
        );
        let [start, end] =
            [0, 1].map(|next| ((worker.rank() + next) * train.num_items()).div_ceil(worker.size()));
        let shard = (start < end).then(|| train.slice(start, end).to_device(&device));
        let longest = train.num_items().div_ceil(worker.size()).max(1);
        let valid = self
            .is_first()
            .then(|| valid.to_device(&device.clone().without_autodiff()));

        for epoch in first_epoch..=parts.num_epochs {
            if epoch <= self.position.epochs {
                // Replayed, so that shuffling and early stopping go on as if the run had not stopped.
                drop(shard.as_ref().map(|shard| shard.iter()));
            } else {
                model = self.train(model, epoch, (shard.as_ref(), longest), parts)?;
                or_return!(self.validate(&model, epoch, valid.as_ref(), parts), model);
                if self.is_interrupted {
                    break;
                }
                (self.position.epochs, self.position.share_done) = (epoch, 0.0);
                or_return!(self.save(&model, parts), model);
            }
            let stopping = parts.early_stopping.as_mut().filter(|_| self.is_first());
            let is_over =
                stopping.is_some_and(|stopping| stopping.should_stop(epoch, &parts.event_store));
            if or_return!(self.poll(is_over.into(), &parts.interrupter), model) > 0
                || self.is_interrupted
            {
                break;
            }
        }
        or_return!(self.store.wait(&self.optim), model);
        Ok(model)
    }

    /// The largest of the ranks' counts, or zero once any is interrupted. Then they all are.
    fn poll(&mut self, count: usize, interrupter: &Interrupter) -> Result<usize> {
        let own = match interrupter.error() {
            Some(error) => Err(self.failure(error)),
            None => Ok((count, interrupter.interruption().map(|stop| stop.reason))),
        };
        let all = self.optim.worker().all_gather(Call::Learner, own)?;
        if let Some(reason) = all.iter().find_map(|(_, stop)| stop.as_ref()) {
            interrupter.stop(reason.as_deref());
            self.is_interrupted = true;
            return Ok(0);
        }
        Ok(all.iter().map(|&(count, _)| count).max().unwrap_or(0))
    }

    /// A rank whose shard has run out takes the remaining steps with no samples.
    fn train<M: LearnerModel>(
        &mut self,
        mut model: M,
        epoch: usize,
        (shard, longest_shard): (Option<&TrainLoader<M>>, usize),
        parts: &mut TrainingComponents<M>,
    ) -> Result<M, StepError<M>> {
        let (is_first, interrupter) = (self.is_first(), &parts.interrupter);
        let mut report = |event| {
            if is_first {
                interrupter.fail_on_error(parts.event_processor.process_train(event));
            }
        };
        let total_items = shard.map_or(0, |shard| shard.num_items());
        report(LearnerEvent::StartSplit {
            epoch_number: epoch,
            total_items,
        });

        let mut batches = shard.map(|shard| shard.iter());
        let (mut items, mut iteration, mut agreed_steps) = (0, 0, 0);
        // Read and dropped, since only the loader knows how it has shuffled them.
        let items_done = (self.position.share_done * longest_shard as f64).round() as usize;
        while items < items_done
            && let Some(source) = &mut batches
            && source.next().is_some()
        {
            items = source.progress().items_processed.max(items + 1);
        }
        loop {
            let (mut accumulator, mut outputs, items_before) =
                (GradientsAccumulator::new(), Vec::new(), items);
            while outputs.len() < parts.grad_accumulation.unwrap_or(1)
                && let Some(source) = &mut batches
            {
                match source.next().transpose().unwrap_or_else(|error| {
                    interrupter.fail(error);
                    None
                }) {
                    Some(batch) => {
                        let (output, progress) =
                            (TrainStep::step(&model, batch), source.progress());
                        accumulator.accumulate(&model, output.grads);
                        // A batch counts even if its loader tells no progress.
                        items = progress.items_processed.max(items + 1);
                        outputs.push((output.item, progress));
                    }
                    None => batches = None,
                }
            }
            // Local steps must not wait for each other, so the ranks agree on several at once.
            let samples = items - items_before;
            if agreed_steps == 0 {
                let left =
                    (samples > 0).then(|| 1 + total_items.saturating_sub(items).div_ceil(samples));
                let longest = or_return!(self.poll(left.unwrap_or(0), interrupter), model);
                agreed_steps = longest.min(self.optim.local_steps());
            }
            let Some(rest) = agreed_steps.checked_sub(1) else {
                break;
            };
            (agreed_steps, self.rate) = (rest, self.scheduler.step());
            model =
                self.optim
                    .step_weighted(self.rate.clone(), model, accumulator.grads(), samples)?;
            self.position.steps += 1;
            self.position.share_done = items as f64 / longest_shard as f64;

            self.ratio.store(
                self.optim.stats().compression_ratio().to_bits(),
                Ordering::Relaxed,
            );
            for (output, progress) in outputs {
                iteration += 1;
                report(processed(
                    output,
                    progress,
                    iteration,
                    Some(self.rate.clone()),
                ));
            }
            if self.optim.should_stop() {
                or_return!(
                    self.store.save(&mut self.optim, &model, &self.position),
                    model
                );
                interrupter.stop(Some("a signal"));
                break;
            }
        }
        report(LearnerEvent::EndSplit(epoch));
        self.optim.flush(self.rate.clone(), model)
    }

    /// Rank 0 validates. The others hear from it after each batch, so that they meet no deadline.
    fn validate<M: LearnerModel>(
        &mut self,
        model: &M,
        epoch: usize,
        loader: Option<&ValidLoader<M>>,
        parts: &mut TrainingComponents<M>,
    ) -> Result<()> {
        let (interrupter, processor) = (&parts.interrupter, &mut parts.event_processor);
        let Some(loader) = loader else {
            while self.poll(0, interrupter)? > 0 {}
            return Ok(());
        };
        if self.poll(1, interrupter)? == 0 {
            return Ok(());
        }
        let start = LearnerEvent::StartSplit {
            epoch_number: epoch,
            total_items: loader.num_items(),
        };
        interrupter.fail_on_error(processor.process_valid(start));
        let (model, mut batches) = (model.valid(), loader.iter());
        for iteration in 1.. {
            match batches.next() {
                Some(Ok(batch)) => {
                    let event = processed(
                        InferenceStep::step(&model, batch),
                        batches.progress(),
                        iteration,
                        None,
                    );
                    interrupter.fail_on_error(processor.process_valid(event));
                }
                Some(Err(error)) => interrupter.fail(error),
                None => break,
            }
            if self.poll(1, interrupter)? == 0 {
                return Ok(());
            }
        }
        interrupter.fail_on_error(processor.process_valid(LearnerEvent::EndSplit(epoch)));
        interrupter.fail_on_error(processor.process_train(LearnerEvent::EndEpoch(epoch)));
        interrupter.fail_on_error(processor.flush());
        self.poll(0, interrupter).map(drop)
    }

    fn save<M: LearnerModel>(
        &mut self,
        model: &M,
        parts: &mut TrainingComponents<M>,
    ) -> Result<()> {
        // Burn's own files, of which it keeps the best.
        if let Some(checkpointer) = parts.checkpointer.as_mut().filter(|_| self.is_first()) {
            let learner = Learner::new(
                model.clone(),
                self.optim.inner().clone(),
                self.scheduler.clone(),
            );
            checkpointer.checkpoint(&learner, self.position.epochs, &parts.event_store);
        }
        self.store.save(&mut self.optim, model, &self.position)
    }
}

fn processed<T>(
    output: T,
    progress: Progress,
    iteration: usize,
    rate: Option<ModuleLearningRate>,
) -> LearnerEvent<T> {
    LearnerEvent::ProcessedItem(TrainingItem::new(output, progress, Some(iteration), rate))
}
