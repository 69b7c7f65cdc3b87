use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// How the selected values are stored. What rounding drops goes into the residual.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ValueFormat {
    /// 32 bits, exact for f32.
    F32,
    /// 16 bits, rounded to nearest.
    Bf16,
    /// 8 bits, in 127ths of the block's largest magnitude, which takes 32 bits more.
    Int8,
    /// 3 bits, in thirds of the block's largest magnitude, which takes 32 bits more.
    Int3,
}

impl ValueFormat {
    pub(crate) fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::Bf16 => 16,
            Self::Int8 => 8,
            Self::Int3 => 3,
        }
    }

    /// Finite values beyond this are sent as this, and the rest stays in the residual.
    pub(crate) fn largest(self) -> f32 {
        match self {
            Self::F32 => f32::MAX,
            Self::Bf16 | Self::Int8 | Self::Int3 => f32::from_bits(0x7f7f_0000),
        }
    }

    /// Whether a code is a signed count of steps, and the block's largest magnitude is the top one.
    pub(crate) fn is_scaled(self) -> bool {
        matches!(self, Self::Int8 | Self::Int3)
    }

    /// The largest code of a scaled format.
    pub(crate) fn top(self) -> f32 {
        ((1u32 << (self.bits() - 1)) - 1) as f32
    }

    /// Words before a record's entries.
    pub(crate) fn header_words(self) -> usize {
        usize::from(self.is_scaled())
    }
}

/// How many values to select, among which, and how to store them.
///
/// A block with fewer than `k` values gives them all, and `k = 0` gives nothing.
///
/// ```
/// use burn_compress::{TopK, ValueFormat};
///
/// let five_of_every_512 = TopK::per_block(5).with_values(ValueFormat::Bf16);
/// let two_of_every_four = TopK::per_block(2).with_block_size(4)?;
/// let thousand_of_all = TopK::global(1000);
/// # Ok::<(), burn_compress::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopK {
    pub(crate) k: usize,
    pub(crate) block_size: Option<usize>,
    pub(crate) values: ValueFormat,
}

impl TopK {
    /// `k` values, as f32, of every 512 consecutive ones in the flattened tensor.
    pub fn per_block(k: usize) -> Self {
        Self {
            block_size: Some(512),
            ..Self::global(k)
        }
    }

    /// `k` values, as f32, of the whole tensor.
    pub fn global(k: usize) -> Self {
        Self {
            k,
            block_size: None,
            values: ValueFormat::F32,
        }
    }

    /// Selects in blocks of this many values, which must be at least 1.
    pub fn with_block_size(self, block_size: usize) -> Result<Self> {
        match block_size {
            0 => Err(Error::setting("block size", "it must be at least 1")),
            _ => Ok(Self {
                block_size: Some(block_size),
                ..self
            }),
        }
    }

    /// Sets how the values are stored.
    #[must_use]
    pub fn with_values(self, values: ValueFormat) -> Self {
        Self { values, ..self }
    }
}
