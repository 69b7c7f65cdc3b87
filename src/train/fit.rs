//! One rank's run of epochs. Only rank 0 reports to Burn's metrics, and all agree on when to stop.

use std::sync::{Arc, Mutex};

use burn::optim::lr_scheduler::LrSchedulerRecord;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::train::{
    EventProcessorTraining, InferenceStep, Learner, LearnerEvent, LearnerModel, TrainLoader,
    TrainingComponents, ValidLoader,
};

use super::course::Course;
use super::dealer::Dealer;
use super::outputs::Packings;
use super::poll::{Reporter, or_fail};
use super::position::{Done, Position};
use super::schedule::Schedule;
use super::store::Store;
use crate::{BoxError, CompressedOptimizer, Error, Result, Stats, StepError};

pub(super) struct Rank {
    pub optim: CompressedOptimizer,
    pub schedule: Schedule,
    /// For how many ranks' batches the schedule moves once. A lost rank does not change it.
    pub pace: usize,
    /// The state that the schedule has in the checkpoint of Burn's that the run goes on from.
    pub burns_schedule: Option<LrSchedulerRecord>,
    pub store: Store,
    pub recovers: bool,
    pub has_own_data: bool,
    pub packings: Packings,
    pub position: Position,
    /// For the metrics.
    pub stats: Arc<Mutex<Stats>>,
    pub error: Option<Error>,
    /// What the other ranks are to hear at the next poll.
    pub fault: Option<BoxError>,
    /// Set only by a poll. An interrupter can fire at any time, and on one rank alone.
    pub is_interrupted: bool,
    has_warned: bool,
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
pub(super) use or_return;

/// Whether the ranks share the validation, and its dealer.
type Validation<M> = Option<(bool, Dealer<<M as InferenceStep>::Input>)>;

impl Rank {
    pub fn new(optim: CompressedOptimizer, scheduler: ModuleLrScheduler) -> Self {
        Self {
            pace: optim.worker().size(),
            optim,
            schedule: Schedule::new(scheduler),
            burns_schedule: None,
            store: Store::None,
            recovers: false,
            has_own_data: false,
            packings: Packings::default(),
            position: Position::default(),
            stats: Arc::default(),
            error: None,
            fault: None,
            is_interrupted: false,
            has_warned: false,
        }
    }

    pub fn is_first(&self) -> bool {
        self.optim.worker().rank() == 0
    }

    pub fn failure(&self, cause: impl Into<BoxError>) -> Error {
        Error::rank_failed(self.optim.worker().rank(), cause)
    }

    /// `obstacles` says for each rank why its outputs do not reach rank 0.
    pub fn warn_of_metrics<'a>(&mut self, obstacles: impl Iterator<Item = &'a Option<String>>) {
        let found = obstacles
            .enumerate()
            .find_map(|(rank, obstacle)| Some((rank, obstacle.as_ref()?)));
        if let Some((rank, obstacle)) = found.filter(|_| self.is_first() && !self.has_warned) {
            self.has_warned = true;
            log::warn!(
                "the metrics leave out the batches of rank {rank}, as {obstacle}, and rank 0 \
                 validates alone; use `with_output` to send what they need"
            );
        }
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
            let ranks = self.optim.worker().size();
            let (error, last) = match self.run_epochs(model, first_epoch, &train, &valid, parts) {
                Err(failed) if matches!(failed.error(), Error::Comm(_)) => failed.into_parts(),
                Ok(model) => return Ok(model),
                Err(failed) => return Err(failed),
            };
            self.store.rescue(&mut self.optim, &last, &self.position);
            if !self.recovers {
                return Err(StepError::new(error, last));
            }
            (model, self.position) = self.optim.recover(last, &self.position)?;
            if self.has_own_data {
                // Each rank is as far in its own loader as it was.
                let Done { batches, .. } = &mut self.position.done;
                *batches = *batches / ranks * self.optim.worker().size();
            }
            (first_epoch, self.is_interrupted) = (self.position.epochs + 1, false);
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
        let lengths = (parts.num_epochs, parts.grad_accumulation.unwrap_or(1));
        let mut course = or_return!(Course::agree(self, &model, (train, valid), lengths), model);
        let (worker, mut validation) = (self.optim.worker(), None);
        let is_in_slices = self.position.is_in_slices() && !self.has_own_data;
        let mut old_slices =
            is_in_slices.then(|| Dealer::in_even_slices(train, &course.device, worker));
        let mut dealer = Dealer::new(train, course.size.way, &course.device, worker);

        for epoch in first_epoch..=parts.num_epochs {
            if epoch <= self.position.epochs {
                // Replayed, so that shuffling and early stopping go on as if the run had not stopped.
                old_slices
                    .iter()
                    .chain([&dealer])
                    .for_each(Dealer::pass_over);
            } else {
                let (mut slices, size) = (old_slices.take(), course.size);
                let moves;
                if let Some(slices) = &slices {
                    course.size.way = slices.way;
                }
                let dealing = (&mut course, slices.as_mut().unwrap_or(&mut dealer));
                (model, moves) = self.train(model, epoch, dealing, parts)?;
                course.size = size;
                if self.is_interrupted {
                    break;
                }
                let dealing = (&mut course, &mut validation, valid);
                or_return!(self.validate(&model, epoch, dealing, parts), model);
                if self.is_interrupted {
                    or_return!(
                        self.store.save(&mut self.optim, &model, &self.position),
                        model
                    );
                    break;
                }
                let Position { steps, pace, .. } = self.position;
                self.position = Position::after(epoch);
                (self.position.steps, self.position.pace) = (steps + moves, pace);
                or_return!(self.save(&model, parts), model);
            }
            let stopping = parts.early_stopping.as_mut().filter(|_| self.is_first());
            let is_over =
                stopping.is_some_and(|stopping| stopping.should_stop(epoch, &parts.event_store));
            if or_return!(self.poll(is_over, &parts.interrupter), model).is_none_or(|all| all[0]) {
                break;
            }
        }
        or_return!(self.store.wait(&self.optim), model);
        Ok(model)
    }

