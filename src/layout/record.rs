use super::{Columns, Precision};
use crate::{Error, Result};

/// CNTK's column record: the lower bound, the upper bound, then `n` words of codes.
///
/// Value `i` lives in word `i % n`, in slot `i / n` from the low end. Neighbouring values thus
/// sit in neighbouring words, which suits SIMD lanes and coalesced loads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RecordFormat {
    pub bits: u32,
    pub precision: Precision,
}

impl RecordFormat {
    /// Words before the codes.
    pub const BOUNDS: usize = 2;
    /// A narrower range than this has a single level, its lower bound.
    pub const MIN_RANGE: f32 = 1e-36;

    pub fn new(bits: u32, precision: Precision) -> Result<Self> {
        if !bits.is_power_of_two() || bits > precision.bits() {
            let (limit, float) = (precision.bits(), precision.float().name());
            let reason = format!("{float} takes a power of two from 1 to {limit}, not {bits}");
            return Err(Error::setting("bits", reason));
        }
        Ok(Self { bits, precision })
    }

    /// Whether a code is the value's own bit pattern.
    pub fn is_verbatim(self) -> bool {
        self.bits == self.precision.bits()
    }

    /// Codes in a word.
    pub fn slots(self) -> usize {
        (self.precision.bits() / self.bits) as usize
    }

    pub fn top_code(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    /// Cells between the bounds. Above 1 bit the top code lies beyond the upper bound.
    pub fn cells(self) -> u64 {
        self.top_code().max(2)
    }

    pub fn code_words(self, column_len: usize) -> usize {
        column_len.div_ceil(self.slots())
    }

    pub fn record_words(self, column_len: usize) -> usize {
        Self::BOUNDS + self.code_words(column_len)
    }

    pub fn words(self, columns: &Columns) -> usize {
        columns.sum(|len| self.record_words(len))
    }

    /// The size of `count` records, or `None` if the shape cannot exist.
    pub fn checked_bytes(self, count: usize, column_len: usize) -> Option<usize> {
        isize::try_from(count.max(1).checked_mul(column_len)?).ok()?;
        let words = self.record_words(column_len).checked_mul(count)?;
        words.checked_mul(self.precision.bytes())
    }

    /// The bounds at the start of `record`.
    pub fn read_bounds(self, record: &[u8]) -> (f64, f64) {
        let bound = |index| self.precision.value_of(self.read_word(record, index));
        (bound(0), bound(1))
    }

    fn read_word(self, record: &[u8], index: usize) -> u64 {
        let size = self.precision.bytes();
        self.precision.read_word(&record[index * size..][..size])
    }

    /// Says why no quantizer could have made `bytes`, which must already have the right length.
    pub fn validate(self, mut bytes: &[u8], columns: &Columns) -> Result<(), String> {
        // At full width the bounds go unused and no bit is spare.
        if self.is_verbatim() {
            return Ok(());
        }
        for (column, len) in columns.lens().enumerate() {
            let (record, rest) = bytes.split_at(self.record_words(len) * self.precision.bytes());
            bytes = rest;
            self.validate_bounds(record, len)
                .and_then(|()| self.validate_spare_bits(record, len))
                .map_err(|reason| format!("column {column} has {reason}"))?;
        }
        Ok(())
    }

    fn validate_bounds(self, record: &[u8], len: usize) -> Result<(), String> {
        let (lower, upper) = self.read_bounds(record);
        let range = upper - lower;
        if range.is_nan() || range.abs() > self.precision.max() {
            return Err(format!(
                "bounds {lower:e} and {upper:e}, not a finite range"
            ));
        }
        // With the mean threshold, rounding in the sums can cross a near-constant column's bounds.
        let slack = match self.bits {
            1 => 4.0 * len as f64 * self.precision.epsilon() * lower.abs(),
            _ => 0.0,
        };
        if range < -slack {
            return Err(format!("lower bound {lower:e} above upper bound {upper:e}"));
        }
        Ok(())
    }

    fn validate_spare_bits(self, record: &[u8], len: usize) -> Result<(), String> {
        if len.is_multiple_of(self.slots()) {
            return Ok(());
        }
        let words = self.code_words(len);
        for word in 0..words {
            let used_bits = (len - word).div_ceil(words) as u32 * self.bits;
            let spare = self
                .read_word(record, Self::BOUNDS + word)
                .unbounded_shr(used_bits);
            if spare != 0 {
                return Err(format!("codes beyond its {len} values"));
            }
        }
        Ok(())
    }
}
