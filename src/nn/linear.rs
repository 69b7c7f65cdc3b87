use std::fmt;

use std::sync::{Arc, OnceLock};

use burn::module::{
    Content, Devices, DisplaySettings, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper,
    ModuleVisitor, Param,
};
use burn::nn::Linear;
use burn::tensor::{Device, Tensor};

use super::{FrozenLinear, LinearPrecision, or_panic};
use crate::layout::{Encoding, Precision};
use crate::ops::{PackedWeights, with_linear_gradients};

const NAME: &str = "QuantizedLinear";

/// Burn's [`Linear`], with a forward pass that multiplies integers.
///
/// It keeps float weights, so it trains with any optimizer: the gradients are those that `Linear`
/// would give. Its records are `Linear`'s too.
///
/// Weights are quantized at the first `forward` after they change. For inference alone,
/// [`into_frozen`](Self::into_frozen) drops the floats.
///
/// ```
/// use burn::nn::LinearConfig;
/// use burn::prelude::*;
/// use burn::tensor::Distribution;
/// use burn_compress::QuantizedLinear;
///
/// let device = Device::default();
/// let float = LinearConfig::new(64, 32).init(&device);
/// let layer = QuantizedLinear::from(float.clone());
///
/// let input = Tensor::<3>::random([2, 5, 64], Distribution::Default, &device);
/// let error = layer.forward(input.clone()) - float.forward(input);
/// assert!(error.abs().max().into_scalar::<f32>() < 0.02);
/// ```
#[derive(Clone, Debug)]
pub struct QuantizedLinear {
    linear: Linear,
    precision: LinearPrecision,
    /// Clones share it, so it is replaced and never cleared.
    packed: Arc<OnceLock<PackedWeights>>,
}

impl QuantizedLinear {
    /// The only way to make one, so that no change to `linear` can keep the old cache.
    fn new(linear: Linear, precision: LinearPrecision) -> Self {
        Self {
            linear,
            precision,
            packed: Arc::default(),
        }
    }

    /// The same weights, multiplied in another way.
    #[must_use]
    pub fn with_precision(self, precision: LinearPrecision) -> Self {
        Self::new(self.linear, precision)
    }

    /// What the layer multiplies.
    pub fn precision(&self) -> LinearPrecision {
        self.precision
    }

    /// The float weights, of shape `[d_input, d_output]`.
    pub fn weight(&self) -> &Param<Tensor<2>> {
        &self.linear.weight
    }

    /// The bias, if the layer has one.
    pub fn bias(&self) -> Option<&Param<Tensor<1>>> {
        self.linear.bias.as_ref()
    }

    /// Maps `[.., d_input]` to `[.., d_output]`, in the input's type.
    ///
    /// A row's result depends on no other row. A row that holds NaN or infinity gives no finite
    /// output.
    ///
    /// # Panics
    ///
    /// If the input's last dimension or its device is not the layer's, if a size of the layer is
    /// zero, or if this build has no kernels for the device. On a GPU, also if one row of the
    /// input has 2^30 values or more.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let (packed, product) = (self.packed(), self.precision.product());
        if !input.is_autodiff() && !self.linear.weight.is_autodiff() {
            return or_panic(NAME, packed.multiply(NAME, input, product));
        }
        let output = or_panic(NAME, packed.multiply(NAME, input.clone(), product));
        let bias = self
            .linear
            .bias
            .as_ref()
            .map_or_else(|| packed.bias(), Param::val);
        with_linear_gradients(output, input, self.linear.weight.val(), bias)
    }

    /// Drops the float weights. The outputs stay the same.
    ///
    /// # Panics
    ///
    /// If a size of the layer is zero, or this build has no kernels for its device.
    #[track_caller]
    pub fn into_frozen(self) -> FrozenLinear {
        FrozenLinear::new(
            self.packed().clone(),
            self.linear.bias.is_some(),
            self.precision,
        )
    }

    #[track_caller]
    fn packed(&self) -> &PackedWeights {
        if let Some(packed) = self.packed.get() {
            return packed;
        }
        // Not under the lock: while packing waits for Rayon, its thread may run another `forward`.
        let encoding = Encoding::PerLine(self.precision.width());
        let weight = self.linear.weight.val().without_autodiff().dequantize();
        let mut packed = or_panic(
            NAME,
            PackedWeights::encode(weight, encoding, Precision::F32),
        );
        if let Some(bias) = &self.linear.bias {
            packed = packed.with_bias(bias.val());
        }
        self.packed.get_or_init(|| packed)
    }
}

/// With [`LinearPrecision::Int8`].
impl From<Linear> for QuantizedLinear {
    fn from(linear: Linear) -> Self {
        Self::new(linear, LinearPrecision::default())
    }
}

impl From<QuantizedLinear> for Linear {
    fn from(layer: QuantizedLinear) -> Self {
        layer.linear
    }
}

// Written by hand, so that visitors see a plain `Linear`. Burn's PyTorch adapter transposes
// weights only under that name.
impl Module for QuantizedLinear {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.linear.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self::new(self.linear.fork(device), self.precision)
    }

    fn to_device(self, device: &Device) -> Self {
        Self::new(self.linear.to_device(device), self.precision)
    }

    fn train(self) -> Self {
        Self::new(self.linear.train(), self.precision)
    }

    fn valid(&self) -> Self {
        Self::new(self.linear.valid(), self.precision)
    }

    fn materialize(self) -> Self {
        Self::new(self.linear.materialize(), self.precision)
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.linear.visit(visitor);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        Self::new(self.linear.map(mapper), self.precision)
    }
}

impl ModuleDisplayDefault for QuantizedLinear {
    fn content(&self, content: Content) -> Option<Content> {
        let content = self
            .linear
            .custom_content(content.set_top_level_type(NAME))?;
        Some(content.add_debug_attribute("precision", &self.precision))
    }

    fn num_params(&self) -> usize {
        Module::num_params(self)
    }
}

impl ModuleDisplay for QuantizedLinear {
    fn custom_settings(&self) -> Option<DisplaySettings> {
        self.linear.custom_settings()
    }
}

impl fmt::Display for QuantizedLinear {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.format(DisplaySettings::default()))
    }
}
