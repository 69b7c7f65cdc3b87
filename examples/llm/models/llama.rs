//! Llama, and the models that share its shape, such as SmolLM2.

use std::f32::consts::TAU;
use std::num::NonZeroUsize;

use anyhow::{Result, bail, ensure};
use burn::module::ParamGroup;
use burn::nn::{EmbeddingConfig, LinearConfig, RmsNormConfig, SwiGluConfig};
use burn::prelude::*;
use burn_compress::LinearPrecision::{Int4Blocks, Int8Rotated};
use burn_compress::twins::{Embedding, Linear, Plan, RmsNorm, RotaryHalves, SwiGlu, share_input};
use serde::Deserialize;

use super::attention::{Cache, into_heads};
use super::pretrained::Layout;

const LAYOUT: Layout = Layout {
    renames: &[
        (r"^model\.|self_attn\.", ""),
        (r"mlp\.gate_proj", "gate.linear_inner"),
        (r"mlp\.up_proj", "gate.linear_outer"),
        (r"mlp\.", ""),
    ],
    is_transposed: true,
    tied: None,
};

#[derive(Deserialize)]
pub struct LlamaConfig {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: NonZeroUsize,
    num_key_value_heads: Option<NonZeroUsize>,
    head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    hidden_act: String,
    rms_norm_eps: f64,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
    /// `transformers` 5 writes this, with `rope_theta` inside it.
    rope_parameters: Option<RopeConfig>,
    /// The older name. It takes the place of the newer one whole.
    rope_scaling: Option<RopeConfig>,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    #[serde(default)]
    tie_word_embeddings: bool,
}

#[derive(Deserialize)]
struct RopeConfig {
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
    #[serde(flatten)]
    scaling: RopeScaling,
}

#[derive(Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
enum RopeScaling {
    Default,
    /// Slows the long waves by `factor`, and blends into the short ones.
    Llama3 {
        factor: f32,
        low_freq_factor: f32,
        high_freq_factor: f32,
        original_max_position_embeddings: f32,
    },
}

impl LlamaConfig {
    pub fn layout(&self) -> Layout {
        Layout {
            tied: self.tie_word_embeddings.then_some("embed_tokens.weight"),
            ..LAYOUT
        }
    }

    fn rope(&self) -> Option<&RopeConfig> {
        self.rope_scaling.as_ref().or(self.rope_parameters.as_ref())
    }

    /// What loses most for the bytes that it saves stays at 8 bits.
    pub fn int4_plan(&self) -> Plan {
        let last = format!("layers.{}.", self.num_hidden_layers.saturating_sub(1));
        let (gate, down) = (last.clone() + "gate", last + "down_proj");
        let sensitive = vec!["embed_tokens", "lm_head", "k_proj", &gate, &down];
        Plan::new(Int4Blocks).with(ParamGroup::from_any_predicates(sensitive), Int8Rotated)
    }

