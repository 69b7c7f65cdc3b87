//! Deals a loader's batches out to the ranks.
//!
//! A loader shows neither its dataset nor its order, and can only be cut into contiguous slices. Sorted
//! data would give each slice one class, and a sampler with a seed would give all the same items. So by
//! default every rank reads all of it, and drops what is not its own.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use burn::data::dataloader::MultiThreadDataLoader;
use burn::data::dataset::DatasetError;

use super::cursor::{Batch, Cursor, Loader};
use crate::Worker;

/// How long a rank drops batches before the others hear from it, so that they meet no deadline.
const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Way {
    /// The ranks take the batches in turn, so a step has those that one device would have next.
    Turns,
    /// Each takes one slice. It is for a loader whose order differs from rank to rank.
    Slices,
    /// Each has a loader of its own.
    Own,
}

pub(super) struct Dealer<B> {
    pub way: Way,
    /// What lies before this rank's slice, that slice, and what lies after it.
    slices: [Option<Loader<B>>; 3],
    /// Known in advance where slices need it, and where the first batch may be the short one.
    batch_size: Option<usize>,
    has_dealt: bool,
    rank: usize,
    ranks: usize,
}

/// Burn's loader with `num_workers`. The trait has no way to ask, and no other loader has its size.
pub(super) fn has_threads<B>(loader: &Loader<B>) -> bool {
    size_of_val(&**loader) == size_of::<MultiThreadDataLoader<(), ()>>()
}

/// Reads ever longer slices, until one has two batches.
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

impl<B> Dealer<B> {
    pub fn new(loader: &Loader<B>, way: Way, worker: &Worker) -> Self {
        let (mut dealer, items) = (Self::of_slice(None, worker), loader.num_items());
        let needs_size =
            worker.size() > 1 && items > 0 && (way == Way::Slices || has_threads(loader));
        (dealer.way, dealer.batch_size) = (way, needs_size.then(|| batch_size_of(loader)));
        if let (Way::Slices, Some(size)) = (way, dealer.batch_size) {
            // In whole batches, so that only the last one is short, as on one device.
            let edge = |rank: usize| {
                items.min(size * (rank * items.div_ceil(size)).div_ceil(worker.size()))
            };
            let edges = [0, edge(worker.rank()), edge(worker.rank() + 1), items];
            dealer.slices = [0, 1, 2].map(|part| slice_of(loader, edges[part], edges[part + 1]));
        }
        dealer
    }

    /// It needs no batch size, and reads only its own.
    pub fn in_even_slices(
        loader: &Loader<B>,
        adapt: impl FnOnce(Loader<B>) -> Loader<B>,
        worker: &Worker,
    ) -> Self {
        let edge = |rank: usize| (rank * loader.num_items()).div_ceil(worker.size());
        let [start, end] = [worker.rank(), worker.rank() + 1].map(edge);
        // Even an empty one, since slicing moves the loader's generator on.
        let slice = adapt(loader.slice(start, end));
        Self::of_slice((start < end).then_some(slice), worker)
    }

    pub fn of_slice(own: Option<Loader<B>>, worker: &Worker) -> Self {
        Self {
            way: Way::Slices,
            slices: [None, own, None],
            batch_size: None,
            has_dealt: false,
            rank: worker.rank(),
            ranks: worker.size(),
        }
    }

    /// Moves the shuffling on by an epoch that a run before this one has done.
    pub fn pass_over(&self, whole: &Cursor<B>) {
        let own = if self.way == Way::Slices {
            self.slices[1].as_ref()
        } else {
            whole.loader
        };
        drop(own.map(|own| own.iter()));
    }

    /// Gives `work` this rank's batches of an epoch. `whole` is over the loader that it was made for.
    pub fn deal<T>(
        &mut self,
        epoch: usize,
        whole: &mut Cursor<B>,
        work: impl FnOnce(Hand<B>) -> T,
    ) -> T {
        let [before, own, after] = self.slices.each_ref().map(Option::as_ref);
        // A sampler must have made all of the last epoch's draws.
        let owed = after.filter(|_| std::mem::replace(&mut self.has_dealt, true));
        if self.way == Way::Slices {
            let backlog = [owed, before].map(Cursor::new).into();
            return work(Hand {
                backlog,
                ..Hand::of(&mut Cursor::new(own), self.batch_size)
            });
        }
        whole.enter(epoch);
        let stride = if self.way == Way::Turns {
            self.ranks
        } else {
            1
        };
        // If the ranks' loaders differ by mistake, all of each is still used in time.
        let turn = (self.rank + epoch - 1) % stride;
        work(Hand {
            stride,
            turn,
            ..Hand::of(whole, self.batch_size)
        })
    }

    /// Zero if this rank has no batch.
    pub fn batch_size(&self, epoch: usize, whole: &mut Cursor<B>) -> Result<usize, DatasetError> {
        whole.enter(epoch);
        self.batch_size.map_or_else(|| whole.batch_size(), Ok)
    }
}

/// One rank's batches of one epoch.
pub(super) struct Hand<'h, 'a, B> {
    /// To be read and dropped first.
    backlog: VecDeque<Cursor<'a, B>>,
    own: &'h mut Cursor<'a, B>,
    batch_size: Option<usize>,
    /// Of so many batches in a row, this rank takes the one at `turn`.
    stride: usize,
    turn: usize,
    to_skip: usize,
}

impl<'h, 'a, B> Hand<'h, 'a, B> {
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

    /// Zero if it has no batch.
    pub fn batch_size(&mut self) -> Result<usize, DatasetError> {
        self.batch_size.map_or_else(|| self.own.batch_size(), Ok)
    }

    /// The batches that it has taken from its loader, whether or not to keep.
    pub fn passed(&self) -> usize {
        self.own.passed
    }

    /// `batches` of all ranks together are done already.
    pub fn skip(&mut self, batches: usize, ranks: usize) {
        self.to_skip = batches.saturating_mul(self.stride) / ranks;
    }

    /// Drops what comes before this rank's first batch, for a while. Returns whether that is all.
    pub fn catch_up(&mut self) -> Result<bool, DatasetError> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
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
