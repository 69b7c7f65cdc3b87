//! Finds the layers that share an input, so that they freeze together.

use std::collections::HashMap;

use burn::module::Module;

use super::Linear;
use super::form::{Form, Mode};
use super::layer::Layers;
use super::slot::Seat;
use crate::Result;
use crate::nn::Rounded;

/// Declares that `layers` always get the same input, as queries, keys and values do in self-attention.
///
/// Call it before a [`Plan`](super::Plan) freezes them. At the default precision they are then rounded as one wide layer
/// would be, so that [`Linear::forward_all`] rounds their input once. A layer that this would cost accuracy stays apart.
/// A new call for a layer takes it out of its old group.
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
    for (seat, layer) in Seat::group_of(layers.len()).zip(layers) {
        layer.0.seat = Some(seat);
    }
}

/// The places of each group's layers, in order. A group may lack a layer that was replaced.
fn groups_of(layers: &Layers) -> Vec<Vec<usize>> {
    let (mut groups, mut seen) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
    for (place, (_, layer)) in layers.iter().enumerate() {
        let Some(seat) = layer.seat else { continue };
        // A block that was cloned has the same seats again.
        let copy = seen.entry((seat.group, seat.index)).or_insert(0);
        groups.entry((seat.group, *copy)).or_default().push(place);
        *copy += 1;
    }
    groups.into_values().collect()
}

/// Makes each group whole and seats it in the model's order, so that a load can tell which of its layers is the last.
pub(super) fn reseat(layers: &mut Layers) {
    for group in groups_of(layers) {
        for (seat, place) in Seat::group_of(group.len()).zip(group) {
            layers[place].1.seat = Some(seat);
        }
    }
}

/// Rounds each group's integer layers that still have their floats.
pub(super) fn round_together(layers: &Layers) -> Result<()> {
    let floats = |place: usize| match &*layers[place].1.form {
        Form::Floats(_, Mode::Exact) | Form::Frozen(..) => None,
        Form::Floats(weights, _) => Some(weights.clone()),
    };
    // Lazy weights are drawn in the model's order, so that a seed gives the same model whatever the groups are.
    for weights in (0..layers.len()).filter_map(floats) {
        weights.valid();
    }
    for group in groups_of(layers) {
        Rounded::round_together(&Vec::from_iter(group.into_iter().filter_map(floats)))?;
    }
    Ok(())
}