    pub fn init(&self, vocabulary: usize, device: &Device) -> Result<Llama> {
        let (width, heads) = (self.hidden_size, self.num_attention_heads.get());
        let shared_heads = self.num_key_value_heads.map_or(heads, NonZeroUsize::get);
        let head_width = self.head_dim.unwrap_or(width / heads);
        if self.hidden_act != "silu" {
            bail!(
                "hidden_act is {}, and only silu is supported",
                self.hidden_act
            );
        }
        ensure!(
            heads.is_multiple_of(shared_heads) && head_width > 0 && head_width.is_multiple_of(2),
            "{heads} heads of width {head_width} cannot share {shared_heads} heads of keys"
        );
        ensure!(self.rms_norm_eps > 0.0, "rms_norm_eps must be above zero");
        let turned = self.rope().and_then(|rope| rope.partial_rotary_factor);
        ensure!(
            turned.or(self.partial_rotary_factor).unwrap_or(1.0) == 1.0,
            "only a partial_rotary_factor of 1 is supported"
        );
        let linear = |inputs, outputs, bias| {
            LinearConfig::new(inputs, outputs)
                .with_bias(bias)
                .init(device)
                .into()
        };
        let norm = || {
            RmsNormConfig::new(width)
                .with_epsilon(self.rms_norm_eps)
                .init(device)
                .into()
        };
        let layer = || Layer {
            input_layernorm: norm(),
            q_proj: linear(width, heads * head_width, self.attention_bias),
            k_proj: linear(width, shared_heads * head_width, self.attention_bias),
            v_proj: linear(width, shared_heads * head_width, self.attention_bias),
            o_proj: linear(heads * head_width, width, self.attention_bias),
            post_attention_layernorm: norm(),
            gate: SwiGluConfig::new(width, self.intermediate_size)
                .with_bias(self.mlp_bias)
                .init(device)
                .into(),
            down_proj: linear(self.intermediate_size, width, self.mlp_bias),
        };
        let mut layers = Vec::from_iter((0..self.num_hidden_layers).map(|_| layer()));
        for layer in &mut layers {
            share_input([&mut layer.q_proj, &mut layer.k_proj, &mut layer.v_proj]);
        }
        Ok(Llama {
            embed_tokens: EmbeddingConfig::new(vocabulary, width).init(device).into(),
            layers,
            norm: norm(),
            lm_head: (!self.tie_word_embeddings).then(|| linear(width, vocabulary, false)),
            frequencies: self.frequencies(head_width),
        })
    }

    fn frequencies(&self, head_width: usize) -> Vec<f32> {
        let rope = self.rope();
        let theta = rope
            .and_then(|rope| rope.rope_theta)
            .or(self.rope_theta)
            .unwrap_or(10_000.0);
        let plain =
            (0..head_width / 2).map(|pair| theta.powf(-2.0 * pair as f32 / head_width as f32));
        let scaled = |frequency: f32| match rope.map(|rope| &rope.scaling) {
            Some(&RopeScaling::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_max_position_embeddings: trained_len,
            }) => {
                let kept = ((trained_len * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
            _ => frequency,
        };
        plain.map(scaled).collect()
    }
}

#[derive(Module, Debug)]
pub struct Llama {
    embed_tokens: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    lm_head: Option<Linear>,
    #[module(skip)]
    frequencies: Vec<f32>,
}

#[derive(Module, Debug)]
struct Layer {
    input_layernorm: RmsNorm,
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    post_attention_layernorm: RmsNorm,
    gate: SwiGlu,
    down_proj: Linear,
}

impl Llama {
    pub fn states(&self, ids: Tensor<2, Int>, cache: &mut Cache) -> Tensor<3> {
        let (positions, width) = (
            cache.len()..cache.len() + ids.dims()[1],
            2 * self.frequencies.len(),
        );
        let rotary = RotaryHalves::new(&self.frequencies, positions, &ids.device());
        let mut x = self.embed_tokens.forward(ids);
        for (layer, cache) in self.layers.iter().zip(cache.layers(self.layers.len())) {
            let input = layer.input_layernorm.forward(x.clone());
            let projected =
                Linear::forward_all([&layer.q_proj, &layer.k_proj, &layer.v_proj], input);
            let [queries, keys, values] = projected.map(|all| into_heads(all, width));
            let context = cache.attend(rotary.apply(queries), rotary.apply(keys), values);
            x = layer.o_proj.forward(context) + x;
            let hidden = layer
                .gate
                .forward(layer.post_attention_layernorm.forward(x.clone()));
            x = layer.down_proj.forward(hidden) + x;
        }
        x
    }

    pub fn logits(&self, states: Tensor<2>) -> Tensor<2> {
        let states = self.norm.forward(states);
        match &self.lm_head {
            Some(head) => head.forward(states),
            None => self.embed_tokens.logits(states),
        }
    }
}
