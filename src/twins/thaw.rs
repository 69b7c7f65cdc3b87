use burn::module::Module;
use burn::tensor::{FloatDType, Tensor};

use super::form::{Form, Mode};
use super::layer::layers_of;
use crate::Result;
use crate::compat::with_layers;
use crate::nn::Rounded;

/// Turns every frozen twin layer back into floats of that type, which it then multiplies.
///
/// The floats are the rounded weights, and not those from before the freeze. The model then saves as a float
/// one, and can take any [`Plan`](super::Plan). Layers with no adapter train again.
///
/// ```
/// use burn::nn::SwiGluConfig;
/// use burn::tensor::FloatDType;
/// use burn_compress::twins::{Plan, SwiGlu, thaw};
///
/// let mut model: SwiGlu = SwiGluConfig::new(64, 32).init(&Default::default()).into();
/// Plan::default().freeze(&mut model)?;
/// thaw(&mut model, FloatDType::F32)?;
/// assert_eq!(model.linear_inner.weight().unwrap().dims(), [64, 32]);
/// # Ok::<(), burn_compress::Error>(())
/// ```
///
/// # Errors
///
/// If the model has no twin layer.
pub fn thaw(model: &mut impl Module, dtype: FloatDType) -> Result<()> {
    let mut layers = layers_of(model)?;
    for (_, layer) in &mut layers {
        if let Form::Frozen(frozen, _) = &*layer.form {
            let mut floats = frozen.to_floats(layer.is_table, dtype.into());
            if layer.is_column_major {
                floats.weight = floats
                    .weight
                    .save_mapper(Tensor::transpose)
                    .load_mapper(Tensor::transpose);
            }
            let mut floats = Rounded::new(floats, layer.is_table, frozen.precision());
            if layer.context.is_autodiff() {
                floats = floats.train();
            }
            *layer.form = Form::Floats(
                floats.set_require_grad(layer.adapter.is_none()),
                Mode::Exact,
            );
        }
    }
    *model = with_layers(model, layers);
    Ok(())
}
