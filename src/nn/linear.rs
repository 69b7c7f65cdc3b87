use burn::module::{Content, Module, ModuleDisplay, ModuleDisplayDefault, Param};
use burn::nn::Linear;
use burn::tensor::Tensor;

use super::modules::{display_on_one_line, module_like_its_field};
use super::{BackwardPrecision, FrozenLinear, LinearPrecision, Rounded, or_panic};

const NAME: &str = "QuantizedLinear";

/// Burn's [`Linear`], with a forward pass that multiplies integers.
///
/// It keeps float weights, so it trains with any optimizer: the gradients are those that `Linear`
/// would give, unless a [`BackwardPrecision`] rounds them too. Its records are `Linear`'s too.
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
pub struct QuantizedLinear(pub(crate) Rounded);

impl QuantizedLinear {
    /// The same weights, multiplied in another way.
    #[must_use]
    pub fn with_precision(self, precision: LinearPrecision) -> Self {
        Self(self.0.with_precision(precision))
    }

    /// What the layer multiplies.
    pub fn precision(&self) -> LinearPrecision {
        self.0.precision()
    }

    /// The same layer, with another backward pass.
    #[must_use]
    pub fn with_backward(self, backward: BackwardPrecision) -> Self {
        Self(self.0.with_backward(backward))
    }

    /// What its backward pass multiplies.
    pub fn backward_precision(&self) -> BackwardPrecision {
        self.0.backward()
    }

    /// The float weights, of shape `[d_input, d_output]`.
    pub fn weight(&self) -> &Param<Tensor<2>> {
        &self.0.floats().weight
    }

    /// The bias, if the layer has one.
    pub fn bias(&self) -> Option<&Param<Tensor<1>>> {
        self.0.floats().bias.as_ref()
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
    /// input has 2^30 values or more, or if rotated weights or blocks have.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.0.forward(input)
    }

    /// Drops the float weights. The outputs stay the same.
    ///
    /// # Panics
    ///
    /// If a size of the layer is zero, or this build has no kernels for its device.
    #[track_caller]
    pub fn into_frozen(self) -> FrozenLinear {
        or_panic(NAME, self.0.frozen())
    }
}

/// The layer gets [`LinearPrecision::Int8Rotated`].
impl From<Linear> for QuantizedLinear {
    fn from(linear: Linear) -> Self {
        Self(Rounded::new(linear, false, LinearPrecision::default()))
    }
}

impl From<QuantizedLinear> for Linear {
    fn from(layer: QuantizedLinear) -> Self {
        layer.0.into_floats()
    }
}

module_like_its_field!(QuantizedLinear);
display_on_one_line!(QuantizedLinear);

impl ModuleDisplayDefault for QuantizedLinear {
    fn content(&self, content: Content) -> Option<Content> {
        let content = self
            .0
            .floats()
            .custom_content(content.set_top_level_type(NAME))?;
        Some(content.add_debug_attribute("precision", &self.precision()))
    }

    fn num_params(&self) -> usize {
        Module::num_params(self)
    }
}
