//! BERT, which is Burn's `TransformerEncoder` under other names.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Result, ensure};
use burn::nn::transformer::TransformerEncoderConfig;
use burn::nn::{EmbeddingConfig, LayerNorm, LayerNormConfig};
use burn::prelude::*;
use burn_compress::twins::{Embedding, Plan, TransformerEncoder, TransformerEncoderInput};
use serde::Deserialize;

use super::pretrained::{self, Layout, ids_on, read_config};

const LAYOUT: Layout = Layout {
    renames: &[
        (r"^(bert\.)?(embeddings\.)?", ""),
        (r"^LayerNorm", "norm"),
        (r"\.layer\.", ".layers."),
        (r"attention\.self", "mha"),
        (r"attention\.output\.dense", "mha.output"),
        (r"attention\.output\.LayerNorm", "norm_1"),
        (r"intermediate\.dense", "pwff.linear_inner"),
        (r"output\.dense", "pwff.linear_outer"),
        (r"output\.LayerNorm", "norm_2"),
    ],
    is_transposed: true,
    tied: None,
};

#[derive(Deserialize)]
struct Config {
    hidden_act: String,
    position_embedding_type: Option<String>,
    vocab_size: usize,
    type_vocab_size: usize,
    max_position_embeddings: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: NonZeroUsize,
    num_hidden_layers: usize,
    layer_norm_eps: f64,
}

#[derive(Module, Debug)]
pub struct Bert {
    word_embeddings: Embedding,
    position_embeddings: Embedding,
    token_type_embeddings: Embedding,
    norm: LayerNorm,
    encoder: TransformerEncoder,
    pub vocabulary: usize,
    pub width: usize,
    /// The most tokens in a sentence.
    pub context: usize,
}

impl Bert {
    pub fn load(folder: &Path, plan: &Plan, device: &Device) -> Result<Self> {
        pretrained::load(Self::new(folder, device)?, folder, &LAYOUT, plan)
    }

    /// The folder's model, with no weights yet.
    pub fn new(folder: &Path, device: &Device) -> Result<Self> {
        let config: Config = read_config(folder, &["bert"])?;
        let positions = config
            .position_embedding_type
            .as_deref()
            .unwrap_or("absolute");
        let kind = [&config.hidden_act, positions];
        ensure!(
            kind == ["gelu", "absolute"],
            "hidden_act and position_embedding_type are {kind:?}, and not gelu and absolute"
        );
        let (width, heads) = (config.hidden_size, config.num_attention_heads.get());
        ensure!(
            width.is_multiple_of(heads),
            "num_attention_heads does not divide hidden_size"
        );
        let table = |rows| EmbeddingConfig::new(rows, width).init(device).into();
        let encoder = TransformerEncoderConfig::new(
            width,
            config.intermediate_size,
            heads,
            config.num_hidden_layers,
        );
        Ok(Self {
            word_embeddings: table(config.vocab_size),
            position_embeddings: table(config.max_position_embeddings),
            token_type_embeddings: table(config.type_vocab_size),
            norm: LayerNormConfig::new(width)
                .with_epsilon(config.layer_norm_eps)
                .init(device),
            encoder: encoder
                .with_dropout(0.0)
                .with_layer_norm_eps(config.layer_norm_eps)
                .init(device)
                .into(),
            vocabulary: config.vocab_size,
            width,
            context: config.max_position_embeddings,
        })
    }

    /// Maps `[sentences, tokens]` to a state for each token.
    pub fn states(&self, ids: Tensor<2, Int>, padding: Option<Tensor<2, Bool>>) -> Tensor<3> {
        let (device, [_, tokens]) = (&ids.device(), ids.dims());
        let positions = Tensor::arange(0..tokens as i64, device).unsqueeze();
        let x = self.word_embeddings.forward(ids)
            + self.position_embeddings.forward(positions)
            + self.token_type_embeddings.forward(ids_on(&[0], device));
        let input = TransformerEncoderInput::new(self.norm.forward(x));
        self.encoder.forward(
            padding
                .into_iter()
                .fold(input, TransformerEncoderInput::mask_pad),
        )
    }
}

/// Keeps the last token, which marks the end. Returns whether the sentence was too long.
pub fn cut_to(ids: &mut Vec<u32>, most: usize) -> bool {
    let len = ids.len();
    (len > most)
        .then(|| ids.drain(most.saturating_sub(1)..len - 1))
        .is_some()
}
