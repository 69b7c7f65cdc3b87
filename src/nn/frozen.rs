use std::fmt;

use burn::module::{
    Content, Devices, DisplaySettings, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper,
    ModuleVisitor, Param, ParamId,
};
use burn::tensor::{Device, Int, Shape, Tensor, TensorData};

use super::{LinearPrecision, or_panic};
use crate::Result;
use crate::layout::Width;
use crate::ops::{PackedWeights, with_linear_gradients};

const NAME: &str = "FrozenLinear";
const CONTAINER: &str = "Struct:FrozenLinear";

/// A [`QuantizedLinear`](crate::QuantizedLinear) without its float weights, for inference.
///
/// At int8 it takes about a quarter of a `Linear`'s memory and file size. It is a Burn module, so
/// it is saved with the model that holds it, in a form that every backend reads. To load it, start
/// from [`init_frozen`](crate::QuantizedLinearConfig::init_frozen).
///
/// ```
/// use burn::prelude::*;
/// use burn_compress::QuantizedLinearConfig;
///
/// let (device, folder) = (Device::default(), tempfile::tempdir()?);
/// let (config, file) = (QuantizedLinearConfig::new(64, 32), folder.path().join("layer.bpk"));
/// let frozen = config.init(&device).into_frozen();
/// frozen.clone().save_file(&file)?;
///
/// let loaded = config.init_frozen(&device).try_load_file(&file)?;
/// let input = Tensor::<1>::ones([64], &device);
/// assert_eq!(loaded.forward(input.clone()).into_data(), frozen.forward(input).into_data());
/// # Ok::<(), burn_compress::BoxError>(())
/// ```
#[derive(Clone, Debug)]
pub struct FrozenLinear {
    weights: PackedWeights,
    precision: LinearPrecision,
    codes_id: ParamId,
    scales_id: ParamId,
    bias_id: Option<ParamId>,
}

impl FrozenLinear {
    pub(super) fn new(weights: PackedWeights, has_bias: bool, precision: LinearPrecision) -> Self {
        Self {
            weights,
            precision,
            codes_id: ParamId::new(),
            scales_id: ParamId::new(),
            bias_id: has_bias.then(ParamId::new),
        }
    }

    #[track_caller]
    pub(super) fn zeros(
        dims: [usize; 2],
        has_bias: bool,
        precision: LinearPrecision,
        device: &Device,
    ) -> Self {
        let weights = PackedWeights::zeros(dims, precision.width(), device);
        Self::new(or_panic(NAME, weights), has_bias, precision)
    }

    /// What the layer multiplies.
    pub fn precision(&self) -> LinearPrecision {
        self.precision
    }

    /// Maps `[.., d_input]` to `[.., d_output]`, as the layer did before it was frozen.
    ///
    /// Gradients still reach the input, so layers in front of it can train.
    ///
    /// # Panics
    ///
    /// If the input's last dimension or its device is not the layer's.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let (weights, product) = (&self.weights, self.precision.product());
        if !input.is_autodiff() {
            return or_panic(NAME, weights.multiply(NAME, input, product));
        }
        let output = or_panic(NAME, weights.multiply(NAME, input.clone(), product));
        let weight = if input.is_tracked() {
            weights.unquantize()
        } else {
            // Never read. The call only keeps the output in the input's autodiff mode.
            weights.bias().unsqueeze::<2>().expand(weights.dims())
        };
        with_linear_gradients(output, input, weight, weights.bias())
    }

    /// The name of the codes in a record. It carries the format's version, because a missing name
    /// is the one fault that a module can make Burn's loaders report.
    fn codes_name(&self) -> &'static str {
        match self.precision.width() {
            Width::I8 => "int8_codes_v1",
            Width::I16 => "int16_codes_v1",
        }
    }

    fn codes(&self) -> Param<Tensor<2, Int>> {
        let [d_input, d_output] = self.weights.dims();
        self.lazy(self.codes_id, [d_output, d_input], PackedWeights::codes)
    }

    /// As integers, because adapters and mappers round every float that they meet, and a scale is
    /// often too small for f16.
    fn scale_bits(&self) -> Param<Tensor<1, Int>> {
        self.lazy(
            self.scales_id,
            [self.weights.dims()[1]],
            PackedWeights::scale_bits,
        )
    }

    /// Read only on demand, so that an optimizer can walk the model at every step at no cost.
    fn lazy<const D: usize>(
        &self,
        id: ParamId,
        dims: [usize; D],
        read: fn(&PackedWeights) -> Result<TensorData>,
    ) -> Param<Tensor<D, Int>> {
        let weights = self.weights.clone();
        let make = move |device: &Device, _| {
            let data = or_panic(NAME, read(&weights));
            let dtype = data.dtype();
            Tensor::from_data(data, (device, dtype))
        };
        Param::uninitialized(id, make, self.weights.device(), false, Shape::new(dims))
    }

    fn bias(&self) -> Option<Param<Tensor<1>>> {
        Some(Param::initialized(self.bias_id?, self.weights.bias()))
    }
}

