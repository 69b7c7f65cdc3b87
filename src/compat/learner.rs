//! Finds out what Burn hides about the parts of a `SupervisedTraining`.

use std::sync::mpsc::{Sender, channel};

use burn::optim::OptimizerRecord;
use burn::optim::lr_scheduler::LrSchedulerRecord;
use burn::train::checkpoint::{
    AsyncCheckpointer, Checkpoint, Checkpointer, CheckpointerError, KeepLastNCheckpoints,
};
use burn::train::metric::store::EventStoreClient;
use burn::train::{Learner, LearnerModel, LearningCheckpointer};

/// A text that differs whenever a scheduler's state does. Records have no other way to be compared.
pub(crate) fn scheduler_state(record: &LrSchedulerRecord) -> String {
    format!("{record:?}")
}

struct RecordSink<R>(Sender<R>);

impl<R: Checkpoint> Checkpointer<R> for RecordSink<R> {
    fn save(&self, _: usize, record: R) -> Result<(), CheckpointerError> {
        drop(self.0.send(record));
        Ok(())
    }

    fn delete(&self, _: usize) -> Result<(), CheckpointerError> {
        Ok(())
    }

    fn restore(&self, _: usize) -> Result<R, CheckpointerError> {
        Err(CheckpointerError::Unknown("it keeps nothing".into()))
    }
}

/// The state of a learner's optimizer and scheduler. Burn shows that only to a checkpointer.
pub(crate) fn records_of<M: LearnerModel>(
    learner: &Learner<M>,
    store: &EventStoreClient,
) -> Option<(OptimizerRecord, LrSchedulerRecord)> {
    let ((to_optimizer, optimizer), (to_scheduler, scheduler)) = (channel(), channel());
    LearningCheckpointer::new(
        AsyncCheckpointer::new(RecordSink(channel().0)),
        AsyncCheckpointer::new(RecordSink(to_optimizer)),
        AsyncCheckpointer::new(RecordSink(to_scheduler)),
        Box::new(KeepLastNCheckpoints::new(1)),
    )
    .checkpoint(learner, 1, store);
    optimizer.recv().ok().zip(scheduler.recv().ok())
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use std::sync::Arc;

    use burn::data::dataloader::{DataLoaderBuilder, batcher::Batcher};
    use burn::data::dataset::InMemDataset;
    use burn::nn::{BatchNorm, BatchNormConfig};
    use burn::optim::{SgdConfig, lr_scheduler::exponential::ExponentialLrSchedulerConfig};
    use burn::prelude::*;
    use burn::train::*;

    use super::*;

    #[derive(Module, Debug)]
    struct Net {
        norms: Vec<BatchNorm>,
    }

    impl TrainStep for Net {
        type Input = ();
        type Output = ();
        fn step(&self, (): ()) -> TrainOutput<()> {
            unreachable!()
        }
    }

    impl InferenceStep for Net {
        type Input = ();
        type Output = ();
        fn step(&self, (): ()) {}
    }

    fn net() -> Net {
        let norm = |_| BatchNormConfig::new(1).init(&Device::flex().autodiff());
        Net {
            norms: (0..3).map(norm).collect(),
        }
    }

    struct Stub;

    impl Batcher<u8, ()> for Stub {
        fn batch(&self, _: Vec<u8>, _: &Device) {}
    }

    fn loader() -> TrainLoader<Net> {
        let builder = DataLoaderBuilder::new(Stub).set_device(Device::flex());
        builder.build(InMemDataset::new(vec![0]))
    }

    /// Only a strategy is given an event store.
    impl SupervisedLearningStrategy<Net> for Stub {
        fn fit(
            &self,
            parts: TrainingComponents<Net>,
            mut learner: Learner<Net>,
            _: TrainLoader<Net>,
            _: ValidLoader<Net>,
            _: usize,
        ) -> (Net, SupervisedTrainingEventProcessor<Net>) {
            let state =
                |one: &_| scheduler_state(&records_of::<Net>(one, &parts.event_store).unwrap().1);
            let before = state(&learner);
            assert_eq!(state(&learner), before);
            learner.lr_step();
            assert_ne!(state(&learner), before);
            (learner.model(), parts.event_processor)
        }
    }

    #[test]
    fn a_learner_gives_up_records_whose_text_follows_the_schedule() {
        let folder = tempfile::tempdir().unwrap();
        let schedule = ExponentialLrSchedulerConfig::new(0.1, 0.9).init().unwrap();
        let result = SupervisedTraining::new(folder.path(), loader(), loader())
            .with_application_logger(None)
            .renderer(Box::new(renderer::CliMetricsRenderer::new()))
            .with_training_strategy(TrainingStrategy::Custom(Arc::new(Stub)))
            .launch(Learner::new(net(), SgdConfig::new().init(), schedule));
        assert!(result.error.is_none());
    }
}
