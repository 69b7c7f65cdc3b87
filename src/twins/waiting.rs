//! Tells the layers that a load has filled from new ones, so that no random weights get frozen.

use burn::module::{Module, ParamGroup};

use super::form::{Form, Mode};
use super::layer::{Layer, Layers, field_path, layers_of};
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
    layers.any(|layer| !is_new(layer) && (!waits || matches!(*layer.form, Form::Frozen(..))))
}

fn is_awaited(layer: &Layer) -> bool {
    matches!(*layer.form, Form::Floats(_, Mode::Awaited))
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

/// The paths of the layers to which a broadcast from this rank would give random weights. `None` if there are no twins.
pub(crate) fn random_paths(model: &impl Module) -> Result<Option<Vec<String>>> {
    let layers: Layers = find_layers(model);
    if let Some((path, _)) = layers
        .iter()
        .find(|(_, layer)| is_awaited(layer))
        .filter(|_| !is_loaded(&layers))
    {
        let reason = "waits for a load under `freeze_on_load`; load the model on every rank before the broadcast";
        return Err(Error::parameter(&field_path(path, "weight"), reason));
    }
    let new = layers.iter().filter(|(_, layer)| is_new(layer));
    Ok((!layers.is_empty()).then(|| new.map(|(path, _)| path.clone()).collect()))
}

/// `model`, in which just the layers at `paths` count as random.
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

/// For a model that got its adapters before its load, which `add_lora` could not check.
pub(crate) fn refuse_random_base(model: &impl Module) -> Result<()> {
    let layers: Layers = find_layers(model);
    let is_fixed = |layer: &Layer| {
        layer
            .float_weight()
            .is_some_and(|weight| !weight.valid().train().is_require_grad())
    };
    let is_checked = is_loaded(&layers) && layers.iter().any(|(_, layer)| layer.adapter.is_some());
    match layers
        .iter()
        .find(|(_, layer)| is_checked && is_new(layer) && is_fixed(layer))
    {
        Some((path, _)) => Err(would_freeze(
            &field_path(path, "weight"),
            "train it with `add_lora_with`",
        )),
        None => Ok(()),
    }
}

pub(super) fn would_freeze(path: &str, remedy: &str) -> Error {
    let reason = format!(
        "has not been loaded or trained, and would be frozen at random weights; load it, {remedy}, or for a twin keep \
         them with `mark_loaded`"
    );
    Error::parameter(path, reason)
}

/// Lets the twin layers in `group` be frozen at the weights that they were drawn with.
///
/// A [`Plan`](super::Plan) and [`add_lora`](super::add_lora) refuse that in a model whose other layers have been loaded
/// or trained, since it is most often a new head. Call this for a layer that is random on purpose, or is never used.
///
/// # Errors
///
/// If the group has no twin layer.
pub fn mark_loaded(model: &mut impl Module, group: &ParamGroup) -> Result<()> {
    let mut layers = layers_of(model)?;
    layers.retain(|(path, layer)| {
        group.matches(&layer.identity().0, Some(&field_path(path, "weight")))
    });
    if layers.is_empty() {
        return Err(Error::setting(
            "group",
            format!("{group:?} matches no twin layer"),
        ));
    }
    for (_, layer) in &mut layers {
        layer.stop_waiting();
        if let Form::Floats(weights, _) = &*layer.form {
            // What stays lazy would count as random again after the next mapper.
            weights.valid();
        }
        layer.is_random = false;
    }
    *model = with_layers(model, layers);
    Ok(())
}
