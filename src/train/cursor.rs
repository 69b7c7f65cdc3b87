//! A place in one pass over a loader.

use std::sync::Arc;

use burn::data::dataloader::{DataLoader, DataLoaderIterator};
use burn::data::dataset::DatasetError;

pub(super) type Loader<B> = Arc<dyn DataLoader<B>>;

pub(super) struct Batch<B> {
    pub input: B,
    pub items: usize,
}

/// A loader never gives the same order twice, so a cursor must outlive a lost rank.
pub(super) struct Cursor<'a, B> {
    pub loader: Option<&'a Loader<B>>,
    epoch: usize,
    /// The iterator is made at the first read, since a loader with threads reads ahead.
    source: Option<Box<dyn DataLoaderIterator<B> + 'a>>,
    has_ended: bool,
    items: usize,
    /// The first batch, if it has been read for its size.
    peeked: Option<Batch<B>>,
    first_size: Option<usize>,
    /// How many batches the cursor has given.
    pub passed: usize,
}

impl<'a, B> Cursor<'a, B> {
    pub fn new(loader: Option<&'a Loader<B>>) -> Self {
        Self {
            loader,
            epoch: 0,
            source: None,
            has_ended: false,
            items: 0,
            peeked: None,
            first_size: None,
            passed: 0,
        }
    }

    /// Starts a new pass, unless the cursor is already in `epoch`.
    pub fn enter(&mut self, epoch: usize) {
        if self.epoch != epoch {
            *self = Self {
                epoch,
                ..Self::new(self.loader)
            };
        }
    }

    /// The items of the first batch, or zero.
    pub fn batch_size(&mut self) -> Result<usize, DatasetError> {
        if self.source.is_none() {
            self.peeked = self.read()?;
        }
        Ok(self.first_size.unwrap_or(0))
    }

    pub fn next(&mut self) -> Result<Option<Batch<B>>, DatasetError> {
        let batch = self
            .peeked
            .take()
            .map_or_else(|| self.read(), |first| Ok(Some(first)))?;
        self.passed += usize::from(batch.is_some());
        Ok(batch)
    }

    fn read(&mut self) -> Result<Option<Batch<B>>, DatasetError> {
        let Some(loader) = self.loader.filter(|_| !self.has_ended) else {
            return Ok(None);
        };
        let source = self.source.get_or_insert_with(|| loader.iter());
        let next = source.next();
        // Burn's loader would give the same error for ever.
        self.has_ended = !matches!(next, Some(Ok(_)));
        let Some(input) = next.transpose()? else {
            return Ok(None);
        };
        // A batch counts even if its loader tells no progress.
        let items = source
            .progress()
            .items_processed
            .saturating_sub(self.items)
            .max(1);
        self.items += items;
        self.first_size.get_or_insert(items);
        Ok(Some(Batch { input, items }))
    }
}
