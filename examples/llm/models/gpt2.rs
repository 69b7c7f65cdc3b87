//! GPT-2.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use burn::module::ParamGroup;
use burn::nn::{EmbeddingConfig, LayerNorm, LayerNormConfig, LinearConfig};
use burn::prelude::*;
use burn_compress::LinearPrecision::{Int4Blocks, Int8Rotated};
use burn_compress::twins::{Embedding, Gelu, Linear, Plan};
use serde::Deserialize;

use super::attention::{Cache, into_heads};
use super::pretrained::Layout;

/// Its files have Burn's layout, so PyTorch's adapter is off, and the norms are renamed here.
pub const LAYOUT: Layout = Layout {
    renames: &[
        (r"^transformer\.", ""),
        (r"\.(attn|mlp)\.c_", ".${1}_"),
        (r"(ln_.)\.weight", "${1}.gamma"),
        (r"(ln_.)\.bias", "${1}.beta"),
    ],
    is_transposed: false,
    tied: Some("wte.weight"),
};

/// Unlike Llama's, its output layer stands 4 bits well.
pub fn int4_plan() -> Plan {
    Plan::new(Int4Blocks).with(ParamGroup::from_predicate("wpe"), Int8Rotated)
}

#[derive(Deserialize)]
pub struct Gpt2Config {
    n_embd: usize,
    n_inner: Option<usize>,
    n_head: NonZeroUsize,
    n_layer: usize,
    pub n_positions: usize,
    activation_function: String,
    layer_norm_epsilon: f64,
    scale_attn_weights: Option<bool>,
    scale_attn_by_inverse_layer_idx: Option<bool>,
    tie_word_embeddings: Option<bool>,
}

impl Gpt2Config {
    pub fn init(&self, vocabulary: usize, device: &Device) -> Result<Gpt2> {
        let (width, hidden) = (self.n_embd, self.n_inner.unwrap_or(4 * self.n_embd));
        let are_usual = [
            (
                "activation_function",
                self.activation_function == "gelu_new",
            ),
            ("scale_attn_weights", self.scale_attn_weights != Some(false)),
            (
                "scale_attn_by_inverse_layer_idx",
                self.scale_attn_by_inverse_layer_idx != Some(true),
            ),
            (
                "tie_word_embeddings",
                self.tie_word_embeddings != Some(false),
            ),
        ];
        for (setting, is_usual) in are_usual {
            ensure!(is_usual, "only GPT-2's own {setting} is supported");
        }
        ensure!(
            width.is_multiple_of(self.n_head.get()),
            "n_head does not divide n_embd"
        );
        let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).init(device).into();
        let norm = || {
            LayerNormConfig::new(width)
                .with_epsilon(self.layer_norm_epsilon)
                .init(device)
        };
        let layer = |_| Layer {
            ln_1: norm(),
            attn_attn: linear(width, 3 * width),
            attn_proj: linear(width, width),
            ln_2: norm(),
            mlp_fc: linear(width, hidden),
            mlp_proj: linear(hidden, width),
        };
        Ok(Gpt2 {
            wte: EmbeddingConfig::new(vocabulary, width).init(device).into(),
            wpe: EmbeddingConfig::new(self.n_positions, width)
                .init(device)
                .into(),
            h: (0..self.n_layer).map(layer).collect(),
            ln_f: norm(),
            heads: self.n_head.get(),
        })
    }
}

#[derive(Module, Debug)]
pub struct Gpt2 {
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Layer>,
    ln_f: LayerNorm,
    heads: usize,
}

#[derive(Module, Debug)]
struct Layer {
    ln_1: LayerNorm,
    attn_attn: Linear,
    attn_proj: Linear,
    ln_2: LayerNorm,
    mlp_fc: Linear,
    mlp_proj: Linear,
}

impl Gpt2 {
    pub fn states(&self, ids: Tensor<2, Int>, cache: &mut Cache) -> Tensor<3> {
        let (first, count) = (cache.len() as i64, ids.dims()[1] as i64);
        let positions = Tensor::arange(first..first + count, &ids.device());
        let mut x = self.wte.forward(ids) + self.wpe.forward(positions.unsqueeze());
        let gelu = Gelu::from(burn::nn::Gelu { approximate: true });
        for (layer, cache) in self.h.iter().zip(cache.layers(self.h.len())) {
            let all = layer.attn_attn.forward(layer.ln_1.forward(x.clone()));
            let all = into_heads(all, x.dims()[2] / self.heads);
            let [queries, keys, values] =
                [0, 1, 2].map(|part| all.clone().narrow(2, part * self.heads, self.heads));
            x = layer.attn_proj.forward(cache.attend(queries, keys, values)) + x;
            let hidden = gelu.after(&layer.mlp_fc, layer.ln_2.forward(x.clone()));
            x = layer.mlp_proj.forward(hidden) + x;
        }
        x
    }

    pub fn logits(&self, states: Tensor<2>) -> Tensor<2> {
        self.wte.logits(self.ln_f.forward(states))
    }
}
