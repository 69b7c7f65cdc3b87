use std::fmt;

use burn::config::{Config, config_to_json};
use burn::nn::{Initializer, LinearConfig, LinearLayout};
use burn::tensor::{DType, Device};
use serde::{Deserialize, Serialize};

use super::{FrozenLinear, QuantizedLinear};
use crate::Result;
use crate::layout::{BlockCodes, Encoding, Product, Width};
use crate::ops::{BlockWeights, PackedWeights};

/// What a [`QuantizedLinear`] multiplies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum LinearPrecision {
    /// Weights and inputs in -127..=127, with a scale per output channel and per input row. One
    /// outlier makes its whole row coarse.
    #[default]
    Int8,
    /// Weights and inputs in -32767..=32767: nearly as exact as floats, at half their size.
    Int16,
    /// Int8 weights and float inputs, for inputs with outliers and for few rows on a GPU.
    Int8Weights,
    /// Int8 weights and inputs, rotated in blocks of 64 with a scale for each. It stands the
    /// outliers of pretrained models.
    Int8Blocks,
    /// [`Int8Blocks`](Self::Int8Blocks) with weights of 4 bits.
    Int4Blocks,
}

pub(super) enum Scheme {
    Lines(Product),
    Blocks(BlockCodes),
}

impl LinearPrecision {
    pub(super) fn scheme(self) -> Scheme {
        let input = match self {
            Self::Int8 => Some(Encoding::PerLine(Width::I8)),
            Self::Int16 => Some(Encoding::PerLine(Width::I16)),
            Self::Int8Weights => None,
            Self::Int8Blocks => return Scheme::Blocks(BlockCodes::Int8),
            Self::Int4Blocks => return Scheme::Blocks(BlockCodes::Int4),
        };
        Scheme::Lines(Product {
            input,
            is_input_scale_first: false,
        })
    }

    /// The name of the codes in a record. It carries the format's version, because a missing name
    /// is the one fault that a module can make Burn's loaders report.
    pub(crate) fn codes_name(self) -> &'static str {
        match self {
            Self::Int8 | Self::Int8Weights => "int8_codes_v1",
            Self::Int16 => "int16_codes_v1",
            Self::Int8Blocks => "int8_blocks_v1",
            Self::Int4Blocks => "int4_blocks_v1",
        }
    }

    pub(crate) fn codes_dtype(self) -> DType {
        match self.scheme() {
            Scheme::Lines(product) => product.width().dtype(),
            Scheme::Blocks(_) => DType::I32,
        }
    }

    pub(crate) fn is_in_blocks(self) -> bool {
        matches!(self.scheme(), Scheme::Blocks(_))
    }

    /// Whether a layer of these inputs and outputs can have this precision on `device`.
    pub(crate) fn check(self, dims: [usize; 2], device: &Device) -> Result<()> {
        match self.scheme() {
            Scheme::Lines(_) => PackedWeights::check(dims, device),
            Scheme::Blocks(_) => BlockWeights::check(dims, device),
        }
    }
}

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
        Self {
            d_input: config.d_input,
            d_output: config.d_output,
            bias: config.bias,
            initializer: config.initializer,
            layout: config.layout,
            precision: LinearPrecision::default(),
        }
    }
}
