//! Weights and inputs in rotated blocks of 64, each with its own scale. `docs/formats.md` has the
//! stored form.
//!
//! An input's *terms* are the mean of its weights and a factor, as two bf16 in a word. A weight
//! loses that mean and is divided by the factor, and the input is multiplied by it. Both sides then
//! go through a Hadamard transform, which keeps their product and spreads an outlier over its block.

use super::Width;

/// The size of a weight's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum BlockCodes {
    Int8,
    /// An index into [`Blocks::LEVELS`].
    Int4,
}

impl BlockCodes {
    pub fn block_words(self) -> usize {
        match self {
            Self::Int8 => Blocks::STEPS,
            Self::Int4 => Blocks::STEPS / 2,
        }
    }
}

/// The weights of one output channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Blocks {
    pub codes: BlockCodes,
    /// The number of inputs. The last block is filled up with zeros.
    pub len: usize,
}

impl Blocks {
    pub const LEN: usize = 64;
    /// Words of int8 codes in a block. Word `j` has values `j`, `j + 16`, `j + 32` and `j + 48`.
    pub const STEPS: usize = 16;

    /// Spaced for normal values, which is what the transform gives. They are lopsided, so that a
    /// negative scale offers a second set.
    pub const LEVELS: [i8; 16] = [
        -65, -51, -40, -31, -23, -15, -8, -2, 5, 11, 18, 25, 33, 42, 54, 72,
    ];
    /// The size of the level that suits a value of one standard deviation.
    pub const LEVEL_DEVIATION: f32 = 25.3;
    /// The search for a block's scale starts from that, times each of these and their negatives.
    pub const FIRST_TRIAL: f32 = 0.82;
    pub const TRIAL_STEP: f32 = 0.06;
    pub const TRIALS: usize = 8;

    /// x86 without VNNI adds a *group* of eight products in 16 bits: those of one half of words
    /// `j`, `j + 4`, `j + 8` and `j + 12`. These bound the norms of a group before rounding, which
    /// adds up to 1.42. Their product then fits.
    pub const INPUT_NORM: f32 = 158.5;
    pub const WEIGHT_NORM: f32 = 202.5;
    /// Bounds each code. For inputs it also bounds the sum of each half of a word, which x86
    /// multiplies by up to 255.
    pub const TOP: f32 = 127.0;

    pub fn count(self) -> usize {
        self.len.div_ceil(Self::LEN)
    }

    pub fn code_words(self) -> usize {
        self.count() * self.codes.block_words()
    }

    /// Scales are bf16, two to a word.
    pub fn scale_words(self) -> usize {
        self.count().div_ceil(2)
    }

    /// How to pack the rows of codes and of scales. As `I16`, words stay as they are.
    pub fn panel_widths(self) -> [Width; 2] {
        match self.codes {
            BlockCodes::Int8 => [Width::I8, Width::I16],
            BlockCodes::Int4 => [Width::I16; 2],
        }
    }

    /// Above this, a value is nearer to level `index` than to the one before.
    pub fn threshold(index: usize) -> f32 {
        (f32::from(Self::LEVELS[index - 1]) + f32::from(Self::LEVELS[index])) / 2.0
    }
}
