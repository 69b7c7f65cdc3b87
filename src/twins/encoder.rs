use burn::module::Module;
use burn::nn::activation::Activation;
use burn::nn::{Dropout, LayerNorm, transformer};
use burn::tensor::{Bool, Tensor};

use super::attention::Keys;
use super::past::Past;
use super::{MultiHeadAttention, PositionWiseFeedForward, share_input};
use crate::ops::transformer::{Masks, in_groups_of_sequences};

/// The twin of [`transformer::TransformerEncoder`].
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "they are Burn's")]
#[non_exhaustive]
pub struct TransformerEncoder {
    pub layers: Vec<TransformerEncoderLayer>,
    pub d_model: usize,
    pub d_ff: usize,
    pub n_heads: usize,
    pub n_layers: usize,
    pub dropout: f64,
    pub norm_first: bool,
    pub quiet_softmax: bool,
}

twin_of!(transformer::TransformerEncoder => TransformerEncoder:
    d_model, d_ff, n_heads, n_layers, dropout, norm_first, quiet_softmax; each layers);

/// The twin of [`transformer::TransformerEncoderLayer`].
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "they are Burn's")]
#[non_exhaustive]
pub struct TransformerEncoderLayer {
    pub mha: MultiHeadAttention,
    pub pwff: PositionWiseFeedForward,
    pub norm_1: LayerNorm,
    pub norm_2: LayerNorm,
    pub dropout: Dropout,
    pub norm_first: bool,
}

twin_of!(transformer::TransformerEncoderLayer => TransformerEncoderLayer:
    mha, pwff, norm_1, norm_2, dropout, norm_first => then with_siblings);

/// The twin of [`transformer::TransformerEncoderInput`], whose fields are private.
#[derive(Clone, Debug)]
pub struct TransformerEncoderInput {
    tensor: Tensor<3>,
    masks: Masks,
}

impl TransformerEncoderInput {
    /// `tensor` is `[batch, len, d_model]`.
    pub fn new(tensor: Tensor<3>) -> Self {
        let masks = Masks::default();
        Self { tensor, masks }
    }

    /// Hides the positions where `mask` is true.
    #[must_use]
    pub fn mask_pad(mut self, mask: Tensor<2, Bool>) -> Self {
        self.masks.pad = Some(mask);
        self
    }

    /// Hides one position from another where `mask` is true.
    #[must_use]
    pub fn mask_attn(mut self, mask: Tensor<3, Bool>) -> Self {
        self.masks.attn = Some(mask);
        self
    }
}

/// What a [`TransformerEncoder`] keeps of earlier positions.
#[derive(Clone, Debug)]
pub struct TransformerEncoderAutoregressiveCache(Vec<TransformerEncoderLayerAutoregressiveCache>);

/// What a [`TransformerEncoderLayer`] keeps of earlier positions.
#[derive(Clone, Debug, Default)]
pub struct TransformerEncoderLayerAutoregressiveCache {
    keys: Keys,
    outputs: Past<3>,
}

impl TransformerEncoderLayerAutoregressiveCache {
    /// For a new sequence.
    pub fn empty() -> Self {
        Self::default()
    }
}

impl TransformerEncoder {
    /// As Burn's.
    pub fn forward(&self, input: TransformerEncoderInput) -> Tensor<3> {
        let through_layers = |x, Masks { pad, attn }| {
            (self.layers.iter()).fold(x, |x, layer| layer.forward(x, pad.clone(), attn.clone()))
        };
        let are_frozen = self.layers.iter().all(TransformerEncoderLayer::is_frozen);
        in_groups_of_sequences(input.tensor, input.masks, are_frozen, through_layers)
    }

    /// Takes the whole sequence so far, and computes only the positions that `cache` lacks.
    pub fn forward_autoregressive_inference(
        &self,
        input: TransformerEncoderInput,
        cache: &mut TransformerEncoderAutoregressiveCache,
    ) -> Tensor<3> {
        assert_eq!(
            cache.0.len(),
            self.layers.len(),
            "the cache is of another encoder"
        );
        let Masks { pad, attn } = input.masks;
        self.layers
            .iter()
            .zip(&mut cache.0)
            .fold(input.tensor, |x, (layer, cache)| {
                layer.forward_autoregressive_inference(x, pad.clone(), attn.clone(), cache)
            })
    }

    /// For a new sequence.
    pub fn new_autoregressive_cache(&self) -> TransformerEncoderAutoregressiveCache {
        TransformerEncoderAutoregressiveCache(vec![Default::default(); self.layers.len()])
    }
}

impl TransformerEncoderLayer {
    fn with_siblings(mut self) -> Self {
        let own = &mut self.mha;
        share_input([&mut own.query, &mut own.key, &mut own.value]);
        self
    }

    /// As Burn's.
    pub fn forward(
        &self,
        input: Tensor<3>,
        mask_pad: Option<Tensor<2, Bool>>,
        mask_attn: Option<Tensor<3, Bool>>,
    ) -> Tensor<3> {
        self.forward_autoregressive_inference(input, mask_pad, mask_attn, &mut Default::default())
    }

    /// Takes the whole sequence so far, and computes only the positions that `cache` lacks.
    pub fn forward_autoregressive_inference(
        &self,
        input: Tensor<3>,
        mask_pad: Option<Tensor<2, Bool>>,
        mask_attn: Option<Tensor<3, Bool>>,
        cache: &mut TransformerEncoderLayerAutoregressiveCache,
    ) -> Tensor<3> {
        let x = cache.outputs.unseen(input);
        let masks = Masks {
            pad: mask_pad,
            attn: mask_attn,
        }
        .for_queries_from(cache.outputs.len());
        let residual = Residual {
            dropout: &self.dropout,
            is_norm_first: self.norm_first,
        };
        let x = residual.add(x, [&self.norm_2, &self.norm_1], |x| {
            self.mha.attend_to_past(x, &masks, &mut cache.keys)
        });
        let x = residual.add(x, [&self.norm_1, &self.norm_2], |x| self.pwff.forward(x));
        cache.outputs.append(x)
    }

    fn is_frozen(&self) -> bool {
        let (mha, pwff) = (&self.mha, &self.pwff);
        let layers = [
            &mha.query,
            &mha.key,
            &mha.value,
            &mha.output,
            &pwff.linear_inner,
            &pwff.linear_outer,
        ];
        layers.iter().all(|layer| layer.weight().is_none())
            && !matches!(pwff.activation, Activation::SwiGlu(_))
    }
}

pub(super) struct Residual<'a> {
    pub dropout: &'a Dropout,
    pub is_norm_first: bool,
}

impl Residual<'_> {
    /// Burn gives a branch one norm if norms come first, and another if they come after.
    pub fn add(
        &self,
        x: Tensor<3>,
        [first, after]: [&LayerNorm; 2],
        branch: impl FnOnce(Tensor<3>) -> Tensor<3>,
    ) -> Tensor<3> {
        match self.is_norm_first {
            true => self.dropout.forward(branch(first.forward(x.clone()))) + x,
            false => after.forward(self.dropout.forward(branch(x.clone())) + x),
        }
    }
}
