//! Causal attention for one sequence, in which several heads may share their keys and values.

use burn::prelude::*;
use burn::tensor::activation::softmax;

/// The keys and values of the tokens so far.
pub struct Cache {
    /// For each layer, keys of `[heads, width, capacity]` and values of `[heads, capacity, width]`,
    /// which is how the products read them. They are written in place.
    layers: Vec<Option<[Tensor<3>; 2]>>,
    capacity: usize,
    pub len: usize,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Self {
            layers: Vec::new(),
            capacity,
            len: 0,
        }
    }

    /// What to add to the scores of `count` new tokens, so that none sees a later one.
    pub(super) fn mask(&self, count: usize, device: &Device) -> Option<Tensor<2>> {
        let hidden = || Tensor::full([count, self.len + count], -1e30, device);
        (count > 1).then(|| hidden().triu(self.len as i64 + 1))
    }

    /// Takes `[tokens, heads, width]` of new tokens, and returns `[tokens, heads * width]`.
    pub(super) fn attend(
        &mut self,
        layer: usize,
        [queries, keys, values]: [Tensor<3>; 3],
        mask: &Option<Tensor<2>>,
    ) -> Tensor<2> {
        let ([count, heads, width], shared) = (queries.dims(), keys.dims()[1]);
        let [keys, values] = self.extended(layer, [keys, values]);
        // The heads that share keys become more rows of one product.
        let queries = (queries / (width as f32).sqrt()).swap_dims(0, 1);
        let queries = queries.reshape([shared, heads / shared * count, width]);
        let mut scores = queries.matmul(keys);
        if let Some(mask) = mask {
            let shape = scores.shape();
            scores = (scores.reshape([heads, count, self.len + count]) + mask.clone().unsqueeze())
                .reshape(shape);
        }
        let mixed = softmax(scores, 2)
            .matmul(values)
            .reshape([heads, count, width]);
        mixed.swap_dims(0, 1).reshape([count, heads * width])
    }

    fn extended(&mut self, layer: usize, [keys, values]: [Tensor<3>; 2]) -> [Tensor<3>; 2] {
        let ([count, heads, width], device) = (keys.dims(), keys.device());
        self.layers.resize(self.layers.len().max(layer + 1), None);
        let empty = || {
            let shapes = [[heads, width, self.capacity], [heads, self.capacity, width]];
            shapes.map(|shape| Tensor::zeros(shape, &device))
        };
        let [old_keys, old_values] = self.layers[layer].take().unwrap_or_else(empty);
        let new = self.len..self.len + count;
        let keys = old_keys.slice_assign(s![.., .., new.clone()], keys.permute([1, 2, 0]));
        let values = old_values.slice_assign(s![.., new.clone(), ..], values.swap_dims(0, 1));
        self.layers[layer] = Some([keys.clone(), values.clone()]);
        [keys.narrow(2, 0, new.end), values.narrow(1, 0, new.end)]
    }
}

/// From `[tokens, heads * width]` to `[tokens, heads, width]`.
pub(super) fn into_heads(values: Tensor<2>, width: usize) -> Tensor<3> {
    let [tokens, len] = values.dims();
    values.reshape([tokens, len / width, width])
}
