//! Deals a loader's batches out to the ranks.
//!
//! A loader shows neither its dataset nor its order, and can only be cut into contiguous slices. Sorted
//! data would give each slice one class, and a sampler with a seed would give all the same items. So by
//! default every rank reads all of it, and drops what is not its own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use burn::data::dataloader::{DataLoader, DataLoaderIterator, MultiThreadDataLoader};
use burn::data::dataset::DatasetError;
use burn::tensor::Device;

use crate::Worker;

type Loader<B> = Arc<dyn DataLoader<B>>;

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
    own: Option<Loader<B>>,
    /// What lies before this rank's slice, and after it.
    others: [Option<Loader<B>>; 2],
    /// Known in advance only for a loader with threads, whose first batch may be its short one.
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
        let mut reader = Reader::new(&slice);
        let sizes: Vec<usize> = std::iter::from_fn(|| Some(reader.next().ok()??.items)).collect();
        if sizes.len() != 1 || len >= loader.num_items() {
            return sizes.into_iter().max().unwrap_or(1);
        }
        len *= 4;
    }
}

impl<B> Dealer<B> {
    pub fn new(loader: &Loader<B>, way: Way, device: &Device, worker: &Worker) -> Self {
        let (loader, items) = (loader.to_device(device), loader.num_items());
        let has_company = worker.size() > 1;
        let batch_size =
            (has_company && items > 0 && has_threads(&loader)).then(|| batch_size_of(&loader));
        let mut dealer = Self::of(Some(loader.clone()), way, worker);
        dealer.batch_size = batch_size;
        if let (Way::Slices, Some(size)) = (way, batch_size) {
            // In whole batches, so that only the last one is short, as on one device.
            let edge = |rank: usize| {
                items.min(size * (rank * items.div_ceil(size)).div_ceil(worker.size()))
            };
            let [start, end] = [worker.rank(), worker.rank() + 1].map(edge);
            let slice = |start, end| (start < end).then(|| loader.slice(start, end));
            (dealer.own, dealer.others) = (slice(start, end), [slice(0, start), slice(end, items)]);
        }
        dealer
    }

    /// As the epoch of a checkpoint of version 2 was dealt out.
    pub fn in_even_slices(loader: &Loader<B>, device: &Device, worker: &Worker) -> Self {
        let edge = |rank: usize| (rank * loader.num_items()).div_ceil(worker.size());
        let [start, end] = [worker.rank(), worker.rank() + 1].map(edge);
        // Even an empty one, since slicing moves the loader's generator on.
        let slice = loader.slice(start, end).to_device(device);
        Self::of((start < end).then_some(slice), Way::Slices, worker)
    }

    /// This rank takes all of `own`.
    pub fn of(own: Option<Loader<B>>, way: Way, worker: &Worker) -> Self {
        Self {
            way,
            own,
            others: [None, None],
            batch_size: None,
            has_dealt: false,
            rank: worker.rank(),
            ranks: worker.size(),
        }
    }

    /// Moves the shuffling on by an epoch that a run before this one has done.
    pub fn pass_over(&self) {
        drop(self.own.as_ref().map(|own| own.iter()));
    }

    pub fn deal(&mut self, epoch: usize) -> Hand<'_, B> {
        let [before, after] = &self.others;
        // A sampler must have made all of the last epoch's draws.
        let owed = after
            .as_ref()
            .filter(|_| std::mem::replace(&mut self.has_dealt, true));
        let stride = if self.way == Way::Turns {
            self.ranks
        } else {
            1
        };
        Hand {
            backlog: owed.into_iter().chain(before).map(Reader::new).collect(),
            own: self.own.as_ref().map(Reader::new),
            first: None,
            batch_size: self.batch_size,
            stride,
            // If the ranks' loaders differ by mistake, all of each is still used in time.
            turn: (self.rank + epoch - 1) % stride,
            passed: 0,
            to_skip: 0,
        }
    }
}

pub(super) struct Batch<B> {
    pub input: B,
    pub items: usize,
}

/// One pass over a loader. It starts at the first read, since a loader with threads reads ahead.
struct Reader<'a, B> {
    loader: &'a Loader<B>,
    source: Option<Box<dyn DataLoaderIterator<B> + 'a>>,
    items: usize,
}

impl<'a, B> Reader<'a, B> {
    fn new(loader: &'a Loader<B>) -> Self {
        Self {
            loader,
            source: None,
            items: 0,
        }
    }

    fn next(&mut self) -> Result<Option<Batch<B>>, DatasetError> {
        let source = self.source.get_or_insert_with(|| self.loader.iter());
        let Some(input) = source.next().transpose()? else {
            return Ok(None);
        };
        // A batch counts even if its loader tells no progress.
        let items = source
            .progress()
            .items_processed
            .saturating_sub(self.items)
            .max(1);
        self.items += items;
        Ok(Some(Batch { input, items }))
    }
}

/// One rank's batches of one epoch.
pub(super) struct Hand<'a, B> {
    /// To be read and dropped first.
    backlog: VecDeque<Reader<'a, B>>,
    own: Option<Reader<'a, B>>,
    /// The first batch, if it has been read for its size.
    first: Option<Batch<B>>,
    batch_size: Option<usize>,
    /// Of so many batches in a row, this rank takes the one at `turn`.
    stride: usize,
    turn: usize,
    /// The batches that it has taken from its loader, whether or not to keep.
    pub passed: usize,
    to_skip: usize,
}

impl<B> Hand<'_, B> {
    /// Zero if it has no batch.
    pub fn batch_size(&mut self) -> Result<usize, DatasetError> {
        if self.batch_size.is_none() {
            self.first = self.read()?;
        }
        let first = self.first.as_ref().map_or(0, |batch| batch.items);
        Ok(*self.batch_size.get_or_insert(first))
    }

    /// `batches` of all ranks together are done already.
    pub fn skip(&mut self, batches: usize, ranks: usize) {
        self.to_skip = batches * self.stride / ranks;
    }

    /// Drops what comes before this rank's first batch, for a while. Returns whether that is all.
    pub fn catch_up(&mut self) -> Result<bool, DatasetError> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            if let Some(reader) = self.backlog.front_mut() {
                if reader.next()?.is_none() {
                    self.backlog.pop_front();
                }
            } else if self.passed >= self.to_skip || self.pass()?.is_none() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// This rank's next batches, which are fewer only at the end.
    pub fn take(&mut self, count: usize) -> Result<Vec<Batch<B>>, DatasetError> {
        let mut batches = Vec::new();
        while batches.len() < count
            && let Some(batch) = self.pass()?
        {
            if (self.passed - 1).saturating_sub(self.to_skip) % self.stride == self.turn {
                batches.push(batch);
            }
        }
        Ok(batches)
    }

    fn pass(&mut self) -> Result<Option<Batch<B>>, DatasetError> {
        let batch = self
            .first
            .take()
            .map_or_else(|| self.read(), |first| Ok(Some(first)))?;
        self.passed += usize::from(batch.is_some());
        Ok(batch)
    }

    /// After its end or an error, a loader is not asked again.
    fn read(&mut self) -> Result<Option<Batch<B>>, DatasetError> {
        let batch = self.own.as_mut().map_or(Ok(None), Reader::next);
        self.own.take_if(|_| !matches!(batch, Ok(Some(_))));
        batch
    }
}
