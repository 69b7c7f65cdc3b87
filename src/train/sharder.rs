//! Shares a loader's batches out among the ranks.
//!
//! A loader shows neither its dataset nor its order, and can only be cut into contiguous slices. Sorted
//! data would give each slice one class, and a sampler with a seed would give all the same items. So by
//! default every rank reads all of it, and drops what is not its own.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use burn::data::dataset::DatasetError;

use super::cursor::{Batch, Cursor, Loader};
use crate::Worker;
use crate::compat::has_threads;

/// How long a rank drops batches before the others hear from it, so that they meet no deadline.
const CATCH_UP_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sharding {
    /// The ranks take the batches in turn, so a step has those that one device would have next.
    RoundRobin,
    /// Each rank takes one slice. This suits a loader whose order differs from rank to rank.
    Slices,
    /// Each rank has a loader of its own.
    OwnData,
}

pub(super) struct Sharder<B> {
    pub sharding: Sharding,
    /// What lies before this rank's slice, that slice, and what lies after it.
    slices: [Option<Loader<B>>; 3],
    /// The batch size is measured in advance for slices, and for a loader whose first batch may be the short one.
    batch_size: Option<usize>,
    has_started: bool,
    rank: usize,
    ranks: usize,
}

/// Measures a loader's batch size, by reading ever longer slices until one has two batches.
fn batch_size_of<B>(loader: &Loader<B>) -> usize {
    let mut len = 16;
    loop {
        let slice = loader.slice(0, len.min(loader.num_items()));
        let mut cursor = Cursor::new(Some(&slice));
        let sizes: Vec<usize> = std::iter::from_fn(|| Some(cursor.next().ok()??.items)).collect();
        if sizes.len() != 1 || len >= loader.num_items() {
            return sizes.into_iter().max().unwrap_or(1);
        }
        len *= 4;
    }
}

fn slice_of<B>(loader: &Loader<B>, start: usize, end: usize) -> Option<Loader<B>> {
    (start < end).then(|| loader.slice(start, end))
}

impl<B> Sharder<B> {
    pub fn new(loader: &Loader<B>, sharding: Sharding, worker: &Worker) -> Self {
        let (mut sharder, items) = (Self::of_slice(None, worker), loader.num_items());
        let needs_size = worker.size() > 1
            && items > 0
            && (sharding == Sharding::Slices || has_threads(&**loader));
        (sharder.sharding, sharder.batch_size) =
            (sharding, needs_size.then(|| batch_size_of(loader)));
        if let (Sharding::Slices, Some(size)) = (sharding, sharder.batch_size) {
            // Slices hold whole batches, so that only the last batch is short, as on one device.
            let edge = |rank: usize| {
                items.min(size * (rank * items.div_ceil(size)).div_ceil(worker.size()))
            };
            let edges = [0, edge(worker.rank()), edge(worker.rank() + 1), items];
            sharder.slices = [0, 1, 2].map(|part| slice_of(loader, edges[part], edges[part + 1]));
        }
        sharder
    }

    /// Gives each rank an equal count of items. This needs no batch size, and a rank reads only its own slice.
    pub fn in_even_slices(
        loader: &Loader<B>,
        adapt: impl FnOnce(Loader<B>) -> Loader<B>,
        worker: &Worker,
    ) -> Self {
        let edge = |rank: usize| (rank * loader.num_items()).div_ceil(worker.size());
        let [start, end] = [worker.rank(), worker.rank() + 1].map(edge);
        // Even an empty slice is cut, since slicing moves the loader's generator on.
        let slice = adapt(loader.slice(start, end));
        Self::of_slice((start < end).then_some(slice), worker)
    }

    pub fn of_slice(own: Option<Loader<B>>, worker: &Worker) -> Self {
        Self {
            sharding: Sharding::Slices,
            slices: [None, own, None],
            batch_size: None,
            has_started: false,
            rank: worker.rank(),
            ranks: worker.size(),
        }
    }

