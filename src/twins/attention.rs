use burn::module::Module;
use burn::nn::attention::{self, MhaOutput};
use burn::nn::{Dropout, Gelu};
use burn::tensor::{Bool, Tensor};

use super::Linear;
use super::past::Past;
use crate::layout::Scoring;
use crate::ops::SharedInput;
use crate::ops::transformer::{Attention, Masks};

/// The twin of [`attention::MultiHeadAttention`].
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "they are Burn's")]
#[non_exhaustive]
pub struct MultiHeadAttention {
    pub query: Linear,
    pub key: Linear,
    pub value: Linear,
    pub output: Linear,
    pub dropout: Dropout,
    pub activation: Gelu,
    pub d_model: usize,
    pub n_heads: usize,
    pub d_k: usize,
    pub min_float: f64,
    pub quiet_softmax: bool,
}

twin_of!(attention::MultiHeadAttention => MultiHeadAttention:
    query, key, value, output, dropout, activation, d_model, n_heads, d_k, min_float, quiet_softmax);

/// The twin of [`attention::MhaInput`], whose fields are private.
#[derive(Clone, Debug)]
pub struct MhaInput {
    query: Tensor<3>,
    /// `None` in self-attention.
    keys: Option<[Tensor<3>; 2]>,
    masks: Masks,
}

impl MhaInput {
    /// Each is `[batch, len, d_model]`.
    pub fn new(query: Tensor<3>, key: Tensor<3>, value: Tensor<3>) -> Self {
        Self {
            keys: Some([key, value]),
            ..Self::self_attn(query)
        }
    }

    /// One tensor as all three.
    pub fn self_attn(tensor: Tensor<3>) -> Self {
        Self {
            query: tensor,
            keys: None,
            masks: Masks::default(),
        }
    }

    /// The positions that `cache` lacks of the query, the key and the value.
    #[track_caller]
    fn unseen(&self, cache: &MhaCache) -> (SharedInput<3>, [SharedInput<3>; 2]) {
        let query = SharedInput::new(cache.queries.unseen(self.query.clone()));
        let keys = match (self.keys.clone(), cache.is_cross) {
            (None, false) => [query.clone(), query.clone()],
            (None, true) => both(self.query.clone()),
            (Some(keys), false) => keys.map(|all| SharedInput::new(cache.keys.keys.unseen(all))),
            (Some(keys), true) => keys.map(SharedInput::new),
        };
        (query, keys)
    }

    /// Hides the keys where `mask`, `[batch, keys]`, is true.
    #[must_use]
    pub fn mask_pad(mut self, mask: Tensor<2, Bool>) -> Self {
        self.masks.pad = Some(mask);
        self
    }

    /// Hides a key from a query where `mask`, `[batch, queries, keys]`, is true.
    #[must_use]
    pub fn mask_attn(mut self, mask: Tensor<3, Bool>) -> Self {
        self.masks.attn = Some(mask);
        self
    }
}

/// The twin of [`attention::MhaCache`].
#[derive(Clone, Debug)]
pub struct MhaCache {
    /// Whether the keys and values are the same in every call.
    is_cross: bool,
    queries: Past<4>,
    keys: Keys,
    contexts: Past<3>,
}

impl MhaCache {
    /// For self-attention.
    pub fn autoregressive() -> Self {
        Self {
            is_cross: false,
            queries: Past::default(),
            keys: Keys::default(),
            contexts: Past::default(),
        }
    }

    /// For attention to a memory that does not change.
    pub fn autoregressive_cross_attention() -> Self {
        Self {
            is_cross: true,
            ..Self::autoregressive()
        }
    }
}

/// Keys and values, split into heads.
#[derive(Clone, Debug, Default)]
pub(super) struct Keys {
    pub keys: Past<4>,
    pub values: Past<4>,
}

