//! Batches from a [`DistributedLoader`]. The order is known, so a rank can load any of them directly.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use burn::data::dataset::DatasetError;
use burn::tensor::Device;

use super::builder::DistributedLoader;
use super::deal::{Batch, Deal, Loader, Pass, Passed, Shard};
use super::order::{Epochs, Order};
use super::pool::{Pool, guarded};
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
            next: 0,
            stride: 0,
            loading: VecDeque::new(),
            place: 0,
            joined: 0,
            end: 0,
        }
    }
}

pub(super) struct IndexedPass<'a, B> {
    source: &'a Indexed<B>,
    epoch: usize,
    indices: Vec<usize>,
    /// Where in `indices` the next batch to load starts, and how far the one after it is.
    next: usize,
    stride: usize,
    loading: VecDeque<Receiver<Result<Batch<B>, DatasetError>>>,
    place: usize,
    joined: usize,
    end: usize,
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
        let size = self.source.loader.batch_size;
        (self.place, self.joined, self.end) = (place, deal.joined(), deal.end());
        (self.next, self.stride) = match deal.has_own_data {
            true => (place / self.joined * size, size),
            false => (place.saturating_add(deal.offset(rank)), self.joined),
        };
    }

    fn next(&mut self) -> Result<Option<Batch<B>>, DatasetError> {
        let Indexed { loader, pool, .. } = self.source;
        while self.loading.len() <= 2 * loader.num_workers && self.next < self.indices.len() {
            let own = self.indices[self.next..].iter().take(loader.batch_size);
            let (indices, items) = (own.clone().copied().collect(), own.len());
            let (data, device) = (Arc::clone(&loader.data), self.source.device.clone());
            let load = move || guarded(|| data.batch(indices, &device));
            (self.loading).push_back(pool.run(move || load().map(|input| Batch { input, items })));
            self.next = self.next.saturating_add(self.stride);
        }
        self.place = self.place.saturating_add(self.joined);
        let receive = |batch: Receiver<_>| batch.recv().map_err(DatasetError::new)?;
        let batch = self.loading.pop_front().map(receive).transpose();
        batch.inspect_err(|_| (self.indices, self.loading) = Default::default())
    }

    fn passed(&self) -> Passed {
        Passed {
            place: self.place.min(self.end),
            items: 0,
        }
    }
}
