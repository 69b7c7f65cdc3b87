use burn::module::Module;
use burn::nn::{Dropout, LayerNorm, transformer};
use burn::tensor::{Bool, Tensor};

use super::attention::Keys;
use super::encoder::Residual;
use super::past::Past;
use super::{MultiHeadAttention, PositionWiseFeedForward, share_input};
use crate::ops::transformer::Masks;

/// The twin of [`transformer::TransformerDecoder`].
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "they are Burn's")]
#[non_exhaustive]
pub struct TransformerDecoder {
    pub layers: Vec<TransformerDecoderLayer>,
    pub d_model: usize,
    pub d_ff: usize,
    pub n_heads: usize,
    pub n_layers: usize,
    pub dropout: f64,
    pub norm_first: bool,
    pub quiet_softmax: bool,
}

twin_of!(transformer::TransformerDecoder => TransformerDecoder:
    d_model, d_ff, n_heads, n_layers, dropout, norm_first, quiet_softmax; each layers);

/// The twin of [`transformer::TransformerDecoderLayer`].
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "they are Burn's")]
#[non_exhaustive]
pub struct TransformerDecoderLayer {
    pub cross_attn: MultiHeadAttention,
    pub self_attn: MultiHeadAttention,
    pub pwff: PositionWiseFeedForward,
    pub norm_1: LayerNorm,
    pub norm_2: LayerNorm,
    pub norm_3: LayerNorm,
    pub dropout: Dropout,
    pub norm_first: bool,
}

twin_of!(transformer::TransformerDecoderLayer => TransformerDecoderLayer:
    cross_attn, self_attn, pwff, norm_1, norm_2, norm_3, dropout, norm_first => then with_siblings);

/// The twin of [`transformer::TransformerDecoderInput`], whose fields are private.
#[derive(Clone, Debug)]
pub struct TransformerDecoderInput {
    target: Tensor<3>,
    target_masks: Masks,
    memory: Tensor<3>,
    memory_masks: Masks,
}

impl TransformerDecoderInput {
    /// Each is `[batch, len, d_model]`.
    pub fn new(target: Tensor<3>, memory: Tensor<3>) -> Self {
        Self {
            target,
            target_masks: Masks::default(),
            memory,
            memory_masks: Masks::default(),
        }
    }

    /// Hides the target's positions where `mask` is true.
    #[must_use]
    pub fn target_mask_pad(mut self, mask: Tensor<2, Bool>) -> Self {
        self.target_masks.pad = Some(mask);
        self
    }

    /// Hides one position of the target from another where `mask` is true.
    #[must_use]
    pub fn target_mask_attn(mut self, mask: Tensor<3, Bool>) -> Self {
        self.target_masks.attn = Some(mask);
        self
    }

    /// Hides the memory's positions where `mask` is true.
    #[must_use]
    pub fn memory_mask_pad(mut self, mask: Tensor<2, Bool>) -> Self {
        self.memory_masks.pad = Some(mask);
        self
    }

    /// Hides a position of the memory from one of the target where `mask` is true.
    #[must_use]
    pub fn memory_mask_attn(mut self, mask: Tensor<3, Bool>) -> Self {
        self.memory_masks.attn = Some(mask);
        self
    }
}

/// What a [`TransformerDecoder`] keeps of earlier positions.
#[derive(Clone, Debug)]
pub struct TransformerDecoderAutoregressiveCache(Vec<TransformerDecoderLayerAutoregressiveCache>);

/// What a [`TransformerDecoderLayer`] keeps of earlier positions.
#[derive(Clone, Debug, Default)]
pub struct TransformerDecoderLayerAutoregressiveCache {
    target: Keys,
    memory: Keys,
    outputs: Past<3>,
}

impl TransformerDecoderLayerAutoregressiveCache {
    /// For a new sequence.
    pub fn empty() -> Self {
        Self::default()
    }
}

impl TransformerDecoder {
    /// As Burn's.
    pub fn forward(&self, input: TransformerDecoderInput) -> Tensor<3> {
        self.layers
            .iter()
            .fold(input, |input, layer| layer.forward(input))
            .target
    }

    /// Takes the whole target so far, and computes only the positions that `cache` lacks.
    pub fn forward_autoregressive_inference(
        &self,
        mut input: TransformerDecoderInput,
        cache: &mut TransformerDecoderAutoregressiveCache,
    ) -> Tensor<3> {
        assert_eq!(
            cache.0.len(),
            self.layers.len(),
            "the cache is of another decoder"
        );
        for (layer, cache) in self.layers.iter().zip(&mut cache.0) {
            input = layer.forward_autoregressive_inference(input, cache);
        }
        input.target
    }

    /// For a new sequence.
    pub fn new_autoregressive_cache(&self) -> TransformerDecoderAutoregressiveCache {
        TransformerDecoderAutoregressiveCache(vec![Default::default(); self.layers.len()])
    }
}

impl TransformerDecoderLayer {
    fn with_siblings(mut self) -> Self {
        let (own, cross) = (&mut self.self_attn, &mut self.cross_attn);
        share_input([&mut own.query, &mut own.key, &mut own.value]);
        share_input([&mut cross.key, &mut cross.value]);
        self
    }

    /// As Burn's.
    pub fn forward(&self, input: TransformerDecoderInput) -> TransformerDecoderInput {
        self.forward_autoregressive_inference(input, &mut Default::default())
    }

    /// Takes the whole target so far, and computes only the positions that `cache` lacks.
    pub fn forward_autoregressive_inference(
        &self,
        input: TransformerDecoderInput,
        cache: &mut TransformerDecoderLayerAutoregressiveCache,
    ) -> TransformerDecoderInput {
        let (x, seen) = (cache.outputs.unseen(input.target), cache.outputs.len());
        let residual = Residual {
            dropout: &self.dropout,
            is_norm_first: self.norm_first,
        };
        let x = residual.add(x, [&self.norm_3, &self.norm_1], |x| {
            self.self_attn.attend_to_past(
                x,
                &input.target_masks.for_queries_from(seen),
                &mut cache.target,
            )
        });
        let x = residual.add(x, [&self.norm_1, &self.norm_2], |x| {
            let masks = input.memory_masks.for_queries_from(seen);
            self.cross_attn
                .attend_to_memory(x, &input.memory, &masks, &mut cache.memory)
        });
        let x = residual.add(x, [&self.norm_2, &self.norm_3], |x| self.pwff.forward(x));
        TransformerDecoderInput {
            target: cache.outputs.append(x),
            ..input
        }
    }
}
