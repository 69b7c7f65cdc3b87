//! Language models, as Hugging Face's `transformers` computes them.

mod attention;
mod gpt2;
mod llama;

use std::path::Path;

use anyhow::Result;
use burn::prelude::*;
use burn_compress::LinearPrecision::Int8Rotated;
use burn_compress::twins::{LayerError, Plan};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub use self::attention::Cache;
use self::gpt2::{Gpt2, Gpt2Config};
use self::llama::{Llama, LlamaConfig};
use super::pretrained::{self, ids_on, read_config};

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
    eos_token_id: Option<Ids>,
}

#[derive(Deserialize)]
#[serde(tag = "model_type", rename_all = "lowercase")]
enum Family {
    Llama(LlamaConfig),
    Gpt2(Gpt2Config),
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "a token id must be a whole number, or a list of them"
)]
enum Ids {
    One(u32),
    Several(Vec<u32>),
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
    pub vocabulary: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    pub stop_tokens: Vec<u32>,
}

impl Model {
    pub fn load(folder: &Path, precision: Precision, device: &Device) -> Result<Self> {
        let config: Config = read_config(folder)?;
        let vocabulary = config.vocab_size;
        let int4_plan = match &config.family {
            Family::Llama(config) => config.int4_plan(),
            Family::Gpt2(_) => gpt2::int4_plan(),
        };
        let plan = &precision.plan(&int4_plan);
        let (network, context) = match config.family {
            Family::Llama(config) => {
                let model = pretrained::load(
                    config.init(vocabulary, device)?,
                    folder,
                    &llama::LAYOUT,
                    plan,
                )?;
                (Network::Llama(model), config.max_position_embeddings)
            }
            Family::Gpt2(config) => {
                let model = pretrained::load(
                    config.init(vocabulary, device)?,
                    folder,
                    &gpt2::LAYOUT,
                    plan,
                )?;
                (Network::Gpt2(model), config.n_positions)
            }
        };
        let stop_tokens = match config.eos_token_id {
            Some(Ids::One(id)) => vec![id],
            Some(Ids::Several(ids)) => ids,
            None => Vec::new(),
        };
        Ok(Self {
            network,
            int4_plan,
            device: device.clone(),
            vocabulary,
            context,
            stop_tokens,
        })
    }

    pub fn weight_bytes(&self) -> usize {
        pretrained::weight_bytes(&self.network)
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
            network.logits(ids, len, &mut Cache::new(len))
        })?)
    }
}

impl Network {
    fn logits(&self, ids: Tensor<2, Int>, last: usize, cache: &mut Cache) -> Tensor<2> {
        let len = ids.dims()[1];
        let logits = match self {
            Self::Llama(model) => {
                model.logits(model.states(ids, cache).narrow(0, len - last, last))
            }
            Self::Gpt2(model) => model.logits(model.states(ids, cache).narrow(0, len - last, last)),
        };
        cache.len += len;
        logits
    }
}
