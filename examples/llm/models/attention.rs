//! Causal attention for one sequence.

use burn::prelude::*;
use burn_compress::twins::KeyValueCache;

/// The keys and values of the tokens so far.
pub struct Cache {
    layers: Vec<KeyValueCache>,
    empty: KeyValueCache,
}

impl Cache {
    pub(super) fn new(capacity: usize, is_half: bool) -> Self {
        Self {
            layers: Vec::new(),
            empty: KeyValueCache::with_capacity(capacity).with_half_floats(is_half),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.layers.first().map_or(0, KeyValueCache::len)
    }

    pub(super) fn layers(&mut self, count: usize) -> &mut [KeyValueCache] {
        self.layers.resize(count, self.empty.clone());
        &mut self.layers
    }
}

/// From `[1, tokens, heads * width]` to `[1, tokens, heads, width]`.
pub(super) fn into_heads(values: Tensor<3>, width: usize) -> Tensor<4> {
    let [batch, tokens, len] = values.dims();
    values.reshape([batch, tokens, len / width, width])
}