impl MultiHeadAttention {
    /// As Burn's.
    pub fn forward(&self, input: MhaInput) -> MhaOutput {
        self.forward_cache(input, &mut MhaCache::autoregressive())
    }

    /// Takes the whole sequence so far, and projects only the positions that `cache` lacks.
    pub fn forward_cache(&self, input: MhaInput, cache: &mut MhaCache) -> MhaOutput {
        let (query, keys) = input.unseen(cache);
        let queries = self.project(&self.query, &query);
        let keys = match cache.is_cross {
            true => self.fixed_keys(keys, &mut cache.keys),
            false => self.grown_keys(keys, &mut cache.keys),
        };
        let queries = cache.queries.append(queries);
        let (contexts, weights) = self.attention().with_weights(queries, keys, &input.masks);
        let contexts = self.output.forward(cache.contexts.unseen(contexts));
        MhaOutput {
            weights,
            context: cache.contexts.append(contexts),
        }
    }

    /// The context of [`forward`](Self::forward). It is faster, since it need not hold all the weights.
    pub fn forward_context(&self, input: MhaInput) -> Tensor<3> {
        let (query, keys) = input.unseen(&MhaCache::autoregressive());
        let keys = self.grown_keys(keys, &mut Keys::default());
        self.context(&query, keys, &input.masks)
    }

    /// Self-attention of `new` positions, to themselves and to `past`.
    pub(super) fn attend_to_past(
        &self,
        new: Tensor<3>,
        masks: &Masks,
        past: &mut Keys,
    ) -> Tensor<3> {
        let new = SharedInput::new(new);
        let keys = self.grown_keys([new.clone(), new.clone()], past);
        self.context(&new, keys, masks)
    }

    pub(super) fn attend_to_memory(
        &self,
        query: Tensor<3>,
        memory: &Tensor<3>,
        masks: &Masks,
        kept: &mut Keys,
    ) -> Tensor<3> {
        let keys = self.fixed_keys(both(memory.clone()), kept);
        self.context(&SharedInput::new(query), keys, masks)
    }

    fn context(&self, query: &SharedInput<3>, keys: [Tensor<4>; 2], masks: &Masks) -> Tensor<3> {
        let queries = self.project(&self.query, query);
        self.output
            .forward(self.attention().context(queries, keys, masks))
    }

    fn grown_keys(&self, [key, value]: [SharedInput<3>; 2], past: &mut Keys) -> [Tensor<4>; 2] {
        [
            past.keys.append(self.project(&self.key, &key)),
            past.values.append(self.project(&self.value, &value)),
        ]
    }

    fn fixed_keys(&self, [key, value]: [SharedInput<3>; 2], kept: &mut Keys) -> [Tensor<4>; 2] {
        [
            kept.keys.get_or(|| self.project(&self.key, &key)),
            kept.values.get_or(|| self.project(&self.value, &value)),
        ]
    }

    fn project(&self, layer: &Linear, input: &SharedInput<3>) -> Tensor<4> {
        into_heads(layer.0.forward_shared(input), self.n_heads)
    }

    fn attention(&self) -> Attention<'_> {
        attention_of(&self.dropout, self.min_float, self.quiet_softmax)
    }
}

/// One tensor as the key and the value.
fn both(tensor: Tensor<3>) -> [SharedInput<3>; 2] {
    let input = SharedInput::new(tensor);
    [input.clone(), input]
}

pub(super) fn attention_of(dropout: &Dropout, min_float: f64, is_quiet: bool) -> Attention<'_> {
    Attention {
        dropout: Some(dropout),
        scoring: Scoring {
            min_float,
            is_quiet,
            is_causal: false,
        },
    }
}

/// From `[batch, len, width]` to `[batch, heads, len, width / heads]`.
pub(super) fn into_heads(values: Tensor<3>, heads: usize) -> Tensor<4> {
    let [batch, len, width] = values.dims();
    values
        .reshape([batch, len, heads, width / heads])
        .swap_dims(1, 2)
}
