//! Finds the layers that share an input, so that they freeze together.

use std::collections::HashMap;
use std::hash::Hash;

use burn::module::ParamId;

use super::Linear;
use super::layer::{Form, Layers, Mode};
use crate::Result;
use crate::nn::Rounded;

/// A layer's place among those that share its input. A clone has the same.
#[derive(Clone, Copy, Debug)]
pub(super) struct Seat {
    pub group: ParamId,
    index: usize,
    count: usize,
}

/// Declares that `layers` always get the same input, as queries, keys and values do in self-attention.
///
/// Call it before a [`Plan`](super::Plan) freezes them. At the default precision they are then rounded as one wide layer
/// would be, so that [`Linear::forward_all`] rounds their input once. A layer that this would cost accuracy stays apart.
/// The twins do this for their own layers, but a lone [`MultiHeadAttention`](super::MultiHeadAttention) cannot know its use.
///
/// ```
/// use burn::nn::LinearConfig;
/// use burn::prelude::*;
/// use burn_compress::twins::{Linear, Plan, share_input};
///
/// let device = Device::default();
/// let mut layers = [32, 8, 8].map(|width| Linear::from(LinearConfig::new(64, width).init(&device)));
/// share_input(&mut layers);
/// Plan::default().freeze(&mut layers)?;
///
/// let [queries, keys, values] = Linear::forward_all(layers.each_ref(), Tensor::<2>::ones([5, 64], &device));
/// assert_eq!([queries.dims(), keys.dims(), values.dims()], [[5, 32], [5, 8], [5, 8]]);
/// # Ok::<(), burn_compress::Error>(())
/// ```
pub fn share_input<'a>(layers: impl IntoIterator<Item = &'a mut Linear>) {
    let layers = Vec::from_iter(layers);
    let (group, count) = (ParamId::new(), layers.len());
    for (index, layer) in layers.into_iter().enumerate() {
        layer.0.seat = Some(Seat {
            group,
            index,
            count,
        });
    }
}

/// What the layers of each group have brought so far, in a walk over a model.
pub(super) struct Gathering<Key, T>(HashMap<Key, Vec<Option<T>>>);

impl<Key: Copy + Eq + Hash, T> Gathering<Key, T> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    /// The last of a group gets what all have brought.
    pub fn arrive(&mut self, key: Key, seat: Seat, brought: T) -> Option<Vec<T>> {
        // A seat that is taken shows a group of which a layer has been replaced, and which will never be whole.
        let open = self
            .0
            .remove(&key)
            .filter(|seats| seats[seat.index].is_none());
        let mut seats = open.unwrap_or_else(|| (0..seat.count).map(|_| None).collect());
        seats[seat.index] = Some(brought);
        if seats.iter().all(Option::is_some) {
            return seats.into_iter().collect();
        }
        self.0.insert(key, seats);
        None
    }
}

/// Rounds each group's integer layers that still have their floats.
pub(super) fn round_together(layers: &Layers) -> Result<()> {
    let mut gathering = Gathering::new();
    for (_, layer) in layers {
        let Some(seat) = layer.seat else { continue };
        let weights = match &*layer.form {
            Form::Floats(_, Mode::Exact) | Form::Frozen(..) => None,
            Form::Floats(weights, _) => Some(weights.clone()),
        };
        if let Some(group) = gathering.arrive(seat.group, seat, weights) {
            Rounded::round_together(&Vec::from_iter(group.into_iter().flatten()))?;
        }
    }
    Ok(())
}
