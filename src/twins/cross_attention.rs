use burn::module::Module;
use burn::nn::attention::CrossAttentionConfig;
use burn::nn::{Dropout, DropoutConfig, Initializer, LinearConfig};
use burn::tensor::{Bool, Device, Tensor};

use super::attention::{Keys, attention_of, into_heads};
use super::{Linear, share_input};
use crate::ops::SharedInput;
use crate::ops::transformer::Masks;

/// The twin of Burn's [`CrossAttention`](burn::nn::attention::CrossAttention).
///
/// That one's fields are private, so this one is made from the settings. To convert, call
/// `load_record(float.into_record())` on it.
#[derive(Module, Debug)]
pub struct CrossAttention {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    dropout: Dropout,
    n_heads: usize,
    n_heads_kv: usize,
    min_float: f64,
    quiet_softmax: bool,
}

/// The twin of Burn's [`CrossAttentionCache`](burn::nn::attention::CrossAttentionCache).
#[derive(Clone, Debug, Default)]
pub struct CrossAttentionCache(Keys);

impl CrossAttentionCache {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }
}

impl CrossAttention {
    /// With the weights that Burn would draw.
    ///
    /// # Panics
    ///
    /// If `n_heads` is not a multiple of `n_heads_kv`.
    #[track_caller]
    pub fn new(config: &CrossAttentionConfig, device: &Device) -> Self {
        let (n_heads, n_heads_kv) = (config.n_heads, config.n_heads_kv);
        assert!(
            n_heads.is_multiple_of(n_heads_kv),
            "CrossAttention: {n_heads} heads cannot share {n_heads_kv} heads of keys"
        );
        let layer = |inputs, outputs| {
            let (gain, fan_out_only) = ((config.d_head as f64).sqrt().recip(), false);
            let initializer = Initializer::KaimingUniform { gain, fan_out_only };
            LinearConfig::new(inputs, outputs)
                .with_initializer(initializer)
                .init(device)
                .into()
        };
        let [width, shared_width] = [n_heads, n_heads_kv].map(|heads| heads * config.d_head);
        let [mut key, mut value] = [(); 2].map(|()| layer(config.d_context, shared_width));
        share_input([&mut key, &mut value]);
        Self {
            query: layer(config.d_model, width),
            key,
            value,
            output: layer(width, config.d_model),
            dropout: DropoutConfig::new(config.dropout).init(),
            n_heads,
            n_heads_kv,
            min_float: config.min_float,
            quiet_softmax: config.quiet_softmax,
        }
    }

    /// As Burn's.
    pub fn forward(
        &self,
        query: Tensor<3>,
        context: Tensor<3>,
        mask: Option<Tensor<2, Bool>>,
    ) -> Tensor<3> {
        self.forward_cache(query, context, mask, &mut CrossAttentionCache::new())
    }

    /// Projects `context` only in the first call.
    pub fn forward_cache(
        &self,
        query: Tensor<3>,
        context: Tensor<3>,
        mask: Option<Tensor<2, Bool>>,
        cache: &mut CrossAttentionCache,
    ) -> Tensor<3> {
        let context = SharedInput::new(context);
        let project =
            |layer: &Linear| into_heads(layer.0.forward_shared(&context), self.n_heads_kv);
        let keys = [
            cache.0.keys.get_or(|| project(&self.key)),
            cache.0.values.get_or(|| project(&self.value)),
        ];
        let attention = attention_of(&self.dropout, self.min_float, self.quiet_softmax);
        let queries = into_heads(self.query.forward(query), self.n_heads);
        let masks = Masks {
            pad: mask,
            attn: None,
        };
        self.output
            .forward(attention.context(queries, keys, &masks))
    }
}
