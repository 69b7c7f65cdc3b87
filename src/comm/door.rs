//! What a transport offers if ranks can join its job after the start.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Worker};

/// Checksums of what a newcomer must share with the job, before the job stops to let it in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub optimizer: u32,
    pub settings: u32,
    pub model: u32,
    /// Which kind of checkpoints the loop saves.
    pub store: u8,
}

#[cfg(feature = "iroh")]
impl Terms {
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        let parts = [
            (self.settings != other.settings, "the optimizer's settings"),
            (
                self.store != other.store,
                "whether or how they save checkpoints",
            ),
            (self.model != other.model, "the model's parameters"),
            (
                self.optimizer != other.optimizer,
                "how many optimizers they have made",
            ),
        ];
        parts
            .into_iter()
            .find_map(|(differs, name)| differs.then_some(name))
    }
}

/// With a door, [`Communicator::shrink`](crate::Communicator::shrink) also adds the callers, after the old ranks.
pub(crate) trait Door: Send + Sync {
    /// Without terms, this rank lets nobody in, and is not let in itself.
    fn set_terms(&self, terms: Option<Terms>);

    /// Once `stop_wish` is set, this rank no longer waits to be let in.
    fn heed(&self, stop_wish: Arc<AtomicBool>);

    /// Whether a rank waits to be let in on this one's terms.
    fn has_callers(&self) -> bool;

    /// Whether this rank came late, and is still alone.
    fn is_outside(&self) -> bool;

    /// Whether the job had started before this rank came.
    fn came_late(&self) -> bool;

    /// Whether this rank has been let in, and has not yet [settled in](Self::settle_in).
    fn is_newcomer(&self) -> bool;

    /// Notes that this rank has the job's state.
    fn settle_in(&self);
}

/// The door stays open for as long as this lives.
pub(crate) struct OpenDoor(Worker);

impl Drop for OpenDoor {
    fn drop(&mut self) {
        self.0.door().inspect(|door| door.set_terms(None));
    }
}

impl Worker {
    /// Whether this worker has come to a job that was already running, and has yet to be let in.
    ///
    /// Until then it is alone, as rank 0 of 1, and cannot step or save. A [`TrainingLoop`](crate::TrainingLoop) or a
    /// Learner gets it in, with the job's model, optimizer and progress. Only `run_iroh` has such workers.
    pub fn is_joining(&self) -> bool {
        self.door().is_some_and(Door::is_outside)
    }

    pub(crate) fn door(&self) -> Option<&dyn Door> {
        self.link.door.as_deref()
    }

    pub(crate) fn open_door(&self, terms: Terms) -> OpenDoor {
        self.door().inspect(|door| door.set_terms(Some(terms)));
        OpenDoor(self.clone())
    }

    pub(crate) fn came_late(&self) -> bool {
        self.door().is_some_and(Door::came_late)
    }

    pub(crate) fn is_newcomer(&self) -> bool {
        self.door().is_some_and(Door::is_newcomer)
    }

    /// Makes the next recovery look for the ranks anew, though no exchange has failed.
    pub(crate) fn interrupt(&self) {
        self.link.has_failed.store(true, Ordering::Relaxed);
    }

    /// A worker that is joining would train a copy of its own.
    pub(crate) fn refuse_outsider(&self) -> Result<()> {
        if !self.is_joining() {
            return Ok(());
        }
        Err(Error::launch(
            "the job had started before this rank came; to let ranks in later, train one optimizer in a `TrainingLoop` \
             with fault tolerance, or with a Learner's `launch_on` and `with_recovery(true)`",
        ))
    }
}
