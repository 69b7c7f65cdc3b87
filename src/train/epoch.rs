//! One rank's epoch of training.

use std::collections::HashSet;

use burn::module::{ModuleVisitor, Param, ParamId};
use burn::optim::{GradientsAccumulator, GradientsParams};
use burn::tensor::Tensor;
use burn::train::{
    EventProcessorTraining, LearnerEvent, LearnerModel, TrainStep, TrainingComponents,
};

use super::data::{Batch, Deal, Order, Pass, Source};
use super::output_gather::OutputGather;
use super::poll::{Reporter, or_fail};
use super::position::EpochProgress;
use super::rank::{Rank, or_return};
use crate::collective::Share;
use crate::comm::{Call, FULL_PACE, lock};
use crate::method::Stepper;
use crate::optim::{SIGNALLED, Store};
use crate::{Error, Result, StepError, Worker};

type Input<M> = <M as TrainStep>::Input;

impl Rank {
    /// Trains one epoch. A rank whose batches have run out takes the remaining steps with none.
    pub fn train<M: LearnerModel>(
        &mut self,
        mut model: M,
        epoch: usize,
        (source, order): (&Source<Input<M>>, Option<Order>),
        gather: &mut OutputGather<<M as TrainStep>::Output>,
        parts: &mut TrainingComponents<M>,
    ) -> Result<M, StepError<M>> {
        let mut pass = source.pass(epoch);
        let opened = self.open_epoch(&mut *pass, (source, order), &model, parts);
        let Some(deal) = or_return!(opened, model) else {
            return self.optim.flush_with(self.stepper(), model);
        };
        let (accumulation, interrupter) =
            (parts.grad_accumulation.unwrap_or(1), &parts.interrupter);
        let process = |event| interrupter.fail_on_error(parts.event_processor.process_train(event));
        let mut reporter = Reporter::start(self.is_first(), (epoch, deal.items()), process);
        reporter.add_items(self.position.done.place);

        if !pass.pace(self.optim.worker().paces(), accumulation) {
            self.pacer = None;
        }
        let (mut agreed_steps, mut end) = (0, 0);
        loop {
            let batches = or_fail(pass.take(accumulation), interrupter);
            let own: Vec<usize> = batches.iter().map(|batch| batch.items).collect();
            let (mut factors, place) = (vec![1.0; own.len()], self.position.done.place);
            if agreed_steps == 0 {
                let offer = (own.clone(), pass.passed());
                let polled = self.poll_and_report(offer, (gather, &mut reporter), interrupter);
                let Some(all) = or_return!(polled, model) else {
                    break;
                };
                let (sizes, passed): (Vec<_>, Vec<_>) = all.into_iter().unzip();
                or_return!(deal.check("training", &passed), model);
                let idle_ranks = sizes.iter().filter(|own| own.is_empty()).count();
                if idle_ranks == sizes.len() {
                    end = passed.iter().map(|one| one.place).max().unwrap_or(0);
                    break;
                }
                // A rank that sits out part of a round would hold the mean of the updates back, but slow ranks are meant to.
                let is_paced = self
                    .optim
                    .worker()
                    .paces()
                    .iter()
                    .any(|&pace| pace < FULL_PACE);
                let is_held_back = self.optim.has_local_steps() && !is_paced;
                if is_held_back && idle_ranks != self.position.done.idle_ranks {
                    model = self.optim.flush_with(self.stepper(), model)?;
                }
                self.position.done.idle_ranks = idle_ranks;
                // Local steps must not wait for each other, so the ranks agree on several at once.
                let rounds = deal.rounds_left(place).filter(|&rounds| rounds > 0).min();
                let steps = rounds.unwrap_or(0).div_ceil(accumulation);
                agreed_steps = steps.clamp(1, self.optim.local_steps());
                if self.optim.local_steps() == 1 {
                    factors = factors_of(&own, &sizes);
                }
            }
            agreed_steps -= 1;

            let (gradients, outputs) = accumulate(&model, batches, factors, self.optim.worker());
            self.move_schedule(place, &deal);
            let samples = own.iter().sum();
            model =
                self.optim
                    .step_with(self.stepper(), model, gradients, Share::Samples(samples))?;
            self.position.done.place =
                place.saturating_add(deal.joined().saturating_mul(accumulation));

            *lock(&self.stats) = self.optim.stats();
            if let Err(cause) = gather.send(outputs, Some(self.schedule.rate.clone())) {
                self.fault = Some(cause);
            }
            if agreed_steps > 0 {
                reporter.deliver(gather.handed_over());
            }
            if self.optim.should_stop() {
                if or_return!(self.optim.part_on_signal(self.door.as_ref()), model) {
                    return Err(StepError::new(Error::launch(SIGNALLED), model));
                }
                interrupter.stop(Some("a signal"));
                agreed_steps = 0;
            } else {
                let (pacer, idle) = (self.pacer.as_mut(), self.polling);
                if or_return!(
                    self.optim.pause_for_paces(pacer, Some(samples), idle),
                    model
                ) {
                    pass.pace(self.optim.worker().paces(), accumulation);
                }
            }
        }
        reporter.tell(LearnerEvent::EndSplit(epoch));
        drop(pass);
        if self.is_interrupted {
            // The save comes before the flush, which an unbroken run would not have here.
            or_return!(self.save_within_epoch(source, &model), model);
            return self.optim.flush_with(self.stepper(), model);
        }
        model = self.optim.flush_with(self.stepper(), model)?;
        let position = &mut self.position;
        position.steps += self.schedule.moves_until(end, &deal).1;
        (position.epochs, position.owes_validation) = (epoch, true);
        position.done = EpochProgress::default();
        Ok(model)
    }

