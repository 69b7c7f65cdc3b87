use super::{Columns, Precision};

/// A code of a few bits for each value of a matrix. The value is its code, times its row's scale,
/// times its column's factor. One bit stands for 1 or, if set, for -1. More are in two's complement.
///
/// The matrix is cut into *bands* of rows, which are the "columns" of [`Columns`], and each band into
/// *tiles* that have scales of their own. With several bits, the last row may be short. A band's
/// record has three parts, of u32 words:
///
/// - The codes. Those of a column follow each other from the low bit up, and word `i` of column `j` is
///   word `i * width + j`. Neighbouring values thus sit in neighbouring words, which suits SIMD lanes.
/// - One byte for each column: a float with five bits of exponent and three of mantissa.
/// - For each tile in turn, one bf16 for each row.
///
/// The factors, and each tile's scales, are padded to whole words. A value is exact and never
/// subnormal, so every device decodes the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BandFormat {
    /// Values in a row.
    pub width: usize,
    /// From 1 to 4, or 8 for a residual that stays on its rank.
    pub bits: usize,
    pub precision: Precision,
}

impl BandFormat {
    /// With these sizes the scales and the factors each add a sixteenth to signs.
    pub const SIGN_ROWS: usize = 128;
    pub const TILE_WIDTH: usize = 256;
    /// The rows whose codes fill whole words. With several bits, a band has no more.
    pub const GROUP_ROWS: usize = 32;

    /// Under signs, a row's scale is this many times its best fit. At 1 the residual holds old gradients
    /// for too long. Below 2, what a row leaves is sure to be no larger than what it had.
    pub const GAIN: f32 = 1.3;
    /// A smaller scale is zero, and its row waits in the residual.
    pub const MIN_SCALE: f32 = 1.0 / (1u128 << 100) as f32;
    /// A factor's code, if not zero, is the top 12 bits of its f32 less this. The highest stands for
    /// 256: a column that is all there is in its tile.
    pub const FACTOR_BIAS: u32 = 825;
    pub const FACTOR_SHIFT: u32 = 20;

    pub fn band_rows(self) -> usize {
        match self.bits {
            1 => Self::SIGN_ROWS,
            _ => Self::GROUP_ROWS,
        }
    }

    /// With this scale, no code and no factor overflows.
    pub const fn max_scale(bits: usize) -> f32 {
        (1u128 << (119 - bits)) as f32
    }

    /// The largest code of several bits.
    pub const fn top(bits: usize) -> f32 {
        ((1 << (bits - 1)) - 1) as f32
    }

    /// The code that a column's largest value is meant to get. Its factor is rounded by up to a sixteenth,
    /// which must not take it past the top one.
    pub const fn reach(bits: usize) -> f32 {
        if bits == 8 { 119.0 } else { Self::top(bits) }
    }

    /// What a value is multiplied by before it is rounded. With only three levels, the nearest one would
    /// shrink a normal input by 6%, and so delay it.
    pub const fn lean(bits: usize) -> f32 {
        if bits == 2 { 1.0625 } else { 1.0 }
    }

    pub fn tiles(self) -> usize {
        self.width.div_ceil(Self::TILE_WIDTH)
    }

    pub fn rows(self, band_len: usize) -> usize {
        band_len.div_ceil(self.width)
    }

    /// The word at which the factors of a band of so many rows start.
    pub fn factors_at(self, rows: usize) -> usize {
        (rows * self.bits).div_ceil(32) * self.width
    }

    /// The word at which one tile's scales start.
    pub fn scales_at(self, rows: usize, tile: usize) -> usize {
        self.factors_at(rows) + self.width.div_ceil(4) + tile * rows.div_ceil(2)
    }

    pub fn record_words(self, band_len: usize) -> usize {
        self.scales_at(self.rows(band_len), self.tiles())
    }

    pub fn words(self, bands: &Columns) -> usize {
        bands.sum(|len| self.record_words(len))
    }

    /// Says why no encoder could have made `bytes`, which must already have the right length. Any
    /// codes and any factors will do.
    pub fn validate(self, mut bytes: &[u8], bands: &Columns) -> Result<(), String> {
        let sound = Self::MIN_SCALE..=Self::max_scale(self.bits);
        for (band, len) in bands.lens().enumerate() {
            let (record, rest) = bytes.split_at(4 * self.record_words(len));
            bytes = rest;
            for &half in record[4 * self.scales_at(self.rows(len), 0)..]
                .as_chunks()
                .0
            {
                let bits = u32::from(u16::from_le_bytes(half)) << 16;
                let scale = f32::from_bits(bits);
                if bits != 0 && !sound.contains(&scale) {
                    return Err(format!("band {band} has the scale {scale:e}"));
                }
            }
        }
        Ok(())
    }
}
