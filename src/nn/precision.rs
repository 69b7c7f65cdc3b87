use burn::tensor::{DType, Device};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::layout::{BlockCodes, Encoding, Product, Width};
use crate::ops::{BlockWeights, PackedWeights, RotatedWeights};

/// What a [`QuantizedLinear`](crate::QuantizedLinear) multiplies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum LinearPrecision {
    /// Weights and inputs in -127..=127, with a scale per output channel and per input row. One
    /// outlier makes its whole row coarse.
    Int8,
    /// Weights and inputs in -32767..=32767: nearly as exact as floats, at half their size.
    Int16,
    /// Int8 weights and float inputs, for inputs with outliers and for few rows on a GPU.
    Int8Weights,
    /// Int8 weights and inputs, rotated in blocks of 64 with a scale for each. It is slower than
    /// [`Int8Rotated`](Self::Int8Rotated), and better if groups of inputs differ much in size.
    Int8Blocks,
    /// [`Int8Blocks`](Self::Int8Blocks) with weights of 4 bits.
    Int4Blocks,
    /// The product of [`Int8`](Self::Int8), after both sides are evened out and rotated. It stands the
    /// outliers of pretrained models, with no sample data. Pruned or masked weights keep their zeros: they
    /// are not rotated, and their inputs stay floats.
    #[default]
    Int8Rotated,
}

pub(super) enum Scheme {
    Lines(Product),
    Rotated,
    Blocks(BlockCodes),
}

impl LinearPrecision {
    pub(crate) const ALL: [Self; 6] = [
        Self::Int8Rotated,
        Self::Int8,
        Self::Int16,
        Self::Int8Weights,
        Self::Int8Blocks,
        Self::Int4Blocks,
    ];

    pub(super) fn scheme(self) -> Scheme {
        let input = match self {
            Self::Int8 => Some(Encoding::PerLine(Width::I8)),
            Self::Int16 => Some(Encoding::PerLine(Width::I16)),
            Self::Int8Weights => None,
            Self::Int8Rotated => return Scheme::Rotated,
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
            Self::Int8Rotated => "int8_rotated_v1",
            Self::Int8Blocks => "int8_blocks_v1",
            Self::Int4Blocks => "int4_blocks_v1",
        }
    }

    pub(crate) fn codes_dtype(self) -> DType {
        match self.scheme() {
            Scheme::Lines(product) => product.width().dtype(),
            Scheme::Rotated => DType::I8,
            Scheme::Blocks(_) => DType::I32,
        }
    }

    pub(crate) fn suits_a_table(self) -> bool {
        !matches!(self.scheme(), Scheme::Lines(_))
    }

    /// Whether a layer of these inputs and outputs can have this precision on `device`.
    pub(crate) fn check(self, dims: [usize; 2], device: &Device) -> Result<()> {
        match self.scheme() {
            Scheme::Lines(_) => PackedWeights::check(dims, device),
            Scheme::Rotated => RotatedWeights::check(dims, device),
            Scheme::Blocks(_) => BlockWeights::check(dims, device),
        }
    }
}
