use super::{Columns, Precision};

/// One sign for each value of a matrix. Its size is its row's scale times its column's factor.
///
/// The matrix is cut into *bands* of whole rows, which are the "columns" of [`Columns`], and each
/// band into *tiles* that have scales of their own. A band's record has three parts, of u32 words:
///
/// - The signs. Bit `i` of word `group * width + j` is set if row `32 * group + i` is negative in
///   column `j`. Neighbouring values thus sit in neighbouring words, which suits SIMD lanes.
/// - One byte for each column: a float with five bits of exponent and three of mantissa.
/// - For each tile in turn, one bf16 for each row.
///
/// The factors, and each tile's scales, are padded to whole words. A scale times a factor is exact
/// and never subnormal, so every device decodes the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SignFormat {
    /// Values in a row.
    pub width: usize,
    pub precision: Precision,
}

impl SignFormat {
    /// With these sizes the scales and the factors each add a sixteenth to the signs.
    pub const BAND_ROWS: usize = 128;
    pub const TILE_WIDTH: usize = 256;
    /// The rows whose signs share a word.
    pub const GROUP_ROWS: usize = 32;

    /// A row's scale is this many times its best fit. At 1 the residual holds old gradients for too
    /// long. Below 2, what a row leaves is sure to be no larger than what it had.
    pub const GAIN: f32 = 1.3;
    /// A smaller scale is zero, and its row waits in the residual.
    pub const MIN_SCALE: f32 = 1.0 / (1u128 << 100) as f32;
    pub const MAX_SCALE: f32 = (1u128 << 118) as f32;
    /// A factor's code, if not zero, is the top 12 bits of its f32 less this. The highest stands for
    /// 256: a column that is all there is in its tile.
    pub const FACTOR_BIAS: u32 = 825;
    pub const FACTOR_SHIFT: u32 = 20;

    pub fn tiles(self) -> usize {
        self.width.div_ceil(Self::TILE_WIDTH)
    }

    /// The word at which the factors of a band of so many rows start.
    pub fn factors_at(self, rows: usize) -> usize {
        rows.div_ceil(Self::GROUP_ROWS) * self.width
    }

    /// The word at which one tile's scales start.
    pub fn scales_at(self, rows: usize, tile: usize) -> usize {
        self.factors_at(rows) + self.width.div_ceil(4) + tile * rows.div_ceil(2)
    }

    pub fn record_words(self, band_len: usize) -> usize {
        self.scales_at(band_len / self.width, self.tiles())
    }

    pub fn words(self, bands: &Columns) -> usize {
        bands.sum(|len| self.record_words(len))
    }

    /// Says why no encoder could have made `bytes`, which must already have the right length. Any
    /// signs and any factors will do.
    pub fn validate(self, mut bytes: &[u8], bands: &Columns) -> Result<(), String> {
        for (band, len) in bands.lens().enumerate() {
            let (record, rest) = bytes.split_at(4 * self.record_words(len));
            bytes = rest;
            for &half in record[4 * self.scales_at(len / self.width, 0)..]
                .as_chunks()
                .0
            {
                let bits = u32::from(u16::from_le_bytes(half)) << 16;
                let scale = f32::from_bits(bits);
                if bits != 0 && !(Self::MIN_SCALE..=Self::MAX_SCALE).contains(&scale) {
                    return Err(format!("band {band} has the scale {scale:e}"));
                }
            }
        }
        Ok(())
    }
}
