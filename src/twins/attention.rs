use burn::module::Module;
use burn::nn::attention::{self, MhaOutput};
use burn::nn::{Dropout, Gelu};
use burn::tensor::activation::{quiet_softmax, softmax};
use burn::tensor::{Bool, Tensor};

use super::Linear;
use super::past::Past;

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
    key: Tensor<3>,
    value: Tensor<3>,
    masks: Masks,
}

impl MhaInput {
    /// Each is `[batch, len, d_model]`.
    pub fn new(query: Tensor<3>, key: Tensor<3>, value: Tensor<3>) -> Self {
        let masks = Masks::default();
        Self {
            query,
            key,
            value,
            masks,
        }
    }

    /// One tensor as all three.
    pub fn self_attn(tensor: Tensor<3>) -> Self {
        Self::new(tensor.clone(), tensor.clone(), tensor)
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

#[derive(Clone, Debug, Default)]
pub(super) struct Masks {
    pub pad: Option<Tensor<2, Bool>>,
    pub attn: Option<Tensor<3, Bool>>,
}

impl Masks {
    /// Returns the masks of the queries from `first` on.
    pub fn for_queries_from(&self, first: usize) -> Self {
        let rows = |mask: Tensor<3, Bool>| {
            match mask.dims()[1] {
                // A mask of one row serves all queries.
                1 => mask,
                queries => mask.narrow(1, first, queries - first),
            }
        };
        Self {
            pad: self.pad.clone(),
            attn: self.attn.clone().map(rows),
        }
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
        let queries = self.project(&self.query, cache.queries.unseen(input.query));
        let keys = match cache.is_cross {
            true => self.fixed_keys(input.key, input.value, &mut cache.keys),
            false => {
                let [key, value] = [input.key, input.value].map(|all| cache.keys.keys.unseen(all));
                self.grown_keys(key, value, &mut cache.keys)
            }
        };
        let all = self
            .scoring()
            .attend(cache.queries.append(queries), keys, &input.masks);
        let contexts = self.output.forward(cache.contexts.unseen(all.context));
        MhaOutput {
            weights: all.weights,
            context: cache.contexts.append(contexts),
        }
    }

    /// Self-attention of `new` positions, to themselves and to `past`.
    pub(super) fn attend_to_past(
        &self,
        new: Tensor<3>,
        masks: &Masks,
        past: &mut Keys,
    ) -> Tensor<3> {
        let keys = self.grown_keys(new.clone(), new.clone(), past);
        self.context(new, keys, masks)
    }

    pub(super) fn attend_to_memory(
        &self,
        query: Tensor<3>,
        memory: &Tensor<3>,
        masks: &Masks,
        kept: &mut Keys,
    ) -> Tensor<3> {
        self.context(
            query,
            self.fixed_keys(memory.clone(), memory.clone(), kept),
            masks,
        )
    }

    fn context(&self, query: Tensor<3>, keys: [Tensor<4>; 2], masks: &Masks) -> Tensor<3> {
        let attended = self
            .scoring()
            .attend(self.project(&self.query, query), keys, masks);
        self.output.forward(attended.context)
    }

    fn grown_keys(&self, key: Tensor<3>, value: Tensor<3>, past: &mut Keys) -> [Tensor<4>; 2] {
        [
            past.keys.append(self.project(&self.key, key)),
            past.values.append(self.project(&self.value, value)),
        ]
    }

    fn fixed_keys(&self, key: Tensor<3>, value: Tensor<3>, kept: &mut Keys) -> [Tensor<4>; 2] {
        [
            kept.keys.get_or(|| self.project(&self.key, key)),
            kept.values.get_or(|| self.project(&self.value, value)),
        ]
    }

    fn project(&self, layer: &Linear, input: Tensor<3>) -> Tensor<4> {
        into_heads(layer.forward(input), self.n_heads)
    }

    fn scoring(&self) -> Scoring<'_> {
        Scoring {
            dropout: &self.dropout,
            min_float: self.min_float,
            is_quiet: self.quiet_softmax,
        }
    }
}

/// From `[batch, len, width]` to `[batch, heads, len, width / heads]`.
pub(super) fn into_heads(values: Tensor<3>, heads: usize) -> Tensor<4> {
    let [batch, len, width] = values.dims();
    values
        .reshape([batch, len, heads, width / heads])
        .swap_dims(1, 2)
}

pub(super) struct Scoring<'a> {
    pub dropout: &'a Dropout,
    pub min_float: f64,
    pub is_quiet: bool,
}

impl Scoring<'_> {
    /// The returned context has its heads joined, and has yet to pass the output layer.
    #[track_caller]
    pub fn attend(
        &self,
        queries: Tensor<4>,
        [keys, values]: [Tensor<4>; 2],
        masks: &Masks,
    ) -> MhaOutput {
        let [batch, heads, len, width] = queries.dims();
        assert!(
            keys.dims() == values.dims() && keys.dims()[0] == batch,
            "attention: queries {:?}, keys {:?} and values {:?} do not fit",
            queries.dims(),
            keys.dims(),
            values.dims(),
        );
        let mut scores = queries.matmul(keys.transpose()) / (width as f32).sqrt();
        let pad = masks.pad.clone().map(|mask| mask.unsqueeze_dim(1));
        for mask in pad.into_iter().chain(masks.attn.clone()) {
            scores = scores.mask_fill(mask.unsqueeze_dim(1), self.min_float);
        }
        let weights = self.dropout.forward(match self.is_quiet {
            true => quiet_softmax(scores, 3),
            false => softmax(scores, 3),
        });
        let context = weights.clone().matmul(values).swap_dims(1, 2);
        let context = context.reshape([batch, len, heads * width]);
        MhaOutput { weights, context }
    }
}
