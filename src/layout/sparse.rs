use super::{Columns, Precision, ValueFormat};

/// How many values a column gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Quota {
    Count(usize),
    /// `times` the nearest whole share of the column, so that no column is left out.
    Density {
        density: f64,
        times: usize,
    },
}

/// A column's sparse record, in 32-bit words: for scaled values the largest magnitude, then a
/// stream of bits from the low end up. It holds an index and a value for each entry, by rising
/// index. An index has just the bits that the column's length needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct SparseFormat {
    pub quota: Quota,
    pub values: ValueFormat,
    pub precision: Precision,
}

impl SparseFormat {
    pub fn entries(self, column_len: usize) -> usize {
        let wanted = match self.quota {
            Quota::Count(count) => count,
            Quota::Density { density, times } => ((density * column_len as f64).round() as usize)
                .max(1)
                .saturating_mul(times),
        };
        wanted.min(column_len)
    }

    pub fn index_bits(column_len: usize) -> usize {
        column_len.next_power_of_two().ilog2() as usize
    }

    fn stream_bits(self, column_len: usize) -> usize {
        self.entries(column_len) * (Self::index_bits(column_len) + self.values.bits())
    }

    pub fn record_words(self, column_len: usize) -> usize {
        match self.stream_bits(column_len) {
            0 => 0,
            bits => self.values.header_words() + bits.div_ceil(32),
        }
    }

    pub fn words(self, columns: &Columns) -> usize {
        columns.sum(|len| self.record_words(len))
    }

    /// Each entry's index and value. `word` reads a word of the record.
    #[inline]
    pub fn read(
        self,
        word: impl Fn(usize) -> u32,
        column_len: usize,
    ) -> impl Iterator<Item = (usize, f32)> {
        let (index_bits, value_bits) = (Self::index_bits(column_len), self.values.bits());
        let largest = f32::from_bits(word(0));
        let field = move |start: usize, bits: usize| {
            let first = self.values.header_words() + start / 32;
            let high = if start % 32 + bits > 32 {
                word(first + 1)
            } else {
                0
            };
            let pair = u64::from(high) << 32 | u64::from(word(first));
            (pair >> (start % 32) & ((1 << bits) - 1)) as u32
        };
        (0..self.entries(column_len)).map(move |entry| {
            let start = entry * (index_bits + value_bits);
            let code = field(start + index_bits, value_bits);
            (
                field(start, index_bits) as usize,
                self.value_of(code, largest),
            )
        })
    }

    #[inline]
    pub fn value_of(self, code: u32, largest: f32) -> f32 {
        match self.values {
            ValueFormat::F32 => f32::from_bits(code),
            ValueFormat::Bf16 => f32::from_bits(code << 16),
            scaled => {
                let unused = 32 - scaled.bits();
                ((code << unused) as i32 >> unused) as f32 * (largest * (1.0 / scaled.top()))
            }
        }
    }

    /// Each column's length and record. There must be some entries, and `bytes` of the right length.
    pub fn records<'a>(
        self,
        mut bytes: &'a [u8],
        columns: &'a Columns,
    ) -> impl Iterator<Item = (usize, impl Fn(usize) -> u32 + Copy)> {
        columns.lens().map(move |len| {
            let (record, rest) = bytes.split_at(4 * self.record_words(len));
            bytes = rest;
            (len, move |word: usize| {
                u32::from_le_bytes(record.as_chunks().0[word])
            })
        })
    }

    /// Says why no selection could have made `bytes`, which must already have the right length.
    pub fn validate(self, bytes: &[u8], columns: &Columns) -> Result<(), String> {
        if bytes.is_empty() {
            return Ok(());
        }
        for (block, (len, word)) in self.records(bytes, columns).enumerate() {
            self.validate_record(word, len)
                .map_err(|reason| format!("block {block} has {reason}"))?;
        }
        Ok(())
    }

    fn validate_record(self, word: impl Fn(usize) -> u32 + Copy, len: usize) -> Result<(), String> {
        let mut previous = None;
        for (index, value) in self.read(word, len) {
            match previous.replace(index) {
                _ if index >= len => return Err(format!("index {index}, beyond its {len} values")),
                Some(previous) if previous == index => {
                    return Err(format!("index {index} repeated"));
                }
                Some(previous) if previous > index => {
                    return Err(format!("index {index} after {previous}"));
                }
                _ if !value.is_finite() => return Err(format!("{value} at index {index}")),
                _ => {}
            }
        }
        match self.stream_bits(len) % 32 {
            used if used > 0 && word(self.record_words(len) - 1) >> used != 0 => {
                Err("bits set after its last entry".into())
            }
            _ => Ok(()),
        }
    }
}
