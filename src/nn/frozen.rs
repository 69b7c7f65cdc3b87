use burn::module::{
    Content, Devices, Module, ModuleDisplayDefault, ModuleMapper, ModuleVisitor, Param, ParamId,
};
use burn::nn::Linear;
use burn::tensor::{DType, Device, Int, Shape, Tensor, TensorData};

use super::loading::map_checked;
use super::modules::{display_on_one_line, map_field, visit_field};
use super::stored::{Floats, are_rotated};
use super::weights::Weights;
use super::{LinearPrecision, or_panic};
use crate::Result;
use crate::ops::flat::cast;
use crate::ops::{RotatedWeights, SharedInput};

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
    weights: Weights,
    precision: LinearPrecision,
    codes_name: &'static str,
    codes_id: ParamId,
    /// By [`Floats`].
    floats_ids: [ParamId; 2],
    bias_id: Option<ParamId>,
}

impl FrozenLinear {
    pub(super) fn new(weights: Weights, has_bias: bool, precision: LinearPrecision) -> Self {
        Self {
            weights,
            precision,
            codes_name: precision.codes_name(),
            codes_id: ParamId::new(),
            floats_ids: [ParamId::new(), ParamId::new()],
            bias_id: has_bias.then(ParamId::new),
        }
    }

    #[track_caller]
    pub(crate) fn zeros(
        dims: [usize; 2],
        has_bias: bool,
        precision: LinearPrecision,
        device: &Device,
    ) -> Self {
        let weights = Weights::zeros(dims, precision, device);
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
        if !input.is_autodiff() {
            return or_panic(NAME, self.weights.multiply(NAME, input));
        }
        let output = or_panic(NAME, self.weights.multiply(NAME, input.clone()));
        self.weights.with_gradient(output, input)
    }

    /// The same bits, with no second rounding of an input that a sibling has rounded.
    #[track_caller]
    pub(crate) fn forward_shared<const D: usize>(&self, input: &SharedInput<D>) -> Tensor<D> {
        let floats = input.floats().clone();
        match self.rotated().and_then(|weights| input.times(weights)) {
            Some(output) if floats.is_autodiff() => self.weights.with_gradient(output, floats),
            Some(output) => output,
            None => self.forward(floats),
        }
    }

    #[track_caller]
    pub(crate) fn look_up(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        self.weights.look_up(ids)
    }

    /// Returns `[d_input, d_output]`.
    pub(crate) fn dims(&self) -> [usize; 2] {
        self.weights.dims()
    }

    pub(crate) fn rotated(&self) -> Option<&RotatedWeights> {
        match &self.weights {
            Weights::Rotated(weights) if !weights.is_masked() => Some(weights),
            _ => None,
        }
    }

    pub(crate) fn has_bias(&self) -> bool {
        self.bias_id.is_some()
    }

    /// `change` has a column for each output, and no autodiff.
    pub(crate) fn plus(self, change: Tensor<2>) -> Result<Self> {
        let weights = self
            .weights
            .plus(cast(change, DType::F32), self.precision)?;
        Ok(Self { weights, ..self })
    }

    /// The rounded weights as floats, with no autodiff. A table has a row for each output.
    pub(crate) fn to_floats(&self, is_table: bool, dtype: DType) -> Linear {
        let matrix = cast(self.weights.matrix(), dtype);
        let matrix = if is_table { matrix.transpose() } else { matrix };
        let dims = matrix.dims();
        Linear {
            // Flattening copies a transposed view into rows.
            weight: Param::from_tensor(matrix.flatten::<1>(0, 1).reshape(dims)),
            bias: (self.bias_id).map(|_| Param::from_tensor(cast(self.weights.bias(), dtype))),
        }
    }

    pub(crate) fn with_codes_name(self, codes_name: &'static str) -> Self {
        Self { codes_name, ..self }
    }

    pub(crate) fn codes(&self) -> Param<Tensor<2, Int>> {
        self.lazy(self.codes_id, self.weights.codes_dims(), Weights::codes)
    }

