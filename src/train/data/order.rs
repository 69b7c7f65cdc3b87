//! The order of the items in each epoch. Burn's own loader draws it, so it is that of one device.

use burn::data::dataloader::{DataLoaderBuilder, batcher::Batcher};
use burn::data::dataset::transform::{SamplerDataset, SamplerDatasetOptions};
use burn::data::dataset::{DatasetError, InMemDataset};
use burn::tensor::Device;
use serde::{Deserialize, Serialize};

use super::deal::Loader;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Order {
    /// The length of the dataset.
    pub len: usize,
    pub shuffle: Option<u64>,
    pub sampler: Option<Sampler>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Sampler {
    pub size: usize,
    pub replaces: bool,
    pub seed: u64,
    /// Whether the seed is the user's, and not a random one.
    pub is_seeded: bool,
}

struct Identity;

impl Batcher<usize, Vec<usize>> for Identity {
    fn batch(&self, indices: Vec<usize>, _: &Device) -> Vec<usize> {
        indices
    }
}

impl Order {
    /// The items of an epoch.
    pub fn items(&self) -> usize {
        let sampler = self.sampler.filter(|_| self.len > 0);
        sampler.map_or(self.len, |sampler| sampler.size)
    }

    /// Takes the sampler's seed from `other`, unless the user has set one.
    pub fn seeded_like(mut self, other: Option<Self>) -> Self {
        if let Some((own, other)) = self.sampler.as_mut().zip(other.and_then(|one| one.sampler))
            && !own.is_seeded
        {
            own.seed = other.seed;
        }
        self
    }

    /// A loader whose only batch in each pass has the indices of an epoch.
    fn loader(&self, device: &Device) -> Loader<Vec<usize>> {
        let mut builder = DataLoaderBuilder::new(Identity)
            .batch_size(self.items().max(1))
            .set_device(device.clone());
        if let Some(seed) = self.shuffle {
            builder = builder.shuffle(seed);
        }
        let indices = InMemDataset::new((0..self.len).collect());
        let loader = match self.sampler {
            Some(sampler) => {
                let options = SamplerDatasetOptions::default()
                    .with_replace_samples(sampler.replaces)
                    .with_fixed_size(self.items())
                    .with_seed(sampler.seed);
                builder.build(SamplerDataset::new(indices, options))
            }
            None => builder.build(indices),
        };
        // Burn's learner makes this call too, and it changes the shuffling.
        loader.to_device(device)
    }
}

/// Draws one epoch after another.
#[derive(Default)]
pub(super) struct Epochs {
    drawing: Option<(Order, Loader<Vec<usize>>)>,
    drawn: usize,
}

impl Epochs {
    pub fn indices(
        &mut self,
        order: Order,
        epoch: usize,
        device: &Device,
    ) -> Result<Vec<usize>, DatasetError> {
        if epoch <= self.drawn || self.drawing.as_ref().is_some_and(|old| old.0 != order) {
            *self = Self::default();
        }
        let (_, loader) = (self.drawing).get_or_insert_with(|| (order, order.loader(device)));
        let passes = (self.drawn..epoch).map(|_| loader.iter().next());
        self.drawn = epoch;
        // Every pass must run, to move the generators on.
        passes.fold(None, |_, pass| pass).unwrap_or(Ok(Vec::new()))
    }
}
