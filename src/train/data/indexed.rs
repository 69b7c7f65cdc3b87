//! Batches from a [`DistributedLoader`]. The order is known, so a rank can load any of them directly.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use burn::data::dataset::DatasetError;
use burn::tensor::Device;

use super::builder::DistributedLoader;
use super::deal::{Batch, Deal, Loader, Pass, Passed, Shard};
use super::order::{Epochs, Order};
use super::pool::{Pool, guarded};
use crate::comm::{FULL_PACE, paced_share};
use crate::{Error, Result};

/// So many items stand for a dataset in the checks.
const CHECKED_ITEMS: usize = 32;

pub(crate) struct Indexed<B> {
    loader: DistributedLoader<B>,
    pub order: Order,
    device: Device,
    epochs: RefCell<Epochs>,
    pool: Pool,
}

impl<B> DistributedLoader<B> {
    pub(crate) fn stand_in(&self, device: &Device) -> Loader<B> {
        self.data.stand_in(device)
    }
}

impl<B> Indexed<B> {
    pub fn new(loader: DistributedLoader<B>, device: Device) -> Result<Self> {
        if loader.batch_size == 0 {
            return Err(Error::setting("batch size", "it must be at least 1"));
        }
        let refuse = |error| Error::launch(format!("cannot start a loader's workers: {error}"));
        Ok(Self {
            pool: Pool::start(loader.num_workers).map_err(refuse)?,
            order: loader.order,
            loader,
            device,
            epochs: RefCell::default(),
        })
    }

    /// The checksums of items from all over the dataset, or `None` if a second read gives other items.
    pub fn checksums(&self) -> Result<Option<Vec<u32>>, DatasetError> {
        let len = self.loader.order.len;
        if self.loader.has_random_items || len == 0 {
            return Ok(Some(Vec::new()));
        }
        let checksum =
            |number| (self.loader.data).checksum(number * (len - 1) / (CHECKED_ITEMS - 1));
        let read = || guarded(|| (0..CHECKED_ITEMS).map(checksum).collect());
        let (first, second): (Vec<u32>, Vec<u32>) = (read()?, read()?);
        Ok((first == second).then_some(first))
    }

    pub(super) fn pass(&self, epoch: usize) -> IndexedPass<'_, B> {
        IndexedPass {
            source: self,
            epoch,
            indices: Vec::new(),
            deal: Deal::default(),
            rank: 0,
            paces: None,
            place: 0,
            loading: VecDeque::new(),
        }
    }
}

pub(super) struct IndexedPass<'a, B> {
    source: &'a Indexed<B>,
    epoch: usize,
    indices: Vec<usize>,
    deal: Deal,
    rank: usize,
    /// If any rank is slow: each one's pace, and the rounds in a step.
    paces: Option<(Vec<usize>, usize)>,
    place: usize,
    /// One for each round from `place` on, which is `None` if this rank has no batch in it.
    loading: VecDeque<Option<Loading<B>>>,
}

type Loading<B> = Receiver<Result<Batch<B>, DatasetError>>;

impl<B: Send + 'static> IndexedPass<'_, B> {
    /// Where in `indices` this rank's batch is, in the round that starts at `place`.
    fn share_at(&self, place: usize) -> Range<usize> {
        let (size, joined) = (self.source.loader.batch_size, self.deal.joined());
        let (first, own) = match &self.paces {
            Some((paces, rounds)) => {
                let len = joined.min(self.indices.len().saturating_sub(place));
                // The count goes on through the epochs, or short ones could leave a rank no turn at all.
                let steps = self.indices.len().div_ceil(joined).div_ceil(*rounds);
                let step = self.epoch * steps + place / joined / rounds;
                (place, paced_share(paces, self.rank, step, len))
            }
            None if self.deal.has_own_data => (place / joined * size, 0..size),
            None => (place.saturating_add(self.deal.offset(self.rank)), 0..size),
        };
        let edge = |at: usize| first.saturating_add(at).min(self.indices.len());
        edge(own.start)..edge(own.end)
    }

    fn load(&self, place: usize) -> Option<Loading<B>> {
        let Indexed { loader, pool, .. } = self.source;
        let indices = self.indices[self.share_at(place)].to_vec();
        let items = Some(indices.len()).filter(|&items| items > 0)?;
        let (data, device) = (Arc::clone(&loader.data), self.source.device.clone());
        let load = move || guarded(|| data.batch(indices, &device));
        Some(pool.run(move || load().map(|input| Batch { input, items })))
    }
}

impl<B: Send + 'static> Pass<B> for IndexedPass<'_, B> {
    fn shard(&mut self) -> Result<Shard, DatasetError> {
        let Indexed { order, device, .. } = self.source;
        self.indices = (self.source.epochs.borrow_mut()).indices(*order, self.epoch, device)?;
        Ok(Shard {
            items: self.indices.len(),
            batch_size: self.source.loader.batch_size,
        })
    }

    fn start(&mut self, deal: &Deal, rank: usize, place: usize) {
        (self.deal, self.rank, self.place) = (deal.clone(), rank, place);
    }

    fn pace(&mut self, paces: Vec<usize>, rounds: usize) -> bool {
        if self.deal.is_even() {
            let has_slow_rank = paces.iter().any(|&pace| pace < FULL_PACE);
            self.paces = has_slow_rank.then_some((paces, rounds));
            self.loading.clear();
        }
        self.deal.is_even()
    }

    fn next(&mut self) -> Result<Option<Batch<B>>, DatasetError> {
        let joined = self.deal.joined();
        while self.loading.len() <= 2 * self.source.loader.num_workers {
            let ahead = joined.saturating_mul(self.loading.len());
            let loading = self.load(self.place.saturating_add(ahead));
            self.loading.push_back(loading);
        }
        self.place = self.place.saturating_add(joined);
        let receive = |batch: Loading<B>| batch.recv().map_err(DatasetError::new)?;
        let batch = self.loading.pop_front().flatten().map(receive).transpose();
        batch.inspect_err(|_| (self.indices, self.loading) = Default::default())
    }

    /// A rank that sits out a step must still pass all its rounds.
    fn take(&mut self, rounds: usize) -> Result<Vec<Batch<B>>, DatasetError> {
        let left = self.deal.end().saturating_sub(self.place);
        let rounds = rounds.min(left.div_ceil(self.deal.joined()));
        (0..rounds)
            .filter_map(|_| self.next().transpose())
            .collect()
    }

    fn passed(&self) -> Passed {
        Passed {
            place: self.place.min(self.deal.end()),
            items: 0,
        }
    }
}