    fn floats(&self, floats: Floats) -> Option<(&'static str, Param<Tensor<1, Int>>)> {
        let ((name, len), id) = (
            self.weights.field_of(floats)?,
            self.floats_ids[floats as usize],
        );
        Some((
            name,
            self.lazy(id, [len], move |weights| weights.bits_of(floats)),
        ))
    }

    /// The integer tensors in the order of a record. `None` stands for the codes.
    fn fields(&self) -> [Option<Floats>; 3] {
        match self.precision {
            // The scales say which codes a file has.
            LinearPrecision::Int8Rotated => [Some(Floats::Scales), None, Some(Floats::Terms)],
            _ => [None, Some(Floats::Scales), Some(Floats::Terms)],
        }
    }

    /// The weights follow a tensor to wherever a mapper has moved it.
    fn follow<const D: usize>(&mut self, mapped: &Param<Tensor<D, Int>>) -> Option<TensorData> {
        self.weights = or_panic(NAME, self.weights.to_device(&mapped.lazy_device()));
        mapped.is_initialized().then(|| mapped.val().into_data())
    }

    fn map_codes(mut self, mapper: &mut impl ModuleMapper) -> Self {
        let dtype = self.precision.codes_dtype();
        let mapped = map_checked(mapper, [self.codes_name, CONTAINER], self.codes(), dtype);
        self.codes_id = mapped.id;
        if let Some(codes) = self.follow(&mapped) {
            self.weights = self.weights.with_codes(codes);
        }
        self
    }

    fn map_floats(mut self, floats: Floats, mapper: &mut impl ModuleMapper) -> Self {
        let Some((name, param)) = self.floats(floats) else {
            return self;
        };
        let mapped = map_checked(mapper, [name, CONTAINER], param, DType::I32);
        if let Some(bits) = self.follow(&mapped) {
            let is_rotated = self.precision == LinearPrecision::Int8Rotated;
            if is_rotated && floats == Floats::Scales && !are_rotated(&bits) {
                self = self.blank_at(LinearPrecision::Int8);
            }
            self.weights = self.weights.with_bits(floats, bits);
        }
        self.floats_ids[floats as usize] = mapped.id;
        self
    }

    fn blank_at(self, precision: LinearPrecision) -> Self {
        let weights = Weights::zeros(self.dims(), precision, &self.weights.device());
        Self {
            weights: or_panic(NAME, weights).with_bias(self.weights.bias()),
            precision,
            codes_name: precision.codes_name(),
            ..self
        }
    }

    /// The tensor is read only on demand, so that an optimizer's walks over the model cost nothing.
    fn lazy<const D: usize>(
        &self,
        id: ParamId,
        dims: [usize; D],
        read: impl Fn(&Weights) -> Result<TensorData> + Send + Sync + 'static,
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

/// The rounded weights in f32. Call `train` on the result to train it.
impl From<FrozenLinear> for Linear {
    fn from(layer: FrozenLinear) -> Self {
        layer.to_floats(false, DType::F32)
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
        for field in self.fields() {
            match field.map(|floats| self.floats(floats)) {
                None => visit_field(visitor, [self.codes_name, CONTAINER], &self.codes()),
                Some(Some((name, floats))) => visit_field(visitor, [name, CONTAINER], &floats),
                Some(None) => {}
            }
        }
        visit_field(visitor, ["bias", CONTAINER], &self.bias());
    }

    fn map<M: ModuleMapper>(mut self, mapper: &mut M) -> Self {
        for field in self.fields() {
            self = match field {
                None => self.map_codes(mapper),
                Some(floats) => self.map_floats(floats, mapper),
            };
        }
        let Some(bias) = self.bias() else {
            map_field(mapper, ["bias", CONTAINER], None::<Param<Tensor<1>>>);
            return self;
        };
        let bias = map_checked(mapper, ["bias", CONTAINER], bias, DType::F32);
        Self {
            weights: self.weights.with_bias(bias.val()),
            bias_id: Some(bias.id),
            ..self
        }
    }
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

display_on_one_line!(FrozenLinear);
