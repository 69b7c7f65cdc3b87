use std::fmt;
use std::str::FromStr;

use super::Codec;
use super::bf16::Bf16;
use super::dense::Dense;
use super::quantized::Quantized;
use crate::layout::Precision;
use crate::{Error, Quantization, Result};

/// How gradients travel between ranks. What a codec drops is kept and sent in later steps.
///
/// It parses from, and prints as, `none`, `bf16`, `1bit`, `2bit`, `4bit` or `8bit`.
///
/// ```
/// use burn_compress::Compression;
///
/// assert_eq!("4bit".parse::<Compression>()?, Compression::bits(4)?);
/// assert_eq!(Compression::one_bit().to_string(), "1bit");
/// # Ok::<(), burn_compress::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Compression(Kind);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Dense,
    Bf16,
    Quantized(Quantization),
}

impl Compression {
    /// Sends every value exactly: as f64 for f64 parameters, and as f32 for the others.
    pub fn none() -> Self {
        Self(Kind::Dense)
    }

    /// Rounds every value to bf16.
    pub fn bf16() -> Self {
        Self(Kind::Bf16)
    }

    /// Sends each value's sign, and for each block the mean of either sign.
    pub fn one_bit() -> Self {
        Self(Kind::Quantized(Quantization::of_valid_width(1)))
    }

    /// Sends 1, 2, 4 or 8 bits per value. Above 1 bit the levels are spread evenly from each
    /// block's minimum to its maximum.
    pub fn bits(bits: u32) -> Result<Self> {
        match bits {
            1 | 2 | 4 | 8 => Ok(Self(Kind::Quantized(Quantization::of_valid_width(bits)))),
            _ => Err(Error::setting(
                "bits",
                format!("{bits} is not one of 1, 2, 4 and 8"),
            )),
        }
    }

    pub(crate) fn codec(self, precision: Precision) -> Box<dyn Codec> {
        match self.0 {
            Kind::Dense => Box::new(Dense(precision)),
            Kind::Bf16 => Box::new(Bf16(precision)),
            Kind::Quantized(quantization) => Box::new(Quantized::new(quantization, precision)),
        }
    }

    /// The largest magnitude that is sure not to overflow inside the codec.
    pub(crate) fn largest_input(self, precision: Precision) -> f64 {
        // Room for a block's sum, and for residuals far above the gradients.
        const HEADROOM: f64 = (1u64 << 26) as f64;
        match self.0 {
            Kind::Dense => precision.max(),
            Kind::Bf16 => Precision::F32.max() / 2.0,
            Kind::Quantized(_) => precision.max() / HEADROOM,
        }
    }
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "none" => Ok(Self::none()),
            "bf16" => Ok(Self::bf16()),
            "1bit" => Self::bits(1),
            "2bit" => Self::bits(2),
            "4bit" => Self::bits(4),
            "8bit" => Self::bits(8),
            _ => Err(Error::setting(
                "compression",
                format!("`{name}` is not one of none, bf16, 1bit, 2bit, 4bit and 8bit"),
            )),
        }
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Kind::Dense => f.pad("none"),
            Kind::Bf16 => f.pad("bf16"),
            Kind::Quantized(quantization) => f.pad(&format!("{}bit", quantization.bits())),
        }
    }
}
