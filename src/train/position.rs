//! How far a training has come. The Learner saves this as a checkpoint's progress.

use serde::{Deserialize, Serialize};

use crate::layout::Version;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Position {
    version: Version<3>,
    pub epochs: usize,
    /// How often the schedule moved in those epochs. Version 2 counts the next epoch's moves too.
    pub steps: u64,
    /// Only in version 2: the share of its slice that each rank has done of the next epoch.
    #[serde(default)]
    pub share_done: f64,
    /// For how many ranks' batches the schedule moved once, or 0 if that is not known.
    #[serde(default)]
    pub pace: usize,
    #[serde(default)]
    pub done: EpochProgress,
}

/// What the ranks have done of the next epoch.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct EpochProgress {
    /// The batches of all ranks together, as if none had run out.
    pub batches: usize,
    pub batch_size: usize,
}

impl Position {
    pub fn after(epochs: usize) -> Self {
        Self {
            epochs,
            ..Self::default()
        }
    }

    /// Whether a version 2 checkpoint was saved within an epoch, which it had cut into slices.
    pub fn is_in_slices(&self) -> bool {
        self.share_done > 0.0
    }
}

impl EpochProgress {
    /// How many batches of that size hold as many items.
    pub fn in_batches_of(self, batch_size: usize) -> usize {
        self.batches.saturating_mul(self.batch_size) / batch_size.max(1)
    }
}
