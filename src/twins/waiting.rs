//! Tells the layers that a load has filled from new ones, so that no random weights get frozen.

use burn::module::Module;

use super::layer::{Form, Layer, Layers, Mode, field_path};
use crate::compat::{find_layers, with_layers};
use crate::{Error, Result};

/// Whether the layer has no weights yet.
pub(super) fn is_lazy(layer: &Layer) -> bool {
    matches!(&layer.form, Form::Floats(weights, _) if !weights.floats().weight.is_initialized())
}

/// Whether it has none, or is known to have random ones.
pub(super) fn is_new(layer: &Layer) -> bool {
    is_lazy(layer)
        || matches!(
            layer.form,
            Form::Floats(_, Mode::Awaited | Mode::PassedOver)
        )
}

/// In a model with no weights at all, the load is still to come.
pub(super) fn is_loaded(layers: &Layers) -> bool {
    layers.iter().any(|(_, layer)| !is_new(layer))
}

fn is_awaited((_, layer): &(String, Layer)) -> bool {
    matches!(layer.form, Form::Floats(_, Mode::Awaited))
}

/// `None` if nothing changes.
fn end<M: Module>(model: &M, mut layers: Layers, next: Mode) -> Option<M> {
    layers.retain(is_awaited);
    for (_, layer) in &mut layers {
        if let Form::Floats(_, mode) = &mut layer.form {
            *mode = next.clone();
        }
    }
    (!layers.is_empty()).then(|| with_layers(model, layers))
}

/// A broadcast is no load. So a layer that the load has passed over, such as a new head, must keep its floats.
pub(crate) fn before_broadcast<M: Module>(model: &M) -> Result<Option<M>> {
    let layers: Layers = find_layers(model);
    match layers.iter().find(|layer| is_awaited(layer)) {
        Some((path, _)) if !is_loaded(&layers) => Err(Error::parameter(
            &field_path(path, "weight"),
            "waits for a load under `freeze_on_load`; load the model on every rank before the broadcast",
        )),
        _ => Ok(end(model, layers, Mode::PassedOver)),
    }
}

/// Such a layer must also go on training after a checkpoint has filled it.
pub(crate) fn before_resume<M: Module>(model: &M) -> Option<M> {
    let layers = Some(find_layers(model)).filter(is_loaded)?;
    end(model, layers, Mode::Rounded)
}
