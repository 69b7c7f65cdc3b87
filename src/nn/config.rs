use burn::config::Config;
use burn::nn::{Initializer, LinearConfig, LinearLayout};
use burn::tensor::Device;
use serde::{Deserialize, Serialize};

use super::{FrozenLinear, QuantizedLinear};
use crate::layout::{Encoding, Product, Width};

/// What a [`QuantizedLinear`] multiplies. Weights always have a scale per output channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum LinearPrecision {
    /// Weights and inputs in -127..=127, with a scale per input row. The fastest.
    #[default]
    Int8,
    /// Weights and inputs in -32767..=32767: nearly as exact as floats, at half their size.
    Int16,
    /// Int8 weights and float inputs, for inputs with outliers and for few rows on a GPU.
    Int8Weights,
}

impl LinearPrecision {
    pub(super) fn product(self) -> Product {
        let input = match self {
            Self::Int8 => Some(Encoding::PerLine(Width::I8)),
            Self::Int16 => Some(Encoding::PerLine(Width::I16)),
            Self::Int8Weights => None,
        };
        Product {
            input,
            is_input_scale_first: false,
        }
    }

    pub(super) fn width(self) -> Width {
        self.product().width()
    }
}

/// The settings of Burn's [`LinearConfig`], with its defaults, and a precision.
#[derive(Config, Debug)]
pub struct QuantizedLinearConfig {
    /// The length of an input row.
    pub d_input: usize,
    /// The length of an output row.
    pub d_output: usize,
    /// Whether the layer adds a bias.
    #[config(default = true)]
    pub bias: bool,
    /// How the weights and the bias are drawn.
    #[config(default = "LinearConfig::new(0, 0).initializer")]
    pub initializer: Initializer,
    /// How the float weights lie in memory and in records.
    #[config(default = "LinearLayout::Row")]
    pub layout: LinearLayout,
    /// What the layer multiplies.
    #[config(default = "LinearPrecision::Int8")]
    pub precision: LinearPrecision,
}

impl QuantizedLinearConfig {
    /// A layer with the weights that `Linear` would draw.
    pub fn init(&self, device: &Device) -> QuantizedLinear {
        let linear = LinearConfig::new(self.d_input, self.d_output)
            .with_bias(self.bias)
            .with_initializer(self.initializer.clone())
            .with_layout(self.layout);
        QuantizedLinear::from(linear.init(device)).with_precision(self.precision)
    }

    /// A frozen layer of zeros, to load a saved one into. It never holds float weights.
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
        Self::new(config.d_input, config.d_output)
            .with_bias(config.bias)
            .with_initializer(config.initializer)
            .with_layout(config.layout)
    }
}
