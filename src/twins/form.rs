//! The forms that a plan can give a layer's weights.

use std::sync::Arc;

use burn::module::{Module, Param, ParamId};
use burn::tensor::{DType, Device, Tensor};

use super::meter::Meters;
use crate::nn::Rounded;
use crate::{FrozenLinear, LinearPrecision, Result};

pub(super) const FLOAT_TYPE: [&str; 2] = ["float_type_v1", "Struct:FrozenLinear"];

#[derive(Clone, Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "a layer has one, beside its weights"
)]
pub(super) enum Form {
    Floats(Rounded, Mode),
    /// A table has its float type with it, unless that is the default of its device.
    Frozen(FrozenLinear, Option<FloatType>),
}

#[derive(Clone, Debug)]
pub(super) enum Mode {
    Exact,
    Rounded,
    /// The layer rounds, and freezes once a load has given it all its tensors.
    Awaited,
    /// The layer multiplies floats, and notes how far off the rounded result would be.
    Measured(Arc<Meters>),
}

impl Form {
    pub fn frozen(weights: &Rounded) -> Result<Self> {
        let layer = weights
            .frozen()?
            .with_codes_name(codes_name(weights.precision()));
        let (dtype, device) = (
            weights.floats().weight.dtype(),
            weights.floats().weight.lazy_device(),
        );
        let is_noted = weights.is_table() && dtype.is_float() && dtype != default_type(&device);
        Ok(Self::Frozen(
            layer,
            is_noted.then(|| float_type(dtype, &device)),
        ))
    }
}

/// One zero of a frozen table's type. As a tensor, it is saved with its model, and a mapper can cast it.
pub(super) type FloatType = Param<Tensor<1>>;

pub(super) fn float_type(dtype: DType, device: &Device) -> FloatType {
    let device = device.clone().without_autodiff();
    Param::initialized(ParamId::new(), Tensor::zeros([1], (&device, dtype))).no_grad()
}

pub(super) fn default_type(device: &Device) -> DType {
    device.settings().float_dtype.into()
}

/// In a twin, the name of the codes tells every precision from the others.
pub(super) fn codes_name(precision: LinearPrecision) -> &'static str {
    match precision {
        LinearPrecision::Int8Weights => "int8_weights_v1",
        _ => precision.codes_name(),
    }
}
