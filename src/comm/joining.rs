//! A worker's side of coming late, and of letting others in.

use std::sync::atomic::Ordering;

use super::{Door, Terms};
use crate::{Error, Result, Worker};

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
