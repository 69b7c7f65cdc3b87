//! Hooks one rank's loop into Burn.

use std::sync::{Arc, Mutex};

use burn::module::Module;
use burn::optim::SgdConfig;
use burn::tensor::Device;
use burn::train::{
    InferenceStep, Learner, LearnerModel, LearningResult, SupervisedLearningStrategy,
    SupervisedTrainingEventProcessor, TrainLoader, TrainStep, TrainingComponents, ValidLoader,
};

use super::agreement::device_of;
use super::data::{DistributedLoader, Indexed, Loader, Replayed, Source};
use super::fit::Sources;
use super::position::Position;
use super::rank::Rank;
#[cfg(unix)]
use super::terminal::StdoutRedirect;
use crate::comm::{Call, lock};
use crate::compat::FloatSnapshot;
use crate::compat::records_of;
use crate::{Error, Result, StepError};

/// Holds the model while Burn picks its renderer, and loads any checkpoint of its own into a clone.
pub(super) struct ParkedModel<M> {
    model: M,
    floats: FloatSnapshot,
    #[cfg(unix)]
    _redirect: Option<StdoutRedirect>,
}

impl<M: Module> ParkedModel<M> {
    pub fn new(model: M, #[cfg_attr(not(unix), allow(unused_variables))] is_first: bool) -> Self {
        Self {
            floats: FloatSnapshot::of(&model),
            model,
            #[cfg(unix)]
            _redirect: is_first.then(StdoutRedirect::if_needed).flatten(),
        }
    }

    /// Returns the model as it was. Burn's load may have changed the running statistics, which clones share.
    pub fn into_model(self) -> M {
        self.floats.put_back(&self.model);
        self.model
    }
}

/// A loader of `launch_on`, and what stands in for it in the `SupervisedTraining`.
pub(super) type Given<B> = Option<(DistributedLoader<B>, Loader<B>)>;

pub(super) struct Strategy<M: LearnerModel> {
    pub rank: Arc<Mutex<Rank>>,
    /// The model waits here until training starts.
    pub model: Arc<Mutex<Option<ParkedModel<M>>>>,
    pub train: Given<<M as TrainStep>::Input>,
    pub valid: Given<<M as InferenceStep>::Input>,
}

/// A strategy with Burn's default `train`. `Strategy` overrides that method, and calls the default through this.
struct DefaultTrain<'a, M: LearnerModel>(&'a Strategy<M>);

fn source<B>(given: &Given<B>, burns: &Loader<B>, device: Device) -> Result<Source<B>> {
    match given {
        None => Ok(Source::Replayed(Replayed::new(burns, &device))),
        Some((loader, stand_in)) if Arc::ptr_eq(stand_in, burns) => Ok(Source::Indexed(
            Indexed::new(loader.clone(), device)?.into(),
        )),
        Some(_) => Err(Error::setting(
            "training",
            "the closure of `launch_on` must give its two loaders to `SupervisedTraining::new`, as they \
             are and in that order",
        )),
    }
}

impl Rank {
    /// Keeps the error for `launch`, since a strategy cannot return one.
    fn note<M>(&mut self, failed: StepError<M>) -> M {
        let (error, model) = failed.into_parts();
        self.error = Some(error);
        model
    }

    /// Collective. Goes on from the epoch that Burn has loaded, unless our own checkpoint is as far.
    fn start<M: LearnerModel>(
        &mut self,
        model: ParkedModel<M>,
        learner: &Learner<M>,
        parts: &TrainingComponents<M>,
    ) -> Result<M, StepError<M>> {
        let is_joining = self.optim.worker().is_joining();
        let epochs =
            (parts.checkpoint).filter(|&epochs| epochs > self.position.epochs && !is_joining);
        let own = if self.optim.is_sharded() && parts.checkpointer.is_some() {
            Err(Error::setting(
                "sharding",
                "Burn's checkpointers would save only rank 0's share of the optimizer; use `with_checkpoints` in their place",
            ))
        } else if epochs.is_some_and(|epochs| epochs < parts.num_epochs)
            && self.mark.was_loaded()
            && !self.resets_residuals
        {
            Err(Error::setting(
                "resume",
                "Burn's files lack the residuals of the run that wrote them; resume from the folder of \
                 `with_checkpoints` and drop `.checkpoint(epoch)`, or do without them with \
                 `with_residual_reset(true)`",
            ))
        } else {
            Ok(())
        };
        // A rank on which Burn's load has failed says so here.
        if let Err(error) = self.optim.worker().all_ok(Call::Learner, own) {
            return Err(StepError::new(error, model.into_model()));
        }
        let Some(epochs) = epochs else {
            return Ok(model.into_model());
        };
        self.position = Position::after(epochs);
        let records = parts
            .checkpointer
            .as_ref()
            .and_then(|_| records_of(learner, &parts.event_store));
        if let Some((optimizer, scheduler)) = records {
            self.optim.start_from(optimizer);
            self.schedule.burns_record = Some(scheduler);
        }
        self.optim.broadcast(learner.model())
    }
}

impl<M: LearnerModel> SupervisedLearningStrategy<M> for Strategy<M> {
    fn train(
        &self,
        learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        mut components: TrainingComponents<M>,
    ) -> LearningResult<M> {
        let (mut rank, model) = (lock(&self.rank), lock(&self.model).take());
        let model = rank.start(model.expect("it trains once"), &learner, &components);
        let model = model.unwrap_or_else(|failed| rank.note(failed));
        components.checkpoint = Some(rank.position.whole_epochs());
        components.summary.take_if(|_| !rank.is_first());
        drop((rank, learner));
        // This learner only carries the model to `fit`, so its optimizer is never used.
        let learner = Learner::new(model, SgdConfig::new().init(), 0.0);
        DefaultTrain(self).train(learner, train, valid, components)
    }

    fn fit(
        &self,
        components: TrainingComponents<M>,
        learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        DefaultTrain(self).fit(components, learner, train, valid, first_epoch)
    }
}

impl<M: LearnerModel> SupervisedLearningStrategy<M> for DefaultTrain<'_, M> {
    fn fit(
        &self,
        mut components: TrainingComponents<M>,
        learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        _: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        let (mut rank, mut model) = (lock(&self.0.rank), learner.model());
        drop(learner);
        if rank.error.is_none() {
            let device = device_of(&model);
            let sources = source(&self.0.train, &train, device.clone()).and_then(|train| {
                let valid = source(&self.0.valid, &valid, device.without_autodiff())?;
                Ok(Sources { train, valid })
            });
            let fitted = match rank.optim.worker().all_ok(Call::Learner, sources) {
                Ok(sources) => rank.fit(model, sources, &mut components),
                Err(error) => Err(StepError::new(error, model)),
            };
            model = fitted.unwrap_or_else(|failed| rank.note(failed));
            rank.door = None;
            rank.optim.worker().set_paces(Vec::new());
        }
        (model, components.event_processor)
    }
}