impl Module for FrozenLinear {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.codes().collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.to_device(device)
    }

    fn to_device(self, device: &Device) -> Self {
        let weights = or_panic(NAME, self.weights.to_device(device));
        Self { weights, ..self }
    }

    fn train(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        self.clone()
    }

    fn materialize(self) -> Self {
        self
    }

    /// Burn would count only the floats.
    fn num_params(&self) -> usize {
        let [d_input, d_output] = self.weights.dims();
        (d_input + usize::from(self.bias_id.is_some())) * d_output
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        visit_field(visitor, self.codes_name(), self.codes());
        visit_field(visitor, "scale_bits", self.scale_bits());
        visit_field(visitor, "bias", self.bias());
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let codes = map_field(mapper, self.codes_name(), self.codes());
        let scales = map_field(mapper, "scale_bits", self.scale_bits());
        let bias = map_field(mapper, "bias", self.bias());

        let mut weights = or_panic(NAME, self.weights.to_device(&codes.lazy_device()));
        if scales.is_initialized() {
            weights = weights.with_scale_bits(scales.val().into_data());
        }
        if codes.is_initialized() {
            weights = weights.with_codes(codes.val().into_data());
        }
        if let Some(bias) = &bias {
            weights = weights.with_bias(bias.val());
        }
        Self {
            weights,
            precision: self.precision,
            codes_id: codes.id,
            scales_id: scales.id,
            bias_id: bias.map(|bias| bias.id),
        }
    }
}

fn visit_field(visitor: &mut impl ModuleVisitor, name: &str, field: impl Module) {
    visitor.enter_module(name, CONTAINER);
    field.visit(visitor);
    visitor.exit_module(name, CONTAINER);
}

fn map_field<F: Module>(mapper: &mut impl ModuleMapper, name: &str, field: F) -> F {
    mapper.enter_module(name, CONTAINER);
    let field = field.map(mapper);
    mapper.exit_module(name, CONTAINER);
    field
}

impl ModuleDisplayDefault for FrozenLinear {
    fn content(&self, content: Content) -> Option<Content> {
        let [d_input, d_output] = self.weights.dims();
        let content = content
            .set_top_level_type(NAME)
            .add("d_input", &d_input)
            .add("d_output", &d_output)
            .add("bias", &self.bias_id.is_some());
        Some(content.add_debug_attribute("precision", &self.precision))
    }

    fn num_params(&self) -> usize {
        Module::num_params(self)
    }
}

impl ModuleDisplay for FrozenLinear {
    fn custom_settings(&self) -> Option<DisplaySettings> {
        Some(DisplaySettings::new().with_new_line_after_attribute(false))
    }
}

impl fmt::Display for FrozenLinear {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.format(DisplaySettings::default()))
    }
}
