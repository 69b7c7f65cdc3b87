//! Hooks one rank's loop into Burn.

use std::sync::{Arc, Mutex};

use burn::module::Module;
use burn::optim::SgdConfig;
use burn::train::{
    Learner, LearnerModel, LearningResult, SupervisedLearningStrategy,
    SupervisedTrainingEventProcessor, TrainLoader, TrainingComponents, ValidLoader,
};

use super::fit::Rank;
use super::position::Position;
use super::records;
#[cfg(unix)]
use super::terminal::Diversion;
use crate::comm::{Call, lock};
use crate::model::Floats;
use crate::{Result, StepError};

/// What is kept while Burn picks its renderer, and loads any checkpoint of its own into a clone of the model.
pub(super) struct Launch<M> {
    model: M,
    floats: Floats,
    #[cfg(unix)]
    _diversion: Option<Diversion>,
}

impl<M: Module> Launch<M> {
    pub fn new(model: M, #[cfg_attr(not(unix), allow(unused_variables))] is_first: bool) -> Self {
        Self {
            floats: Floats::of(&model),
            model,
            #[cfg(unix)]
            _diversion: is_first.then(Diversion::if_needed).flatten(),
        }
    }

    /// A clone shares its running statistics, so those go back too.
    pub fn into_model(self) -> M {
        self.floats.put_back(&self.model);
        self.model
    }
}

pub(super) struct Strategy<M> {
    pub rank: Arc<Mutex<Rank>>,
    /// Until training starts.
    pub model: Arc<Mutex<Option<Launch<M>>>>,
}

/// Keeps Burn's own `train`, which `Strategy` has replaced and wants to call.
struct Loop<'a>(&'a Mutex<Rank>);

impl Rank {
    /// A strategy cannot return an error.
    fn note<M>(&mut self, failed: StepError<M>) -> M {
        let (error, model) = failed.into_parts();
        self.error = Some(error);
        model
    }

    /// Collective. Goes on from the epoch that Burn has loaded, unless our own checkpoint is as far.
    fn start<M: LearnerModel>(
        &mut self,
        model: Launch<M>,
        learner: &Learner<M>,
        parts: &TrainingComponents<M>,
    ) -> Result<M, StepError<M>> {
        // A rank on which Burn's load has failed says so here.
        if let Err(error) = self.optim.worker().all_ok(Call::Learner, Ok(())) {
            return Err(StepError::new(error, model.into_model()));
        }
        let Some(epochs) = parts
            .checkpoint
            .filter(|&epochs| epochs > self.position.epochs)
        else {
            return Ok(model.into_model());
        };
        self.position = Position::after(epochs);
        let records = parts
            .checkpointer
            .as_ref()
            .and_then(|_| records::of(learner, &parts.event_store));
        if let Some((optimizer, scheduler)) = records {
            self.optim.start_from(optimizer);
            self.burns_schedule = Some(scheduler);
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
        components.checkpoint = Some(rank.position.epochs);
        components.summary.take_if(|_| !rank.is_first());
        drop((rank, learner));
        // Burn's learner only carries the model there.
        let learner = Learner::new(model, SgdConfig::new().init(), 0.0);
        Loop(&self.rank).train(learner, train, valid, components)
    }

    fn fit(
        &self,
        components: TrainingComponents<M>,
        learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        Loop(&self.rank).fit(components, learner, train, valid, first_epoch)
    }
}

impl<M: LearnerModel> SupervisedLearningStrategy<M> for Loop<'_> {
    fn fit(
        &self,
        mut components: TrainingComponents<M>,
        learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        _: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        let (mut rank, mut model) = (lock(self.0), learner.model());
        drop(learner);
        if rank.error.is_none() {
            let fitted = rank.fit(model, train, valid, &mut components);
            model = fitted.unwrap_or_else(|failed| rank.note(failed));
        }
        (model, components.event_processor)
    }
}
