//! One rank's run of epochs. Only rank 0 reports to Burn's metrics, and all agree on when to stop.

use burn::train::{InferenceStep, Learner, LearnerModel, TrainStep, TrainingComponents};

use super::agreement::device_of;
use super::data::Source;
use super::rank::{Rank, or_return};
use crate::compat::RecordMark;
use crate::optim::Store;
use crate::{Result, StepError};

pub(super) struct Sources<M: LearnerModel> {
    pub train: Source<<M as TrainStep>::Input>,
    pub valid: Source<<M as InferenceStep>::Input>,
}

impl Rank {
    pub fn fit<M: LearnerModel>(
        &mut self,
        mut model: M,
        mut sources: Sources<M>,
        parts: &mut TrainingComponents<M>,
    ) -> Result<M, StepError<M>> {
        // Burn's own loaders cannot be shared out anew within an epoch.
        let can_admit = self.recovers && matches!(sources.train, Source::Indexed(_));
        self.door = can_admit
            .then(|| self.optim.open_door(&model, self.store.kind()))
            .flatten();
        let mut first_epoch = 1;
        loop {
            self.pacer = self.optim.pacer(self.paces.unwrap_or(self.door.is_some()));
            let ended = match self.optim.knock(self.door.as_ref()) {
                Ok(()) => self.run_epochs(model, first_epoch, &mut sources, parts),
                Err(error) => Err(StepError::new(error, model)),
            };
            let (error, last) = match ended {
                Err(failed) if self.optim.can_recover_from(failed.error()) => failed.into_parts(),
                ended => return ended,
            };
            if matches!(self.store, Store::Parts(_)) && self.position.done.fingerprints.is_empty() {
                self.note_fingerprints(&sources.train, &last);
            }
            (self.store).rescue(&mut self.optim, &last, &self.position, self.door.is_some());
            if !self.recovers {
                return Err(StepError::new(error, last));
            }
            (model, self.position) = self.optim.recover(last, &self.position)?;
            (self.has_recovered, self.is_interrupted) = (true, false);
            first_epoch = self.position.whole_epochs() + 1;
        }
    }

    /// Runs the epochs on the present ranks, until the training ends or one of them is lost.
    fn run_epochs<M: LearnerModel>(
        &mut self,
        mut model: M,
        first_epoch: usize,
        sources: &mut Sources<M>,
        parts: &mut TrainingComponents<M>,
    ) -> Result<M, StepError<M>> {
        let is_indexed = matches!(sources.train, Source::Indexed(_));
        let mut gathers = or_return!(self.agree(&model, is_indexed, parts), model);
        let (mut order, interrupter) = (self.position.order, &parts.interrupter.clone());
        if self.position.whole_epochs() < parts.num_epochs {
            let train = ("training", &mut sources.train);
            order = or_return!(
                self.agree_on_data(train, (&model, order), interrupter),
                model
            );
            let valid = ("validation", &mut sources.valid);
            or_return!(
                self.agree_on_data(valid, (&model, None), interrupter),
                model
            );
        }

        for epoch in first_epoch..=parts.num_epochs {
            if epoch > self.position.epochs {
                let data = (&sources.train, order);
                model = self.train(model, epoch, data, &mut gathers.train, parts)?;
                if self.is_interrupted {
                    break;
                }
            }
            if epoch > self.position.whole_epochs() {
                let validated =
                    self.validate(&model, epoch, &sources.valid, &mut gathers.valid, parts);
                or_return!(validated, model);
                self.position.owes_validation = self.is_interrupted;
                or_return!(self.save(&model, parts), model);
            }
            // Early stopping also sees the epochs of an earlier run, to bring it to where it was.
            let is_judge = self.is_first() && !self.is_interrupted;
            let stopping = parts.early_stopping.as_mut().filter(|_| is_judge);
            let is_over =
                stopping.is_some_and(|stopping| stopping.should_stop(epoch, &parts.event_store));
            if or_return!(self.poll(is_over, interrupter), model).is_none_or(|all| all[0]) {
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
        let is_due = self.is_first() && !self.position.owes_validation;
        if let Some(checkpointer) = parts.checkpointer.as_mut().filter(|_| is_due) {
            self.schedule.go_to(self.position.steps);
            let scheduler = self.schedule.scheduler.clone();
            let inner = match self.optim.has_state_of_its_own(model) {
                true => RecordMark::put_on(self.optim.inner(), &device_of(model)),
                false => self.optim.inner().clone(),
            };
            let learner = Learner::new(model.clone(), inner, scheduler);
            checkpointer.checkpoint(&learner, self.position.epochs, &parts.event_store);
        }
        self.store.save(&mut self.optim, model, &self.position)
    }
}
