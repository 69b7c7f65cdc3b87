//! Language models, as Hugging Face's `transformers` computes them.

mod attention;
mod generation;
mod gpt2;
mod llama;

use std::path::Path;

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::DType;
use burn_compress::LinearPrecision::Int8Rotated;
use burn_compress::twins::{LayerError, Plan, load_frozen};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use self::attention::Cache;
use self::generation::Generation;
use self::gpt2::{Gpt2, Gpt2Config};
use self::llama::{Llama, LlamaConfig};
use super::pretrained::{self, Layout, ids_on, read_config};

/// A prompt goes through the model in pieces of so many tokens, whose states stay in the CPU's cache.
const PIECE: usize = 192;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    F32,
    Int8,
    Int4,
}

impl Precision {
    fn plan(self, int4_plan: &Plan) -> Plan {
        match self {
            Self::F32 => Plan::new(None),
            Self::Int8 => Plan::new(Int8Rotated),
            Self::Int4 => int4_plan.clone(),
        }
    }
}

#[derive(Deserialize)]
struct Config {
    #[serde(flatten)]
    family: Family,
    vocab_size: usize,
}

#[derive(Deserialize)]
#[serde(tag = "model_type", rename_all = "lowercase")]
enum Family {
    Llama(LlamaConfig),
    Gpt2(Gpt2Config),
}

/// Where a model's weights come from.
#[derive(Clone, Copy)]
pub enum Weights<'a> {
    Folder(Precision),
    /// A file of [`Model::save`].
    Frozen(&'a Path),
}

impl Weights<'_> {
    fn fill<M: Module>(
        self,
        mut model: M,
        folder: &Path,
        layout: &Layout,
        int4_plan: &Plan,
    ) -> Result<M> {
        match self {
            Self::Folder(precision) => {
                pretrained::load(model, folder, layout, &precision.plan(int4_plan))
            }
            Self::Frozen(file) => Ok(load_frozen(&mut model, file).map(|()| model)?),
        }
    }
}

#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant, reason = "there is only one")]
enum Network {
    Llama(Llama),
    Gpt2(Gpt2),
}

pub struct Model {
    network: Network,
    int4_plan: Plan,
    device: Device,
    is_rounded: bool,
    pub vocabulary: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    pub generation: Generation,
}

impl Model {
    pub fn load(folder: &Path, weights: Weights, device: &Device) -> Result<Self> {
        let config: Config = read_config(folder, &["llama", "gpt2"])?;
        let generation = Generation::read(folder)?;
        let vocabulary = config.vocab_size;
        let int4_plan = match &config.family {
            Family::Llama(config) => config.int4_plan(),
            Family::Gpt2(_) => gpt2::int4_plan(),
        };
        let (network, context) = match config.family {
            Family::Llama(config) => {
                let model = weights.fill(
                    config.init(vocabulary, device)?,
                    folder,
                    &config.layout(),
                    &int4_plan,
                )?;
                (Network::Llama(model), config.max_position_embeddings)
            }
            Family::Gpt2(config) => {
                let model = weights.fill(
                    config.init(vocabulary, device)?,
                    folder,
                    &gpt2::LAYOUT,
                    &int4_plan,
                )?;
                (Network::Gpt2(model), config.n_positions)
            }
        };
        Ok(Self {
            network,
            int4_plan,
            device: device.clone(),
            is_rounded: !matches!(weights, Weights::Folder(Precision::F32)),
            vocabulary,
            context,
            generation,
        })
    }

    pub fn save(&self, file: &Path) -> Result<()> {
        Ok(match self.network.clone() {
            Network::Llama(model) => model.save_file(file),
            Network::Gpt2(model) => model.save_file(file),
        }?)
    }

    pub fn weight_bytes(&self) -> usize {
        pretrained::weight_bytes(&self.network)
    }

    /// For so many tokens. Beside rounded weights, half floats add next to nothing to the error.
    pub fn cache(&self, capacity: usize) -> Cache {
        Cache::new(
            capacity,
            self.is_rounded && self.device.supports_dtype(DType::F16),
        )
    }

    /// Adds `ids` to `cache`. Returns a row of logits for each of the `last` of them.
    pub fn logits(&self, ids: &[u32], last: usize, cache: &mut Cache) -> Tensor<2> {
        self.network.logits(ids_on(ids, &self.device), last, cache)
    }

    /// What `precision` would do to each layer of this float model.
    pub fn errors(&self, precision: Precision, ids: &[u32]) -> Result<Vec<LayerError>> {
        let plan = precision.plan(&self.int4_plan);
        let (len, ids) = (ids.len(), ids_on(ids, &self.device));
        Ok(plan.errors(&self.network, |network| {
            network.logits(ids, len, &mut self.cache(len))
        })?)
    }
}

impl Network {
    fn logits(&self, ids: Tensor<2, Int>, last: usize, cache: &mut Cache) -> Tensor<2> {
        let (len, mut kept) = (ids.dims()[1], Vec::new());
        for first in (0..len).step_by(PIECE) {
            let (end, wanted) = (len.min(first + PIECE), first.max(len - last));
            let ids = ids.clone().narrow(1, first, end - first);
            let states = match self {
                Self::Llama(model) => model.states(ids, cache),
                Self::Gpt2(model) => model.states(ids, cache),
            };
            kept.extend((wanted < end).then(|| states.narrow(1, wanted - first, end - wanted)));
        }
        let states = Tensor::cat(kept, 1).squeeze_dim(0);
        match self {
            Self::Llama(model) => model.logits(states),
            Self::Gpt2(model) => model.logits(states),
        }
    }
}