    /// The ranks poll after each batch, so one that has none meets no deadline.
    fn validate<M: LearnerModel>(
        &mut self,
        model: &M,
        epoch: usize,
        (course, validation, loader): (&mut Course<M>, &mut Validation<M>, &ValidLoader<M>),
        parts: &mut TrainingComponents<M>,
    ) -> Result<()> {
        let (interrupter, processor) = (&parts.interrupter, &mut parts.event_processor);
        // Outputs that are too large for training would take longer to send than to make.
        let too_large = course
            .train_post
            .obstacle
            .clone()
            .filter(|_| course.train_post.has_met_limit);
        let Some(obstacles) = self.poll(
            course.valid_post.obstacle.clone().or(too_large),
            interrupter,
        )?
        else {
            return Ok(());
        };
        self.warn_of_metrics(obstacles.iter());
        let share = obstacles.iter().all(Option::is_none);
        validation.take_if(|(shared, _)| *shared != share);
        let (_, dealer) =
            validation.get_or_insert_with(|| (share, course.valid_dealer(loader, share, self)));
        let (model, mut hand) = (model.valid(), dealer.deal(epoch));
        self.catch_up(&mut hand, interrupter)?;

        let process = |event| interrupter.fail_on_error(processor.process_valid(event));
        let mut reporter = Reporter::start(self.is_first(), (epoch, course.valid_items), process);
        loop {
            let batches = or_fail(hand.take(1), interrupter);
            let post = (&mut course.valid_post, &mut reporter);
            match self.poll_and_report(batches.len(), post, interrupter)? {
                None => return Ok(()),
                Some(all) if all.iter().all(|&count| count == 0) => break,
                Some(_) => {}
            }
            let outputs = batches
                .into_iter()
                .map(|batch| (InferenceStep::step(&model, batch.input), batch.items));
            if let Err(cause) = course.valid_post.send(outputs.collect(), None) {
                self.fault = Some(cause);
            }
        }
        reporter.tell(LearnerEvent::EndSplit(epoch));
        drop(reporter);
        if self.is_first() {
            interrupter.fail_on_error(processor.process_train(LearnerEvent::EndEpoch(epoch)));
            interrupter.fail_on_error(processor.flush());
        }
        self.poll((), interrupter).map(drop)
    }

    fn save<M: LearnerModel>(
        &mut self,
        model: &M,
        parts: &mut TrainingComponents<M>,
    ) -> Result<()> {
        // Burn's own files, of which it keeps the best.
        if let Some(checkpointer) = parts.checkpointer.as_mut().filter(|_| self.is_first()) {
            self.schedule.go_to(self.position.steps);
            let scheduler = self.schedule.scheduler.clone();
            let learner = Learner::new(model.clone(), self.optim.inner().clone(), scheduler);
            checkpointer.checkpoint(&learner, self.position.epochs, &parts.event_store);
        }
        self.store.save(&mut self.optim, model, &self.position)
    }
}
