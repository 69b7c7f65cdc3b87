//! The loader that the user builds.

use std::fmt::{self, Debug};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use burn::data::dataloader::{BatchDataLoader, FixBatchStrategy, batcher::Batcher};
use burn::data::dataset::transform::{RngSource, SamplerDatasetOptions, SizeConfig};
use burn::data::dataset::{Dataset, DatasetError};
use burn::tensor::Device;
use rand::Rng;

use super::deal::Loader;
use super::order::{Order, Sampler};

/// Builds a [`DistributedLoader`], with the calls of Burn's `DataLoaderBuilder`.
pub struct DistributedLoaderBuilder<I, B> {
    batcher: Arc<dyn Batcher<I, B>>,
    batch_size: usize,
    shuffle: Option<u64>,
    num_workers: usize,
    sampler: Option<SamplerDatasetOptions>,
    has_random_items: bool,
}

/// A dataset with the way to batch it, for [`launch_on`](crate::CompressedLearner::launch_on).
///
/// The ranks share out each epoch's order, which is that of Burn's loader without workers. Each rank
/// loads only its own items.
pub struct DistributedLoader<B> {
    pub(super) data: Arc<dyn Data<B>>,
    pub(super) order: Order,
    pub(super) batch_size: usize,
    pub(super) num_workers: usize,
    pub(super) has_random_items: bool,
}

impl<I, B> DistributedLoaderBuilder<I, B>
where
    I: Send + Sync + Clone + Debug + 'static,
    B: Send + 'static,
{
    /// By default a batch has one item, and the items come in the dataset's order.
    pub fn new(batcher: impl Batcher<I, B> + 'static) -> Self {
        Self {
            batcher: Arc::new(batcher),
            batch_size: 1,
            shuffle: None,
            num_workers: 0,
            sampler: None,
            has_random_items: false,
        }
    }

    /// The items in a batch of this rank. The ranks may have different sizes.
    #[must_use]
    pub fn batch_size(mut self, batch_size: usize) -> Self {
        self.batch_size = batch_size;
        self
    }

    /// Shuffles each epoch anew. Ranks that share a dataset all use the seed of rank 0.
    #[must_use]
    pub fn shuffle(mut self, seed: u64) -> Self {
        self.shuffle = Some(seed);
        self
    }

    /// Loads ahead on so many threads. That changes neither the batches nor their order.
    #[must_use]
    pub fn num_workers(mut self, num_workers: usize) -> Self {
        self.num_workers = num_workers;
        self
    }

    /// Draws the items as `SamplerDataset::new(dataset, options)` would, once for all ranks. It needs no seed.
    #[must_use]
    pub fn sampler(mut self, options: impl Into<SamplerDatasetOptions>) -> Self {
        self.sampler = Some(options.into());
        self
    }

    /// Says that an index always means the same sample, though the item's `Debug` text varies, as under
    /// random augmentation. By default such a dataset is refused, since it looks like a `SamplerDataset`.
    #[must_use]
    pub fn random_items(mut self, has_random_items: bool) -> Self {
        self.has_random_items = has_random_items;
        self
    }

    /// Give every rank the same dataset, unless the learner is [`with_own_data`](crate::CompressedLearner::with_own_data).
    pub fn build(self, dataset: impl Dataset<I> + 'static) -> DistributedLoader<B> {
        let len = dataset.len();
        let sampler = self.sampler.map(|options| Sampler {
            size: match options.size_config {
                // Burn would panic, and `launch_on` refuses an empty epoch.
                SizeConfig::Ratio(ratio) if ratio.is_nan() || ratio < 0.0 => 0,
                size => size.resolve(len),
            },
            replaces: options.replace_samples,
            is_seeded: options.rng_source != RngSource::Default,
            seed: match options.rng_source {
                RngSource::Seed(seed) => seed,
                RngSource::Rng(mut generator) => generator.next_u64(),
                RngSource::Default => RandomState::new().hash_one(()),
            },
        });
        DistributedLoader {
            data: Arc::new(Batched(Arc::new(dataset), self.batcher)),
            order: Order {
                len,
                shuffle: self.shuffle,
                sampler,
            },
            batch_size: self.batch_size,
            num_workers: self.num_workers,
            has_random_items: self.has_random_items,
        }
    }
}

/// A dataset and its batcher, with the type of the items hidden.
pub(super) trait Data<B>: Send + Sync {
    fn batch(&self, indices: Vec<usize>, device: &Device) -> Result<B, DatasetError>;

    /// A checksum of an item's `Debug` text.
    fn checksum(&self, index: usize) -> Result<u32, DatasetError>;

    /// `SupervisedTraining::new` needs one of Burn's loaders, though nothing will read it.
    fn stand_in(&self, device: &Device) -> Loader<B>;
}

struct Batched<I, B>(Arc<dyn Dataset<I>>, Arc<dyn Batcher<I, B>>);

impl<I: Send + Sync + Clone + Debug + 'static, B: Send + 'static> Data<B> for Batched<I, B> {
    fn batch(&self, indices: Vec<usize>, device: &Device) -> Result<B, DatasetError> {
        Ok(self.1.batch(self.0.get_many(indices)?, device))
    }

    fn checksum(&self, index: usize) -> Result<u32, DatasetError> {
        let text = format!("{:?}", self.0.get(index)?);
        Ok(crc32fast::hash(text.as_bytes()))
    }

    fn stand_in(&self, device: &Device) -> Loader<B> {
        let (singly, device) = (Box::new(FixBatchStrategy::new(1)), device.clone());
        let (dataset, batcher) = (Arc::clone(&self.0), Arc::clone(&self.1));
        Arc::new(BatchDataLoader::new(singly, dataset, batcher, device, None))
    }
}

impl<B> Clone for DistributedLoader<B> {
    fn clone(&self) -> Self {
        Self {
            data: Arc::clone(&self.data),
            ..*self
        }
    }
}

impl<B> Debug for DistributedLoader<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (items, size) = (self.order.items(), self.batch_size);
        write!(f, "DistributedLoader({items} items in batches of {size})")
    }
}

impl<I, B> Debug for DistributedLoaderBuilder<I, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "DistributedLoaderBuilder(batches of {})",
            self.batch_size
        )
    }
}
