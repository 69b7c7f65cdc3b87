use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::Codec;
use super::bf16::Bf16;
use super::dense::Dense;
use super::quantized::Quantized;
use super::sparse::Sparse;
use crate::layout::{Columns, Precision, Quota, SparseFormat, ValueFormat};
use crate::{Error, Quantization, Result};

/// How gradients travel between ranks. What a codec drops is kept and sent in later steps.
///
/// It parses from, and prints as, `none`, `bf16`, `1bit`, `2bit`, `4bit`, `8bit` or
/// `topk:DENSITY`. A bare `topk` has density 0.01.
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
    /// `times` is above 1 only for the sums.
    TopK {
        density: f64,
        times: usize,
        values: ValueFormat,
    },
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

    /// Sends the largest magnitudes in each block, as bf16 with their indices.
    ///
    /// `density` is the share of values sent, above 0 and at most 1. It is rounded to a whole
    /// number of values per block, and at least one. A tensor goes whole, as bf16, if that is
    /// no larger.
    pub fn top_k(density: f64) -> Result<Self> {
        if density > 0.0 && density <= 1.0 {
            return Ok(Self(Kind::TopK {
                density,
                times: 1,
                values: ValueFormat::Bf16,
            }));
        }
        Err(Error::setting(
            "density",
            format!("{density} is not in (0, 1]"),
        ))
    }

    /// The density when `progress`, from 0 to 1, of the warm-up has passed. It halves in equal
    /// stages from at most a quarter, since each change plans the buckets again.
    pub(crate) fn warming_up(mut self, progress: f64) -> Self {
        if let Kind::TopK { density, .. } = &mut self.0 {
            let halvings = (0.25 / *density).log2().floor().max(0.0);
            *density *= (halvings * (1.0 - progress.min(1.0))).ceil().exp2();
        }
        self
    }

    /// This codec for one stage of one tensor, with top-K's values and `times` its quota.
    pub(crate) fn fitted(
        self,
        columns: &Columns,
        precision: Precision,
        values: ValueFormat,
        times: usize,
    ) -> Self {
        let Kind::TopK { density, .. } = self.0 else {
            return self;
        };
        let sparse = Self(Kind::TopK {
            density,
            times,
            values,
        });
        let dense = match values {
            ValueFormat::F32 => Self::none(),
            ValueFormat::Bf16 | ValueFormat::Int8 => Self::bf16(),
        };
        let bytes = |compression: Self| {
            let codec = compression.codec(precision);
            columns.sum(|len| codec.column_bytes(len))
        };
        if bytes(sparse) < bytes(dense) {
            sparse
        } else {
            dense
        }
    }

    pub(crate) fn codec(self, precision: Precision) -> Box<dyn Codec> {
        match self.0 {
            Kind::Dense => Box::new(Dense(precision)),
            Kind::Bf16 => Box::new(Bf16(precision)),
            Kind::Quantized(quantization) => Box::new(Quantized::new(quantization, precision)),
            Kind::TopK {
                density,
                times,
                values,
            } => {
                let quota = Quota::Density { density, times };
                Box::new(Sparse(SparseFormat {
                    quota,
                    values,
                    precision,
                }))
            }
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
            Kind::TopK { .. } => Precision::F32.max() / HEADROOM,
        }
    }
}

/// 4 bits.
impl Default for Compression {
    fn default() -> Self {
        Self(Kind::Quantized(Quantization::of_valid_width(4)))
    }
}

/// As its name.
impl Serialize for Compression {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Compression {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(de::Error::custom)
    }
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        if let Some(Ok(density)) = name.strip_prefix("topk:").map(str::parse) {
            return Self::top_k(density);
        }
        match name {
            "topk" => Self::top_k(0.01),
            "none" => Ok(Self::none()),
            "bf16" => Ok(Self::bf16()),
            "1bit" => Self::bits(1),
            "2bit" => Self::bits(2),
            "4bit" => Self::bits(4),
            "8bit" => Self::bits(8),
            _ => Err(Error::setting(
                "compression",
                format!(
                    "`{name}` is not one of none, bf16, 1bit, 2bit, 4bit, 8bit and topk[:DENSITY]"
                ),
            )),
        }
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Kind::Dense => f.pad("none"),
            Kind::Bf16 => f.pad("bf16"),
            Kind::TopK { density, .. } => f.pad(&format!("topk:{density}")),
            Kind::Quantized(quantization) => f.pad(&format!("{}bit", quantization.bits())),
        }
    }
}
