//! Tells the layers that a load has filled from new ones, so that no random weights get frozen.

use burn::module::Module;

use super::layer::{Form, Layer, Layers, Mode, field_path};
use crate::compat::{find_layers, with_layers};
use crate::{Error, Result};

/// Whether the layer has no weights yet, or is known to have random ones.
pub(super) fn is_new(layer: &Layer) -> bool {
    layer.is_random || is_awaited(layer)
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

pub(crate) fn marked_random<M: Module>(model: M, paths: &[String]) -> M {
    if paths.is_empty() {
        return model;
    }
    let mut layers: Layers = find_layers(&model);
    layers.retain(|(path, _)| paths.contains(path));
    for (_, layer) in &mut layers {
        layer.is_random = true;
    }
    with_layers(&model, layers)
}
