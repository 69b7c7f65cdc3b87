use std::collections::BTreeMap;

use burn::module::{Lora, Module, ParamGroup, ParamId};
use burn::tensor::{DType, Distribution, Tensor};

use super::form::Form;
use super::layer::{Layer, Layers, field_path, layers_of};
use super::tensors::{Found, floats_of};
use super::{adapter, waiting};
use crate::compat::{find_layers, with_layers};
use crate::{Error, Result};

/// Burn's `apply_lora` for frozen models, in which it finds no float matrix to adapt.
///
/// Each twin `Linear` in the group of `lora` gets an adapter, and nothing else in the model trains. So does a twin
/// `Embedding` that the group names, though not under a group of all parameters. The adapters have the paths that
/// Burn gives them, and `materialize` merges them into the weights, frozen or not.
///
/// ```
/// use burn::module::Lora;
/// use burn::nn::SwiGluConfig;
/// use burn::prelude::*;
/// use burn_compress::twins::{Plan, SwiGlu, add_lora};
///
/// let mut model: SwiGlu = SwiGluConfig::new(64, 32).init(&Device::default().autodiff()).into();
/// Plan::default().freeze(&mut model)?;
/// add_lora(&mut model, &Lora::new(4, 8.0))?;
/// assert_eq!(model.num_params(), 2 * (64 * 32 + 64 * 4 + 4 * 32));
/// assert_eq!(model.materialize().num_params(), 2 * 64 * 32);
/// # Ok::<(), burn_compress::Error>(())
/// ```
///
/// # Errors
///
/// If the rank is zero, if the group has no such layer, or if one has an adapter already. Also if a loaded model has a
/// matrix that the load has not filled, which is for [`add_lora_with`], or a `Linear` or a convolution of Burn's own that still trains.
/// `model` then stays as it was.
pub fn add_lora(model: &mut impl Module, lora: &Lora) -> Result<()> {
    add_lora_with(model, lora, ParamGroup::from_ids(Vec::new()))
}

/// Like [`add_lora`], but the parameters in `trained`, such as a new head, train in full and get no adapter.
///
/// # Errors
///
/// Also if `trained` has the weights of a frozen layer.
pub fn add_lora_with(model: &mut impl Module, lora: &Lora, trained: ParamGroup) -> Result<()> {
    if lora.rank == 0 {
        return Err(Error::setting("rank", "it must be at least 1"));
    }
    if !lora.alpha.is_normal() {
        return Err(Error::setting("alpha", "it must be finite, and not zero"));
    }
    let (mut layers, group) = (layers_of(model)?, &lora.param_group);
    let takes_all = group.matches(&ParamId::new(), Some("\0"));
    layers.retain(|(path, layer)| {
        let (id, path) = (layer.identity().0, field_path(path, "weight"));
        !(layer.is_table && takes_all)
            && group.matches(&id, Some(&path))
            && !trained.matches(&id, Some(&path))
    });
    if layers.is_empty() {
        let reason = format!("{group:?} matches no twin `Linear` or `Embedding`");
        return Err(Error::setting("param_group", reason));
    }
    if let Some((path, _)) = layers.iter().find(|(_, layer)| layer.adapter.is_some()) {
        return Err(Error::parameter(
            &field_path(path, "weight"),
            "has an adapter already",
        ));
    }
    check_trained(model, &trained)?;

    let normal = Distribution::Normal(0.0, lora.init_std.unwrap_or(1.0 / lora.rank as f64));
    for (_, layer) in &mut layers {
        let ([rows, columns], device) = (layer.stored_dims(), layer.training_device());
        let options = (&device, lora.dtype.map_or(DType::F32, DType::from));
        let a = Tensor::random([rows, lora.rank], normal, options);
        let b = Tensor::zeros([lora.rank, columns], options);
        layer.adapter = Some(adapter::new(a, b, lora.alpha / lora.rank as f64));
    }
    *model = with_adapters(model, layers, &trained)?;
    Ok(())
}

/// Refuses to freeze what has only random weights, and to train what has no floats.
pub(super) fn check_trained(model: &impl Module, trained: &ParamGroup) -> Result<()> {
    let (layers, mut new) = (layers_of(model)?, Vec::new());
    for (path, layer) in &layers {
        let (id, path) = (layer.identity().0, field_path(path, "weight"));
        if matches!(*layer.form, Form::Frozen(..)) && trained.matches(&id, Some(&path)) {
            let reason = "is frozen, and cannot train in full; give it `None` in the plan";
            return Err(Error::parameter(&path, reason));
        }
        new.extend(waiting::is_new(layer).then_some((id, path)));
    }
    let lazy = Vec::from_iter(floats_of(model).into_iter().filter(|one| one.is_lazy));
    let matrices = lazy.iter().filter(|one| one.shape.len() > 1);
    new.extend(matrices.map(|one| (one.id, one.place.path())));
    // The bias of a new matrix is random too, unlike the values of a norm.
    let is_new = |bias: &String| {
        new.iter()
            .any(|(_, path)| path.strip_suffix("weight") == bias.strip_suffix("bias"))
    };
    let biases = lazy.iter().map(|one| (one.id, one.place.path()));
    new.extend(Vec::from_iter(
        biases.filter(|(_, path)| path.ends_with("bias") && is_new(path)),
    ));
    match new
        .iter()
        .find(|(id, path)| !trained.matches(id, Some(path)))
    {
        Some((_, path)) if waiting::is_loaded(&layers) => {
            Err(waiting::would_freeze(path, "train it with `add_lora_with`"))
        }
        _ => check_other_layers(model, &layers, trained),
    }
}

/// Burn's own layers do not show whether their weights were drawn or loaded, so the user must say that they are frozen.
fn check_other_layers(model: &impl Module, twins: &Layers, trained: &ParamGroup) -> Result<()> {
    let is_twin = |id| twins.iter().any(|(_, layer)| layer.identity().0 == id);
    let is_open = |one: &&Found| {
        one.place.is_layer_weight()
            && one.is_trained
            && !is_twin(one.id)
            && !trained.matches(&one.id, Some(&one.place.path()))
    };
    let reason = "is no twin, so it may have random weights that would be frozen; call `no_grad` on it if a load fills it, \
                  or train it with `add_lora_with`; a `Linear` can also become a `twins::Linear`";
    floats_of(model).iter().find(is_open).map_or(Ok(()), |one| {
        Err(Error::parameter(&one.place.path(), reason))
    })
}

/// `model` with those `adapted` layers, in which only their adapters and the `trained` parameters train.
pub(super) fn with_adapters<M: Module>(
    model: &M,
    adapted: Layers,
    trained: &ParamGroup,
) -> Result<M> {
    let factors = adapted.iter().flat_map(|(_, layer)| &layer.adapter);
    let ids = factors
        .flat_map(|adapter| [adapter.a.id, adapter.b.id])
        .collect();
    let mut layers = layers_of(model)?;
    layers.retain(|(path, layer)| {
        trained.matches(&layer.identity().0, Some(&field_path(path, "weight")))
    });
    for (_, layer) in &mut layers {
        layer.stop_waiting();
    }
    layers.extend(adapted);
    let model = with_layers(model, layers).no_grad();
    Ok(model
        .unfreeze_group(ParamGroup::from_ids(ids))
        .unfreeze_group(trained.clone()))
}

/// Each adapter's alpha over its rank, by its layer's path.
pub(crate) fn adapter_scales(model: &impl Module) -> BTreeMap<String, f32> {
    let scale = |(path, layer): (String, Layer)| Some((path, layer.adapter?.scale as f32));
    find_layers(model).into_iter().filter_map(scale).collect()
}
