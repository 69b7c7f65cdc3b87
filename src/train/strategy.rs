//! Hooks one rank's loop into Burn.

use std::sync::{Arc, Mutex};

use burn::train::{
    Learner, LearnerModel, LearningResult, SupervisedLearningStrategy,
    SupervisedTrainingEventProcessor, TrainLoader, TrainingComponents, ValidLoader,
};

use super::fit::Rank;
use crate::Error;
use crate::comm::lock;

pub(super) struct Strategy(pub Arc<Mutex<Rank>>);

/// Keeps Burn's own `train`, which `Strategy` has replaced and wants to call.
struct Loop<'a>(&'a Mutex<Rank>);

impl<M: LearnerModel> SupervisedLearningStrategy<M> for Strategy {
    fn train(
        &self,
        learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        mut components: TrainingComponents<M>,
    ) -> LearningResult<M> {
        let mut rank = lock(&self.0);
        if components.checkpoint.is_some() {
            let reason = "Burn's checkpoints lack the residuals; resume through `CompressedLearner::with_checkpoints`";
            rank.error = Some(Error::setting("checkpoint", reason));
        }
        components.checkpoint = Some(rank.position.epochs);
        components.summary.take_if(|_| !rank.is_first());
        drop(rank);
        Loop(&self.0).train(learner, train, valid, components)
    }

    fn fit(
        &self,
        components: TrainingComponents<M>,
        learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        Loop(&self.0).fit(components, learner, train, valid, first_epoch)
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
            model = rank
                .fit(model, train, valid, &mut components)
                .unwrap_or_else(|failed| {
                    let (error, model) = failed.into_parts();
                    rank.error = Some(error);
                    model
                });
        }
        (model, components.event_processor)
    }
}