    /// Moves the shuffling on by an epoch that an earlier run has done.
    pub fn skip_epoch(&self, whole: &Cursor<B>) {
        let own = if self.sharding == Sharding::Slices {
            self.slices[1].as_ref()
        } else {
            whole.loader
        };
        drop(own.map(|own| own.iter()));
    }

    /// Gives `work` this rank's batches of an epoch. `whole` reads the loader that this sharder was made for.
    pub fn with_shard<T>(
        &mut self,
        epoch: usize,
        whole: &mut Cursor<B>,
        work: impl FnOnce(EpochShard<B>) -> T,
    ) -> T {
        let [before, own, after] = self.slices.each_ref().map(Option::as_ref);
        // A sampler must have made all of the last epoch's draws.
        let owed = after.filter(|_| std::mem::replace(&mut self.has_started, true));
        if self.sharding == Sharding::Slices {
            let backlog = [owed, before].map(Cursor::new).into();
            return work(EpochShard {
                backlog,
                ..EpochShard::of(&mut Cursor::new(own), self.batch_size)
            });
        }
        whole.enter(epoch);
        let stride = if self.sharding == Sharding::RoundRobin {
            self.ranks
        } else {
            1
        };
        // If the ranks' loaders differ by mistake, all of each is still used in time.
        let turn = (self.rank + epoch - 1) % stride;
        work(EpochShard {
            stride,
            turn,
            ..EpochShard::of(whole, self.batch_size)
        })
    }

    /// The loader's batch size, or zero if this rank has no batch.
    pub fn batch_size(&self, epoch: usize, whole: &mut Cursor<B>) -> Result<usize, DatasetError> {
        whole.enter(epoch);
        self.batch_size.map_or_else(|| whole.batch_size(), Ok)
    }
}

/// One rank's batches of one epoch.
pub(super) struct EpochShard<'h, 'a, B> {
    /// Other ranks' slices, which are read and dropped first to keep a sampler in step.
    backlog: VecDeque<Cursor<'a, B>>,
    own: &'h mut Cursor<'a, B>,
    batch_size: Option<usize>,
    /// Of so many batches in a row, this rank takes the one at `turn`.
    stride: usize,
    turn: usize,
    to_skip: usize,
}

impl<'h, 'a, B> EpochShard<'h, 'a, B> {
    fn of(own: &'h mut Cursor<'a, B>, batch_size: Option<usize>) -> Self {
        Self {
            backlog: VecDeque::new(),
            own,
            batch_size,
            stride: 1,
            turn: 0,
            to_skip: 0,
        }
    }

    /// The loader's batch size, or zero if the shard has no batch.
    pub fn batch_size(&mut self) -> Result<usize, DatasetError> {
        self.batch_size.map_or_else(|| self.own.batch_size(), Ok)
    }

    /// How many batches have been read from the loader, those that were dropped included.
    pub fn passed(&self) -> usize {
        self.own.passed
    }

    /// Skips this rank's part of the `batches` that all ranks together have done already.
    pub fn skip(&mut self, batches: usize, ranks: usize) {
        self.to_skip = batches.saturating_mul(self.stride) / ranks;
    }

    /// Drops what comes before this rank's first batch, for a while. Returns whether it has got there.
    pub fn catch_up(&mut self) -> Result<bool, DatasetError> {
        let start = Instant::now();
        while start.elapsed() < CATCH_UP_INTERVAL {
            if let Some(other) = self.backlog.front_mut() {
                if other.next()?.is_none() {
                    self.backlog.pop_front();
                }
            } else if self.passed() >= self.to_skip || self.own.next()?.is_none() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// This rank's next batches, which are fewer only at the end.
    pub fn take(&mut self, count: usize) -> Result<Vec<Batch<B>>, DatasetError> {
        let mut batches = Vec::new();
        while batches.len() < count
            && let Some(batch) = self.own.next()?
        {
            if (self.passed() - 1).saturating_sub(self.to_skip) % self.stride == self.turn {
                batches.push(batch);
            }
        }
        Ok(batches)
    }
}
