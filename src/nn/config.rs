use std::fmt;

use burn::config::{Config, config_to_json};
use burn::nn::{Initializer, LinearConfig, LinearLayout};
use burn::tensor::Device;
use serde::{Deserialize, Serialize};

use super::{BackwardPrecision, FrozenLinear, LinearPrecision, QuantizedLinear};

/// The settings of Burn's [`LinearConfig`], with its defaults, and a precision.
///
/// A saved `LinearConfig` loads as one of these.
///
/// ```
/// use burn::prelude::*;
/// use burn_compress::{LinearPrecision, QuantizedLinearConfig};
///
/// let config = QuantizedLinearConfig::new(8, 4).with_bias(false);
/// let layer = config.with_precision(LinearPrecision::Int16).init(&Device::default());
/// assert_eq!(layer.weight().dims(), [8, 4]);
/// assert!(layer.bias().is_none());
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct QuantizedLinearConfig {
    /// The length of an input row.
    pub d_input: usize,
    /// The length of an output row.
    pub d_output: usize,
    /// Whether the layer adds a bias.
    pub bias: bool,
    /// How the weights and the bias are drawn.
    pub initializer: Initializer,
    /// How the float weights lie in memory and in records.
    pub layout: LinearLayout,
    /// What the layer multiplies.
    #[serde(default)]
    pub precision: LinearPrecision,
    /// What its backward pass multiplies.
    #[serde(default)]
    pub backward: BackwardPrecision,
}

// Not derived, because a derived config cannot load a file that lacks a field.
impl Config for QuantizedLinearConfig {}

impl fmt::Display for QuantizedLinearConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&config_to_json(self))
    }
}

impl QuantizedLinearConfig {
    /// An int8 layer with a bias.
    pub fn new(d_input: usize, d_output: usize) -> Self {
        LinearConfig::new(d_input, d_output).into()
    }

    /// Sets [`bias`](Self::bias).
    #[must_use]
    pub fn with_bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Sets [`initializer`](Self::initializer).
    #[must_use]
    pub fn with_initializer(self, initializer: Initializer) -> Self {
        Self {
            initializer,
            ..self
        }
    }

    /// Sets [`layout`](Self::layout).
    #[must_use]
    pub fn with_layout(self, layout: LinearLayout) -> Self {
        Self { layout, ..self }
    }

    /// Sets [`precision`](Self::precision).
    #[must_use]
    pub fn with_precision(self, precision: LinearPrecision) -> Self {
        Self { precision, ..self }
    }

    /// Sets [`backward`](Self::backward).
    #[must_use]
    pub fn with_backward(self, backward: BackwardPrecision) -> Self {
        Self { backward, ..self }
    }

    /// A layer with the weights that `Linear` would draw.
    pub fn init(&self, device: &Device) -> QuantizedLinear {
        let linear = LinearConfig::new(self.d_input, self.d_output)
            .with_bias(self.bias)
            .with_initializer(self.initializer.clone())
            .with_layout(self.layout);
        QuantizedLinear::from(linear.init(device))
            .with_precision(self.precision)
            .with_backward(self.backward)
    }

    /// A frozen layer of zeros, to load a saved one into. It never holds float weights.
    ///
    /// At the default precision it also loads a file of [`Int8`](LinearPrecision::Int8), and then has that precision.
    ///
    /// # Panics
    ///
    /// If a size is zero, or this build has no kernels for `device`.
    #[track_caller]
    pub fn init_frozen(&self, device: &Device) -> FrozenLinear {
        let dims = [self.d_input, self.d_output];
        FrozenLinear::zeros(dims, self.bias, self.precision, device)
    }
}

impl From<LinearConfig> for QuantizedLinearConfig {
    fn from(config: LinearConfig) -> Self {
        Self {
            d_input: config.d_input,
            d_output: config.d_output,
            bias: config.bias,
            initializer: config.initializer,
            layout: config.layout,
            precision: LinearPrecision::default(),
            backward: BackwardPrecision::default(),
        }
    }
}
