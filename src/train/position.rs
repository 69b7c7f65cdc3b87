//! How far a training has come. The Learner saves this as a checkpoint's progress.

use serde::{Deserialize, Serialize};

use super::data::{Deal, Order, Shard};
use super::probe::Fingerprint;
use crate::layout::Version;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Position {
    version: Version<4>,
    /// The epochs whose training is done.
    pub epochs: usize,
    /// Whether the last of those has yet to be validated.
    #[serde(default)]
    pub owes_validation: bool,
    /// How often the schedule moved in those epochs.
    pub steps: u64,
    /// For how many items the schedule moved once, or 0 if that is not known.
    #[serde(default)]
    pub stride: usize,
    /// The order of rank 0, if its loader is a `DistributedLoader`.
    #[serde(default)]
    pub order: Option<Order>,
    #[serde(default)]
    pub done: EpochProgress,
    /// Only in version 3: for how many ranks' batches the schedule moved once.
    #[serde(default, skip_serializing)]
    pub pace: usize,
    /// Only in version 2: the share of its slice that each rank has done of the next epoch.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub share_done: f64,
}

/// What the ranks have done of the next epoch.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct EpochProgress {
    pub place: usize,
    pub deal: Deal,
    /// How many ranks had no batch in the last step.
    pub idle_ranks: usize,
    /// For some ranks, the fingerprints of batches that Burn's loader gives in a new run.
    pub fingerprints: Vec<(usize, Vec<Fingerprint>)>,
    /// Only in version 3, in place of `place`.
    #[serde(skip_serializing_if = "is_zero")]
    pub batches: usize,
    #[serde(skip_serializing_if = "is_zero")]
    pub batch_size: usize,
}

fn is_zero<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Position {
    pub fn after(epochs: usize) -> Self {
        Self {
            epochs,
            ..Self::default()
        }
    }

    /// The epochs that are trained and validated.
    pub fn whole_epochs(&self) -> usize {
        self.epochs.saturating_sub(self.owes_validation.into())
    }

    /// The place in the next epoch, if a checkpoint of version 2 or 3 was saved within that.
    pub fn older_place(&self, deal: &Deal) -> Option<usize> {
        let (batches, size) = (self.done.batches, self.done.batch_size);
        let Shard { items, batch_size } = deal.shards[0];
        let rounds = if self.share_done > 0.0 {
            // Slices of shared data are no prefix of any order, so that epoch starts again.
            let items = (self.share_done * items as f64).round() as usize;
            items.div_ceil(batch_size.max(1)) * usize::from(deal.has_own_data)
        } else if deal.has_own_data {
            (batches > 0).then_some(batches / deal.shards.len())?
        } else {
            return (batches > 0).then_some(batches.saturating_mul(size));
        };
        Some(rounds.saturating_mul(deal.joined()))
    }
}
