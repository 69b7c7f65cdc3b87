use burn::module::{Lora, LoraAdapter, Module, Param};
use burn::tensor::{DType, Distribution, Tensor};

use super::layer::{Layer, field_path, layers_of};
use crate::compat::with_layers;
use crate::{Error, Result};

/// Burn's `apply_lora` for frozen models, in which it finds no float matrix to adapt.
///
/// Each twin `Linear` in the group of `lora` gets an adapter, and nothing else in the model trains.
/// The adapters have the paths that Burn gives them, and stay beside the weights under `materialize`.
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
/// # Ok::<(), burn_compress::Error>(())
/// ```
///
/// # Errors
///
/// If the rank is zero, if the group has no such layer, or if one has an adapter already. `model`
/// then stays as it was.
pub fn add_lora(model: &mut impl Module, lora: &Lora) -> Result<()> {
    if lora.rank == 0 {
        return Err(Error::setting("rank", "it must be at least 1"));
    }
    let mut layers = layers_of(model)?;
    layers.retain(|(path, layer)| {
        let path = field_path(path, "weight");
        !layer.is_table && lora.param_group.matches(&layer.identity().0, Some(&path))
    });
    if layers.is_empty() {
        let reason = format!("{:?} matches no twin `Linear`", lora.param_group);
        return Err(Error::setting("param_group", reason));
    }
    if let Some((path, _)) = layers.iter().find(|(_, layer)| layer.adapter.is_some()) {
        return Err(Error::parameter(
            &field_path(path, "weight"),
            "has an adapter already",
        ));
    }

    let adapt = |(path, layer): (String, Layer)| {
        let [inputs, outputs] = layer.dims();
        let device = layer
            .identity()
            .1
            .with_autodiff_context_from(&layer.context);
        let options = (&device, lora.dtype.map_or(DType::F32, DType::from));
        let normal = Distribution::Normal(0.0, lora.init_std.unwrap_or(1.0 / lora.rank as f64));
        let mut layer = layer.no_grad();
        layer.adapter = Some(LoraAdapter {
            a: Param::from_tensor(Tensor::random([inputs, lora.rank], normal, options)),
            b: Param::from_tensor(Tensor::zeros([lora.rank, outputs], options)),
            scale: lora.alpha / lora.rank as f64,
        });
        (path, layer)
    };
    let layers = layers.into_iter().map(adapt).collect();
    *model = with_layers(&model.clone().no_grad(), layers);
    Ok(())
}
