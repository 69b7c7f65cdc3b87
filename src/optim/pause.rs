//! The pauses between two steps, in which the library's loops let ranks in or change their paces.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use burn::module::Module;

use crate::comm::{Call, Description, Door, OpenDoor, Terms};
use crate::model::parameters;
use crate::{CommError, CompressedOptimizer, Error, Result};

pub(crate) const SIGNALLED: &str = "a signal has stopped this rank, and the others go on";

impl CompressedOptimizer {
    /// For a loop that [recovers](Self::recover) from every failed exchange. A newcomer would get the state of only
    /// this optimizer, so beside another the door stays shut.
    pub(crate) fn open_door(&self, model: &impl Module, store: u8) -> Option<OpenDoor> {
        let checksum = |lines: Description| crc32fast::hash(lines.0.join("\n").as_bytes());
        let terms = || Terms {
            optimizer: self.reducer.id(),
            store,
            settings: checksum(self.settings.describe("")),
            model: checksum(parameters::describe(&parameters::list(model))),
        };
        let door = self
            .worker
            .door()
            .filter(|_| !self.worker.has_several_optimizers())?;
        door.heed(Arc::clone(self.reducer.stop_wish()));
        Some(self.worker.open_door(terms()))
    }

    /// Fails as an exchange does if this rank came late, so that its loop's recovery gets it in.
    pub(crate) fn knock(&self, door: Option<&OpenDoor>) -> Result<()> {
        if door.is_none() || !self.worker.is_joining() {
            return self.worker.refuse_outsider();
        }
        self.worker.interrupt();
        Err(CommError::Admission.into())
    }

    /// Every rank calls it after each step. It returns true on all after the same step, soon after any `wants_pause`.
    /// If a rank waits to be let in, it fails as an exchange does, and the recovery lets that one in.
    pub(super) fn pause(&mut self, wants_pause: bool) -> Result<bool> {
        let has_callers = self.worker.door().is_some_and(Door::has_callers);
        // A lone rank may make no exchanges at all.
        let is_due = self.reducer.take_pause() || has_callers && self.worker.size() == 1;
        self.reducer
            .wish_pause(!is_due && (has_callers || wants_pause));
        if !is_due
            || !self
                .worker
                .metered()
                .all_gather(Call::Pause, Ok(has_callers))?
                .contains(&true)
        {
            return Ok(is_due);
        }
        self.end_exchanges()?;
        Err(CommError::Admission.into())
    }

    /// Collective, once the ranks [should stop](Self::should_stop). Where ranks come and go, one machine's shutdown
    /// must not end the job. So unless all have had a signal, those leave, and the others fail as an exchange does.
    /// Returns whether this rank has left.
    pub(crate) fn part_on_signal(&mut self, door: Option<&OpenDoor>) -> Result<bool> {
        let has_signal = self.reducer.stop_wish().load(Ordering::Relaxed);
        if door.is_none()
            || !self
                .worker
                .metered()
                .all_gather(Call::Pause, Ok(has_signal))?
                .contains(&false)
        {
            return Ok(false);
        }
        self.end_exchanges()?;
        if !has_signal {
            return Err(CommError::Admission.into());
        }
        self.worker.abort(&Error::launch(SIGNALLED));
        Ok(true)
    }

    /// Collective. Leaves nothing under way, so that the ranks can change with no loss.
    fn end_exchanges(&mut self) -> Result<()> {
        self.algorithm.finish_sum(&mut self.reducer, &self.worker)?;
        // The first rank to pass it fails the others' exchanges, of which only this one is left by then.
        drop(self.worker.metered().barrier());
        self.worker.interrupt();
        Ok(())
    }
}
