//! Batches from one of Burn's loaders. It hides its order, so a rank reads every batch and drops the others' ones.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use burn::data::dataset::DatasetError;
use burn::tensor::Device;

use super::deal::{Batch, Deal, Loader, Pass, Passed, Shard};
use crate::compat::device::catch_fault;

/// How long a rank drops batches before the others hear from it, so that they meet no deadline.
const CATCH_UP_INTERVAL: Duration = Duration::from_millis(500);

/// `race` opens so many passes at once, so many times.
const OPEN_PASSES: usize = 32;
const RACES: usize = 4;

pub(crate) struct Replayed<B> {
    loader: Loader<B>,
    passes: Cell<usize>,
    /// Each copy has its own generator, so the checks leave the shuffling of `loader` as it is on one device.
    pub for_agreement: Loader<B>,
    pub for_resume: Loader<B>,
}

/// One pass over `loader`.
pub(crate) fn batches_of<B>(
    loader: &Loader<B>,
) -> impl Iterator<Item = Result<Batch<B>, DatasetError>> {
    let (mut source, mut read) = (Some(loader.iter()), 0);
    std::iter::from_fn(move || {
        // Burn's loader would give the same error for ever, so only a batch puts it back.
        let mut open = source.take()?;
        Some(open.next()?.map(|input| {
            // A batch counts even if its loader tells no progress.
            let items = open.progress().items_processed.saturating_sub(read).max(1);
            (source, read) = (Some(open), read + items);
            Batch { input, items }
        }))
    })
}

/// `None` if the loader is the user's own, and has no true slices.
pub(crate) fn slice_of<B>(loader: &Loader<B>, range: Range<usize>) -> Option<Loader<B>> {
    let slice = catch_fault(|| loader.slice(range.start, range.end)).ok()?;
    (slice.num_items() == range.len()).then_some(slice)
}

/// The items of a full batch, if the loader has slices and more than one batch.
fn batch_size_of<B>(loader: &Loader<B>) -> Option<usize> {
    let mut len = 1;
    while len < loader.num_items() {
        len = loader.num_items().min(2 * len);
        let sizes = sizes_of(batches_of(&slice_of(loader, 0..len)?));
        if sizes.len() > 1 {
            return sizes.into_iter().max();
        }
    }
    None
}

fn sizes_of<B>(pass: impl Iterator<Item = Result<Batch<B>, DatasetError>>) -> Vec<usize> {
    pass.flatten().map(|batch| batch.items).collect()
}

/// Provokes workers to change their order. It calls `see` with the batch size and the first batch of
/// many passes over a full batch and a short one, or over three batches of one item.
///
/// The passes are open at once, so the worker with less to load gets ahead even on one core.
pub(crate) fn race<B>(loader: &Loader<B>, mut see: impl FnMut(usize, Batch<B>)) -> Option<()> {
    let size = batch_size_of(loader)?;
    let slice = slice_of(loader, 0..loader.num_items().min(3.max(size + 1)))?;
    for _ in 0..RACES {
        let passes = Vec::from_iter((0..OPEN_PASSES).map(|_| batches_of(&slice)));
        let firsts = passes.into_iter().filter_map(|mut pass| pass.next()?.ok());
        firsts.for_each(|first| see(size, first));
    }
    Some(())
}

impl<B> Replayed<B> {
    pub fn new(loader: &Loader<B>, device: &Device) -> Self {
        let plain = device.clone().without_autodiff();
        Self {
            loader: loader.to_device(device),
            passes: Cell::new(0),
            for_agreement: loader.to_device(&plain),
            for_resume: loader.to_device(&plain),
        }
    }

    pub(super) fn pass(&self, epoch: usize) -> ReplayedPass<'_, B> {
        // The shuffling moves on by the epochs that an earlier run has done.
        (self.passes.replace(epoch) + 1..epoch).for_each(|_| drop(self.loader.iter()));
        ReplayedPass {
            source: Box::new(batches_of(&self.loader)),
            peeked: VecDeque::new(),
            len: self.loader.num_items(),
            passed: Passed { place: 0, items: 0 },
            first_place: 0,
            places_per_batch: 0,
            batches_per_round: 1,
            turn: 0,
        }
    }
}

pub(super) struct ReplayedPass<'a, B> {
    source: Box<dyn Iterator<Item = Result<Batch<B>, DatasetError>> + 'a>,
    peeked: VecDeque<Batch<B>>,
    len: usize,
    passed: Passed,
    first_place: usize,
    places_per_batch: usize,
    /// Of so many batches in a row, this rank takes the one at `turn`.
    batches_per_round: usize,
    turn: usize,
}

impl<B> ReplayedPass<'_, B> {
    fn read(&mut self) -> Result<Option<Batch<B>>, DatasetError> {
        let batch = self.peeked.pop_front().map(Ok);
        let batch = batch.or_else(|| self.source.next()).transpose()?;
        if let Some(batch) = &batch {
            self.passed.place += self.places_per_batch;
            self.passed.items += batch.items;
        }
        Ok(batch)
    }
}

impl<B> Pass<B> for ReplayedPass<'_, B> {
    fn shard(&mut self) -> Result<Shard, DatasetError> {
        // With workers, the short batch can come first.
        self.peeked = self.source.by_ref().take(2).collect::<Result<_, _>>()?;
        Ok(Shard {
            items: self.len,
            batch_size: self.peeked.iter().map(|one| one.items).max().unwrap_or(0),
        })
    }

    fn start(&mut self, deal: &Deal, rank: usize, place: usize) {
        (self.places_per_batch, self.batches_per_round, self.turn) = match deal.has_own_data {
            true => (deal.joined(), 1, 0),
            false => (deal.shards[0].batch_size, deal.shards.len(), rank),
        };
        self.first_place = place;
    }

    fn catch_up(&mut self) -> Result<bool, DatasetError> {
        let start = Instant::now();
        while start.elapsed() < CATCH_UP_INTERVAL {
            if self.passed.place >= self.first_place || self.read()?.is_none() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn next(&mut self) -> Result<Option<Batch<B>>, DatasetError> {
        let mut own = None;
        for turn in 0..self.batches_per_round {
            own = self.read()?.filter(|_| turn == self.turn).or(own);
        }
        Ok(own)
    }

    fn passed(&self) -> Passed {
        self.passed
    }
}
