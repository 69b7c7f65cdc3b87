//! Takes out of Burn's `Learner` what Burn has loaded into it. Only a checkpointer gets to see that.

use std::sync::mpsc::{Sender, channel};

use burn::optim::OptimizerRecord;
use burn::optim::lr_scheduler::LrSchedulerRecord;
use burn::train::checkpoint::{
    AsyncCheckpointer, Checkpoint, Checkpointer, CheckpointerError, KeepLastNCheckpoints,
};
use burn::train::metric::store::EventStoreClient;
use burn::train::{Learner, LearnerModel, LearningCheckpointer};

struct Tap<R>(Sender<R>);

impl<R: Checkpoint> Checkpointer<R> for Tap<R> {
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

pub(super) fn of<M: LearnerModel>(
    learner: &Learner<M>,
    store: &EventStoreClient,
) -> Option<(OptimizerRecord, LrSchedulerRecord)> {
    let ((to_optimizer, optimizer), (to_scheduler, scheduler)) = (channel(), channel());
    LearningCheckpointer::new(
        AsyncCheckpointer::new(Tap(channel().0)),
        AsyncCheckpointer::new(Tap(to_optimizer)),
        AsyncCheckpointer::new(Tap(to_scheduler)),
        Box::new(KeepLastNCheckpoints::new(1)),
    )
    .checkpoint(learner, 1, store);
    optimizer.recv().ok().zip(scheduler.recv().ok())
}
