//! One rank's epoch of training.

use std::collections::HashSet;

use burn::module::{ModuleVisitor, Param, ParamId};
use burn::optim::{GradientsAccumulator, GradientsParams};
use burn::tensor::Tensor;
use burn::train::{
    EventProcessorTraining, Interrupter, LearnerEvent, LearnerModel, TrainStep, TrainingComponents,
};

use super::cursor::Batch;
use super::data_plan::{DataPlan, EpochSize};
use super::poll::{Reporter, or_fail};
use super::position::EpochProgress;
use super::rank::{Rank, or_return};
use super::sharder::{EpochShard, Sharding};
use crate::collective::Share;
use crate::comm::lock;
use crate::method::Stepper;
use crate::{Result, StepError};

impl Rank {
    /// Trains one epoch. Returns the model, and how often the schedule has moved. A rank whose batches have run out
    /// takes the remaining steps with none.
    pub fn train<M: LearnerModel>(
        &mut self,
        mut model: M,
        epoch: usize,
        (plan, mut shard): (&mut DataPlan<M>, EpochShard<<M as TrainStep>::Input>),
        parts: &mut TrainingComponents<M>,
    ) -> Result<(M, u64), StepError<M>> {
        let (size, interrupter) = (plan.size, &parts.interrupter);
        or_return!(
            self.open_epoch(&mut shard, size, parts.num_epochs, interrupter),
            model
        );
        if self.is_interrupted {
            return Ok((self.optim.flush_with(self.stepper(), model)?, 0));
        }
        let process = |event| interrupter.fail_on_error(parts.event_processor.process_train(event));
        let mut reporter = Reporter::start(self.is_first(), (epoch, size.items), process);
        let (batches, batch_size) = (self.position.done.batches, self.position.done.batch_size);
        reporter.add_items(batches.saturating_mul(batch_size));

        let batches_in_step = size.accumulation * size.ranks;
        let (mut agreed_steps, mut moves) = (0, 0);
        loop {
            let batches = or_fail(shard.take(size.accumulation), interrupter);
            let own: Vec<usize> = batches.iter().map(|batch| batch.items).collect();
            let mut factors = vec![1.0; own.len()];
            if agreed_steps == 0 {
                let offer = (
                    own.clone(),
                    shard.passed(),
                    plan.train_gather.unsent_reason.clone(),
                );
                let polled = self.poll_and_report(
                    offer,
                    (&mut plan.train_gather, &mut reporter),
                    interrupter,
                );
                let Some(all) = or_return!(polled, model) else {
                    break;
                };
                self.warn_of_metrics(all.iter().map(|(.., unsent_reason)| unsent_reason));
                let (sizes, passed): (Vec<_>, Vec<_>) = all
                    .into_iter()
                    .map(|(sizes, passed, _)| (sizes, passed))
                    .unzip();
                if sizes.iter().all(Vec::is_empty) {
                    moves =
                        size.moves_in(or_return!(size.count(&passed), model), self.position.pace);
                    break;
                }
                // Local steps must not wait for each other, so the ranks agree on several at once.
                let planned = size
                    .estimate(batch_size)
                    .map_or(0, |count| count.most * size.ranks);
                let left = planned
                    .saturating_sub(self.position.done.batches)
                    .div_ceil(batches_in_step);
                agreed_steps = left.clamp(1, self.optim.local_steps());
                if self.optim.local_steps() == 1 {
                    factors = factors_of(&own, &sizes);
                }
            }
            agreed_steps -= 1;

            let (gradients, outputs) = accumulate(&model, batches, factors);
            self.move_schedule(size, self.position.done.batches);
            let share = Share::Samples(own.iter().sum());
            model = self
                .optim
                .step_with(self.stepper(), model, gradients, share)?;
            self.position.done.batches += batches_in_step;

            *lock(&self.stats) = self.optim.stats();
            if let Err(cause) = plan
                .train_gather
                .send(outputs, Some(self.schedule.rate.clone()))
            {
                self.fault = Some(cause);
            }
            if agreed_steps > 0 {
                reporter.deliver(plan.train_gather.handed_over());
            }
            if self.optim.should_stop() {
                interrupter.stop(Some("a signal"));
                agreed_steps = 0;
            }
        }
        reporter.tell(LearnerEvent::EndSplit(epoch));
        if self.is_interrupted {
            // The save comes before the flush, which an unbroken run would not have here.
            or_return!(
                self.store.save(&mut self.optim, &model, &self.position),
                model
            );
        }
        Ok((self.optim.flush_with(self.stepper(), model)?, moves))
    }

