//! How the ranks share an epoch. In each round they take one batch each, and those are the joined batch.

use std::sync::Arc;

use burn::data::dataloader::DataLoader;
use burn::data::dataset::DatasetError;
use serde::{Deserialize, Serialize};

pub(crate) type Loader<B> = Arc<dyn DataLoader<B>>;

pub(crate) struct Batch<B> {
    pub input: B,
    pub items: usize,
}

/// What one rank's loader holds. A stream has zero items.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Shard {
    pub items: usize,
    pub batch_size: usize,
}

/// A place in an epoch is a count of all ranks' items, as if every batch so far had been full.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Deal {
    pub shards: Vec<Shard>,
    pub has_own_data: bool,
}

/// How far a rank has read.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Passed {
    pub place: usize,
    pub items: usize,
}

/// One rank's pass over the data of one epoch. It ends at its first error.
pub(crate) trait Pass<B> {
    fn shard(&mut self) -> Result<Shard, DatasetError>;

    /// Says which batches are those of `rank`, from `place` on.
    fn start(&mut self, deal: &Deal, rank: usize, place: usize);

    /// From the next round on, a slow rank sits out some steps of so many `rounds`. Returns false if this
    /// data cannot be dealt so.
    fn pace(&mut self, _paces: Vec<usize>, _rounds: usize) -> bool {
        false
    }

    /// Works towards that place for a while. Returns whether it has got there.
    fn catch_up(&mut self) -> Result<bool, DatasetError> {
        Ok(true)
    }

    /// This rank's batch of the next round.
    fn next(&mut self) -> Result<Option<Batch<B>>, DatasetError>;

    fn passed(&self) -> Passed;

    /// This rank's batches of so many rounds.
    fn take(&mut self, rounds: usize) -> Result<Vec<Batch<B>>, DatasetError> {
        (0..rounds).map_while(|_| self.next().transpose()).collect()
    }
}

impl Deal {
    /// The items of the batches that the ranks before `rank` take in a round.
    pub fn offset(&self, rank: usize) -> usize {
        let sizes = self.shards[..rank].iter().map(|shard| shard.batch_size);
        sizes.fold(0, usize::saturating_add)
    }

    /// Whether ranks can take each other's items. With unequal batches, a small one could grow manyfold.
    pub fn is_even(&self) -> bool {
        let is_alike = |shard: &Shard| shard.batch_size == self.shards[0].batch_size;
        !self.has_own_data && self.shards.iter().all(is_alike)
    }

    /// The size of the joined batch.
    pub fn joined(&self) -> usize {
        self.offset(self.shards.len()).max(1)
    }

    /// The items of an epoch, or zero for a stream.
    pub fn items(&self) -> usize {
        let counted = if self.has_own_data { usize::MAX } else { 1 };
        let shards = self.shards.iter().take(counted);
        shards.map(|shard| shard.items).sum()
    }

    /// For each rank, in how many rounds from `place` on it has a batch.
    pub fn rounds_left(&self, place: usize) -> impl Iterator<Item = usize> {
        let joined = self.joined();
        let mut first = place;
        self.shards.iter().map(move |shard| {
            if self.has_own_data {
                let rounds = shard.items.div_ceil(shard.batch_size.max(1));
                return rounds.saturating_sub(place / joined);
            }
            let left = shard.items.saturating_sub(first);
            first = first.saturating_add(shard.batch_size);
            left.div_ceil(joined)
        })
    }

    /// The place at which an epoch ends, or zero for a stream.
    pub fn end(&self) -> usize {
        match self.has_own_data {
            true => (self.rounds_left(0).max().unwrap_or(0)).saturating_mul(self.joined()),
            false => self.items(),
        }
    }
}