    /// Collective. Finds where the epoch and the schedule are, and goes there, unless the training is interrupted.
    fn open_epoch<M: LearnerModel>(
        &mut self,
        pass: &mut dyn Pass<Input<M>>,
        (source, order): (&Source<Input<M>>, Option<Order>),
        model: &M,
        parts: &TrainingComponents<M>,
    ) -> Result<Option<Deal>> {
        let (accumulation, interrupter) =
            (parts.grad_accumulation.unwrap_or(1), &parts.interrupter);
        let Some(deal) = self.deal(pass, interrupter)? else {
            return Ok(None);
        };
        let is_empty = order.is_some() || deal.offset(deal.shards.len()) == 0;
        if deal.items() == 0 && is_empty && self.position.epochs == 0 {
            return Err(Error::setting("training data", "it has no items"));
        }
        let Some(place) = self.first_place((&deal, order), (source, model), interrupter)? else {
            return Ok(None);
        };
        let lengths = (parts.num_epochs, accumulation);
        let laid_out = self.schedule.lay_out(&deal, lengths, &mut self.position);
        self.optim.worker().all_ok(Call::Learner, laid_out)?;

        let position = &mut self.position;
        (position.order, position.share_done, self.has_recovered) = (order, 0.0, false);
        position.done = EpochProgress {
            place,
            deal: deal.clone(),
            idle_ranks: position.done.idle_ranks,
            ..EpochProgress::default()
        };
        if place > 0 {
            // The flush may have a delayed gradient to apply, and no step before it.
            let step = deal.joined().saturating_mul(accumulation);
            self.move_schedule(place.saturating_sub(step), &deal);
        }
        pass.start(&deal, self.optim.worker().rank(), place);
        while let Some(all) = self.poll(or_fail(pass.catch_up(), interrupter), interrupter)?
            && all.contains(&false)
        {}
        Ok((!self.is_interrupted).then_some(deal))
    }

    /// Collective. Saves with the fingerprints of all ranks.
    fn save_within_epoch<M: LearnerModel>(
        &mut self,
        source: &Source<Input<M>>,
        model: &M,
    ) -> Result<()> {
        if matches!(self.store, Store::None) {
            return Ok(());
        }
        self.note_fingerprints(source, model);
        let own = Ok(self.position.done.fingerprints.clone());
        let all = self.optim.worker().all_gather(Call::Learner, own)?;
        self.position.done.fingerprints = all.concat();
        self.store.save(&mut self.optim, model, &self.position)
    }

    /// Moves the schedule to the step that starts at `place` of this epoch.
    fn move_schedule(&mut self, place: usize, deal: &Deal) {
        let moves = self.position.steps + self.schedule.moves_until(place, deal).0;
        self.schedule.go_to(moves + 1);
    }

    fn stepper<M: LearnerModel>(&self) -> Stepper<M> {
        Stepper {
            rate: self.schedule.rate.clone(),
            optimize: Some(TrainStep::optimize),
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
    worker: &Worker,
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
        worker.set_samples_of_batch(items);
        let mut output = TrainStep::step(model, input);
        if factor != 1.0 {
            model.visit(&mut Scaler(&mut output.grads, factor, HashSet::new()));
        }
        sum.accumulate(model, output.grads);
        outputs.push((output.item, items));
    }
    (sum.grads(), outputs)
}
