//! What a transport offers if ranks can join its job after the start.

use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use serde::{Deserialize, Serialize};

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
pub(crate) trait Door: Send + Sync + RefUnwindSafe {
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