    /// Collective. Finds where the epoch and the schedule are, and goes there.
    fn open_epoch<B>(
        &mut self,
        shard: &mut EpochShard<B>,
        size: EpochSize,
        epochs: usize,
        interrupter: &Interrupter,
    ) -> Result<()> {
        let own = (or_fail(shard.batch_size(), interrupter), shard.passed());
        let Some(all) = self.poll(own, interrupter)? else {
            return Ok(());
        };
        let batch_size = all.iter().map(|&(size, _)| size).max().unwrap_or(0);
        let mut batches = self.position.done.in_batches_of(batch_size);
        if size.sharding == Sharding::RoundRobin {
            // After a lost rank, what any has read for the step that failed cannot be read again.
            batches = all
                .iter()
                .map(|&(_, passed)| passed)
                .fold(batches, usize::max);
        }
        if self.position.is_in_slices() && batches == 0 {
            let items = self.position.share_done * size.items.div_ceil(size.ranks) as f64;
            batches = (items.round() as usize).div_ceil(batch_size.max(1)) * size.ranks;
        }
        shard.skip(batches, size.ranks);
        self.catch_up(shard, interrupter)?;
        if self.is_interrupted {
            return Ok(());
        }
        self.position.done = EpochProgress {
            batches,
            batch_size,
        };
        self.adopt_pace(size, epochs);
        if let Some(before) = batches.checked_sub(size.accumulation * size.ranks) {
            // The flush may have a delayed gradient to apply, and no step before it.
            self.move_schedule(size, before);
        }
        Ok(())
    }

    /// A schedule that was saved at another pace goes to where an unbroken run on these ranks would have it.
    fn adopt_pace(&mut self, size: EpochSize, epochs: usize) {
        let (position, pace) = (&mut self.position, self.pace);
        let count = size.estimate(position.done.batch_size);
        let moves = |pace, epochs: usize| {
            count.map(|count| size.moves_in(count, pace).saturating_mul(epochs as u64))
        };
        if position.pace == pace {
            return;
        }
        let of_burn = self.burns_schedule.take();
        let found = of_burn.and_then(|record| {
            self.schedule
                .moves_to(&record, moves(1, position.epochs.saturating_mul(2)))
        });
        let rescaled = position.steps.saturating_mul(position.pace as u64) / pace as u64;
        position.steps = found.or(moves(pace, position.epochs)).unwrap_or(rescaled);
        position.pace = pace;
        if let Some((alone, here)) = moves(1, epochs).zip(moves(pace, epochs))
            && self.optim.worker().rank() == 0
            && alone > here
            && self.schedule.ends_at(
                alone,
                (epochs as u64)
                    .saturating_add(alone / 100)
                    .min((alone - here) / 2),
            )
        {
            log::warn!(
                "the schedule ends after {alone} steps, as for one device, and this run takes \
                 {here}; to run all of it, use `with_schedule_for_one_device`"
            );
        }
    }

    /// Moves the schedule to the step that follows so many batches of this epoch.
    fn move_schedule(&mut self, size: EpochSize, batches: usize) {
        let moves = self.position.steps + size.moves_after(batches, self.position.pace);
        self.schedule.go_to(moves + 1);
    }

    fn stepper<M: LearnerModel>(&self) -> Stepper<M> {
        Stepper {
            rate: self.schedule.rate.clone(),
            optimize: TrainStep::optimize,
        }
    }
}

/// What each of this rank's batches counts for, so that the step's mean is the sum that one device
/// would have, with the ranks' first batches as one, their second as one, and so on.
fn factors_of(own: &[usize], all: &[Vec<usize>]) -> Vec<f64> {
    let (own_items, all_items) = (
        own.iter().sum::<usize>(),
        all.iter().flatten().sum::<usize>(),
    );
    let factor = |(place, &items): (usize, &usize)| {
        let together: usize = all.iter().filter_map(|sizes| sizes.get(place)).sum();
        (items as f64 * all_items as f64) / (together as f64 * own_items as f64)
    };
    own.iter().enumerate().map(factor).collect()
}

/// The sum of the batches' gradients, and each one's output and items.
fn accumulate<M: LearnerModel>(
    model: &M,
    batches: Vec<Batch<<M as TrainStep>::Input>>,
    factors: Vec<f64>,
) -> (GradientsParams, Vec<(<M as TrainStep>::Output, usize)>) {
    struct Scaler<'a>(&'a mut GradientsParams, f64, HashSet<ParamId>);
    impl ModuleVisitor for Scaler<'_> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let Self(gradients, factor, seen) = self;
            if seen.insert(param.id)
                && let Some(gradient) = gradients.remove::<D>(param.id)
            {
                gradients.register(param.id, gradient * *factor);
            }
        }
    }
    let (mut sum, mut outputs) = (GradientsAccumulator::new(), Vec::new());
    for (Batch { input, items }, factor) in batches.into_iter().zip(factors) {
        let mut output = TrainStep::step(model, input);
        if factor != 1.0 {
            model.visit(&mut Scaler(&mut output.grads, factor, HashSet::new()));
        }
        sum.accumulate(model, output.grads);
        outputs.push((output.item, items));
    }
    (sum.grads(), outputs)
}
