//! One rank's run of epochs. Only rank 0 reports to Burn's metrics, and all agree on when to stop.

use burn::train::{Learner, LearnerModel, TrainLoader, TrainStep, TrainingComponents, ValidLoader};

use super::cursor::Cursor;
use super::data_plan::{DataPlan, device_of};
use super::position::Position;
use super::rank::{Rank, or_return};
use super::sharder::Sharder;
use crate::{Error, Result, StepError};

/// The loaders of a run.
struct Loaders<M: LearnerModel> {
    as_given: (TrainLoader<M>, ValidLoader<M>),
    train: TrainLoader<M>,
    valid: ValidLoader<M>,
}

impl Rank {
    pub fn fit<M: LearnerModel>(
        &mut self,
        mut model: M,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        parts: &mut TrainingComponents<M>,
    ) -> Result<M, StepError<M>> {
        let (device, worker) = (device_of(&model), self.optim.worker());
        // A version 2 checkpoint finishes its epoch in contiguous slices. Cutting them draws from the
        // loader's generator, so it must come first to give the shuffle that version 2 had.
        let mut v2_sharder = (self.position.is_in_slices() && !self.has_own_data)
            .then(|| Sharder::in_even_slices(&train, |slice| slice.to_device(&device), worker));
        let loaders = Loaders {
            train: train.to_device(&device),
            valid: valid.to_device(&device.without_autodiff()),
            as_given: (train, valid),
        };
        let (mut first_epoch, mut cursor) = (1, Cursor::new(Some(&loaders.train)));
        loop {
            let (ranks, start) = (self.optim.worker().size(), (first_epoch, v2_sharder.take()));
            let (error, last) = match self.run_epochs(model, start, &loaders, &mut cursor, parts) {
                Err(failed) if matches!(failed.error(), Error::Comm(_)) => failed.into_parts(),
                ended => return ended,
            };
            self.store.rescue(&mut self.optim, &last, &self.position);
            if !self.recovers {
                return Err(StepError::new(error, last));
            }
            (model, self.position) = self.optim.recover(last, &self.position)?;
            self.position.share_done = 0.0;
            if self.has_own_data {
                // Each rank is as far in its own loader as it was.
                let batches = &mut self.position.done.batches;
                *batches = *batches / ranks * self.optim.worker().size();
            }
            (first_epoch, self.is_interrupted) = (self.position.epochs + 1, false);
        }
    }

    /// Runs the epochs on the present ranks, until the training ends or one of them is lost.
    fn run_epochs<M: LearnerModel>(
        &mut self,
        mut model: M,
        (first_epoch, mut v2_sharder): (usize, Option<Sharder<<M as TrainStep>::Input>>),
        loaders: &Loaders<M>,
        cursor: &mut Cursor<<M as TrainStep>::Input>,
        parts: &mut TrainingComponents<M>,
    ) -> Result<M, StepError<M>> {
        let lengths = (parts.num_epochs, parts.grad_accumulation.unwrap_or(1));
        let mut plan = or_return!(
            DataPlan::agree(self, &model, &loaders.as_given, lengths),
            model
        );
        let mut sharder = Sharder::new(&loaders.train, plan.size.sharding, self.optim.worker());
        let (mut validation, mut is_checked) = (None, false);

        for epoch in first_epoch..=parts.num_epochs {
            if epoch <= self.position.epochs {
                // Finished epochs are replayed, to bring shuffling and early stopping to where they were.
                v2_sharder
                    .iter()
                    .chain([&sharder])
                    .for_each(|sharder| sharder.skip_epoch(cursor));
            } else {
                let mut slices = v2_sharder.take();
                if slices.is_some() {
                    sharder.skip_epoch(cursor);
                } else if !std::mem::replace(&mut is_checked, true) {
                    or_return!(
                        self.check_sizes(&mut sharder, (epoch, cursor), &parts.interrupter),
                        model
                    );
                }
                let sharder = slices.as_mut().unwrap_or(&mut sharder);
                plan.size.sharding = sharder.sharding;
                let moves;
                (model, moves) = sharder.with_shard(epoch, cursor, |shard| {
                    self.train(model, epoch, (&mut plan, shard), parts)
                })?;
                if self.is_interrupted {
                    break;
                }
                let data = (&mut plan, &mut validation, &loaders.valid);
                or_return!(self.validate(&model, epoch, data, parts), model);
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
        // Burn's checkpointer writes its own files too, and keeps the best of them.
        if let Some(checkpointer) = parts.checkpointer.as_mut().filter(|_| self.is_first()) {
            self.schedule.go_to(self.position.steps);
            let scheduler = self.schedule.scheduler.clone();
            let learner = Learner::new(model.clone(), self.optim.inner().clone(), scheduler);
            checkpointer.checkpoint(&learner, self.position.epochs, &parts.event_store);
        }
        self.store.save(&mut self.optim, model, &self.position)
    }
}
