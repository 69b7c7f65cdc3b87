use crate::{Error, Result};

/// Where 1-bit quantization splits a column.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Threshold {
    /// At zero. Each side decodes to its own mean.
    #[default]
    Zero,
    /// At the column's mean. The sides decode to the mean ∓ the mean absolute deviation.
    Mean,
}

/// How quantization to 2 or more bits chooses a column's range.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RangeRule {
    /// The lowest level is the column's minimum and the highest is its maximum. Nothing is
    /// clipped, so the residual stays bounded.
    #[default]
    MinMax,
    /// Four times the root mean square on each side of zero, for compatibility with CNTK.
    ///
    /// Do not train with it: at 2 bits a constant column decodes to zero for ever, while its
    /// residual grows without bound.
    Cntk,
}

/// The width of the codes, and the rule that places their levels.
///
/// ```
/// use burn_compress::{Quantization, RangeRule, Threshold};
///
/// let signs = Quantization::new(1)?.with_threshold(Threshold::Mean);
/// let like_cntk = Quantization::new(4)?.with_range(RangeRule::Cntk);
/// assert_eq!((signs.bits(), like_cntk.bits()), (1, 4));
/// assert!(Quantization::new(3).is_err());
/// # Ok::<(), burn_compress::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantization {
    bits: u32,
    threshold: Threshold,
    range: RangeRule,
}

impl Quantization {
    /// Codes of `bits` bits, with [`Threshold::Zero`] and [`RangeRule::MinMax`].
    ///
    /// The width is 1, 2, 4, 8, 16, 32 or, for f64 only, 64. The full width of the float type
    /// stores each value exactly.
    pub fn new(bits: u32) -> Result<Self> {
        if !bits.is_power_of_two() || bits > 64 {
            let reason = format!("{bits} is not one of 1, 2, 4, 8, 16, 32 and 64");
            return Err(Error::setting("bits", reason));
        }
        Ok(Self::of_valid_width(bits))
    }

    pub(crate) fn of_valid_width(bits: u32) -> Self {
        Self {
            bits,
            threshold: Threshold::default(),
            range: RangeRule::default(),
        }
    }

    /// Sets the threshold. It matters only at 1 bit.
    #[must_use]
    pub fn with_threshold(self, threshold: Threshold) -> Self {
        Self { threshold, ..self }
    }

    /// Sets the range rule. It matters only at 2 or more bits.
    #[must_use]
    pub fn with_range(self, range: RangeRule) -> Self {
        Self { range, ..self }
    }

    /// Bits per value.
    pub fn bits(&self) -> u32 {
        self.bits
    }

    /// The statistic that the bounds follow from.
    pub(crate) fn statistic(&self) -> Statistic {
        match (self.bits, self.threshold, self.range) {
            (1, Threshold::Zero, _) => Statistic::SplitAtZero,
            (1, Threshold::Mean, _) => Statistic::SplitAtMean,
            (_, _, RangeRule::MinMax) => Statistic::Extremes,
            (_, _, RangeRule::Cntk) => Statistic::Squares,
        }
    }
}

/// What one pass over a column gathers, as up to four numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Statistic {
    /// The sum.
    Sum,
    /// The sums of the values below zero and of the rest, then their counts.
    SplitAtZero,
    /// The same about the mean, so a pass for `Sum` comes first.
    SplitAtMean,
    /// The minimum, the maximum, and a number that is zero unless some value is not finite.
    Extremes,
    /// The sum of squares.
    Squares,
}
