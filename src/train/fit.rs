//! One rank's run of epochs. Only rank 0 reports to Burn's metrics, and all agree on when to stop.

use std::sync::{Arc, Mutex};

use burn::optim::lr_scheduler::LrSchedulerRecord;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::train::{Learner, LearnerModel, TrainLoader, TrainStep, TrainingComponents, ValidLoader};

use super::course::{Course, device_of};
use super::cursor::Cursor;
use super::dealer::Dealer;
use super::outputs::Packings;
use super::position::{Done, Position};
use super::schedule::Schedule;
use crate::optim::Store;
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

/// The loaders of a run.
struct Data<'a, M: LearnerModel> {
    as_given: (&'a TrainLoader<M>, &'a ValidLoader<M>),
    on_device: &'a (TrainLoader<M>, ValidLoader<M>),
    old_slices: Option<Dealer<<M as TrainStep>::Input>>,
}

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
        let (device, worker) = (device_of(&model), self.optim.worker());
        // An epoch of version 2 ends as it began. These come first, as they did, for the same shuffle.
        let mut old_slices = (self.position.is_in_slices() && !self.has_own_data)
            .then(|| Dealer::in_even_slices(&train, |slice| slice.to_device(&device), worker));
        let loaders = (
            train.to_device(&device),
            valid.to_device(&device.without_autodiff()),
        );
        let (mut first_epoch, mut cursor) = (1, Cursor::new(Some(&loaders.0)));
        loop {
            let (ranks, data) = (
                self.optim.worker().size(),
                Data {
                    as_given: (&train, &valid),
                    on_device: &loaders,
                    old_slices: old_slices.take(),
                },
            );
            let (error, last) = match self.run_epochs(model, first_epoch, data, &mut cursor, parts)
            {
                Err(failed) if matches!(failed.error(), Error::Comm(_)) => failed.into_parts(),
                Ok(model) => return Ok(model),
                Err(failed) => return Err(failed),
            };
            self.store.rescue(&mut self.optim, &last, &self.position);
            if !self.recovers {
                return Err(StepError::new(error, last));
            }
            (model, self.position) = self.optim.recover(last, &self.position)?;
            self.position.share_done = 0.0;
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
        Data {
            as_given,
            on_device: (train, valid),
            mut old_slices,
        }: Data<M>,
        cursor: &mut Cursor<<M as TrainStep>::Input>,
        parts: &mut TrainingComponents<M>,
    ) -> Result<M, StepError<M>> {
        let lengths = (parts.num_epochs, parts.grad_accumulation.unwrap_or(1));
        let mut course = or_return!(Course::agree(self, &model, as_given, lengths), model);
        let mut dealer = Dealer::new(train, course.size.way, self.optim.worker());
        let (mut validation, mut is_checked) = (None, false);

        for epoch in first_epoch..=parts.num_epochs {
            if epoch <= self.position.epochs {
                // Replayed, so that shuffling and early stopping go on as if the run had not stopped.
                old_slices
                    .iter()
                    .chain([&dealer])
                    .for_each(|dealer| dealer.pass_over(cursor));
            } else {
                let mut slices = old_slices.take();
                if slices.is_some() {
                    dealer.pass_over(cursor);
                } else if !std::mem::replace(&mut is_checked, true) {
                    or_return!(
                        self.check_sizes(&mut dealer, (epoch, cursor), &parts.interrupter),
                        model
                    );
                }
                let dealer = slices.as_mut().unwrap_or(&mut dealer);
                course.size.way = dealer.way;
                let moves;
                (model, moves) = dealer.deal(epoch, cursor, |hand| {
                    self.train(model, epoch, (&mut course, hand), parts)
                })?;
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
