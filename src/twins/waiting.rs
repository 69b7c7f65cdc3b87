//! Tells the layers that a load has filled from new ones, so that no random weights get frozen.

use burn::module::{Module, Param};
use burn::tensor::Tensor;

use super::layer::{Form, Layer, Layers, Mode, field_path};
use crate::compat::{address_of, find_layers, with_layers};
use crate::ops::flat::cast;
use crate::{Error, Result};

/// Whether the layer has no weights yet, or is known to have random ones.
pub(super) fn is_new(layer: &Layer) -> bool {
    layer.is_random || is_awaited(layer)
}

/// Whether a mapper has left weights lazy, or as they were drawn. `random` has them from before, if they were
/// random then. A load replaces lazy weights and never draws them.
pub(super) fn is_still_random(random: Option<Param<Tensor<2>>>, after: &Param<Tensor<2>>) -> bool {
    let is_same = |before: Param<Tensor<2>>| {
        if address_of(&before) == address_of(after) {
            return true;
        }
        let [before, after] = [&before, after].map(|one| one.val().without_autodiff().dequantize());
        let before = cast(before, after.dtype()).to_device(&after.device());
        before.dims() == after.dims() && before.equal(after).all().into_scalar()
    };
    !after.is_initialized() || random.filter(Param::is_initialized).is_some_and(is_same)
}

/// In a model that is all new, the load is still to come. One that waits for it must have frozen a layer.
pub(super) fn is_loaded(layers: &Layers) -> bool {
    let mut layers = layers.iter().map(|(_, layer)| layer);
    let waits = layers.clone().any(is_awaited);
    layers.any(|layer| !is_new(layer) && (!waits || matches!(layer.form, Form::Frozen(..))))
}

fn is_awaited(layer: &Layer) -> bool {
    matches!(layer.form, Form::Floats(_, Mode::Awaited))
}

/// A layer that the load has passed over, such as a new head, must not take a broadcast or a checkpoint for
/// that load, and freeze. `None` if there is no such layer.
pub(crate) fn ended<M: Module>(model: &M) -> Option<M> {
    let mut layers: Layers = Some(find_layers(model)).filter(is_loaded)?;
    layers.retain(|(_, layer)| is_awaited(layer));
    for (_, layer) in &mut layers {
        layer.stop_waiting();
    }
    (!layers.is_empty()).then(|| with_layers(model, layers))
}

/// The paths of the layers of a loaded model to which a broadcast will give random weights.
pub(crate) fn passed_over(model: &impl Module) -> Result<Vec<String>> {
    let mut layers: Layers = find_layers(model);
    let is_loaded = is_loaded(&layers);
    layers.retain(|(_, layer)| is_awaited(layer) || is_loaded && is_new(layer));
    let reason = match is_loaded {
        true => {
            "has not been loaded, and would be frozen at random weights; load it, or train it with `add_lora_with`"
        }
        false => {
            "waits for a load under `freeze_on_load`; load the model on every rank before the broadcast"
        }
    };
    match layers
        .iter()
        .find(|(_, layer)| !is_loaded || is_awaited(layer) && layer.adapter.is_some())
    {
        Some((path, _)) => Err(Error::parameter(&field_path(path, "weight"), reason)),
        None => Ok(layers.into_iter().map(|(path, _)| path).collect()),
    }
}

/// After a broadcast only the layers at `paths` count as random, whatever it has changed on this rank.
pub(crate) fn marked_random<M: Module>(model: M, paths: &[String]) -> M {
    let mut layers: Layers = find_layers(&model);
    layers.retain(|(path, layer)| layer.is_random != paths.contains(path));
    if layers.is_empty() {
        return model;
    }
    for (_, layer) in &mut layers {
        layer.is_random ^= true;
    }
    with_layers(&model, layers)
}
