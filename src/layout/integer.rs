//! Symmetric integer codes, and the products made of them.
//!
//! With `largest` the greatest magnitude that shares a scale, and `top` the greatest code:
//! `factor = top / largest`, `code = round(value * factor)` with halves away from zero, and
//! `scale = 1 / factor`. That is CNTK's order of operations.

use burn::tensor::DType;

/// The size of a code. Codes fill 32-bit words from the low end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Width {
    I8,
    I16,
}

impl Width {
    /// A row is padded with zeros to whole chunks of this many words, which a GPU loads at once.
    pub const CHUNK_WORDS: usize = 4;

    /// The longest row of int8 codes whose products always add up within an i32, even if the
    /// weights of a foreign file are all -128.
    pub const I32_ROW_WORDS: usize = 1 << 15;

    pub fn dtype(self) -> DType {
        match self {
            Self::I8 => DType::I8,
            Self::I16 => DType::I16,
        }
    }

    pub fn bits(self) -> usize {
        8 * self.dtype().size()
    }

    pub fn per_word(self) -> usize {
        32 / self.bits()
    }

    pub fn row_words(self, len: usize) -> usize {
        len.div_ceil(self.per_word())
            .next_multiple_of(Self::CHUNK_WORDS)
    }
}

/// How a matrix becomes codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    /// A scale for each row of an input, or each column of weights.
    PerLine(Width),
    /// CNTK's: 16 bits with one scale, and the top `shift` bits left unused.
    Whole { shift: u32 },
}

impl Encoding {
    pub fn width(self) -> Width {
        match self {
            Self::PerLine(width) => width,
            Self::Whole { .. } => Width::I16,
        }
    }

    /// What the largest magnitude becomes, before rounding. It is exact in f32.
    pub fn top(self) -> f64 {
        let full = f64::from((1u32 << (self.width().bits() - 1)) - 1);
        match self {
            Self::PerLine(_) => full,
            Self::Whole { shift } => full / f64::from(1u32 << shift),
        }
    }
}

/// How an input is multiplied with packed weights.
///
/// An output is `sum * first * second + bias`, where the two scales come in a fixed order so that
/// CNTK's rounding can be matched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Product {
    /// Of the weights' width. `None` leaves an f32 input as it is, against int8 weights.
    pub input: Option<Encoding>,
    pub is_input_scale_first: bool,
}

impl Product {
    /// Int8 rows with a scale for each.
    pub const INT8: Self = Self {
        input: Some(Encoding::PerLine(Width::I8)),
        is_input_scale_first: false,
    };

    /// Float rows, and int8 weights.
    pub const FLOAT_INPUT: Self = Self {
        input: None,
        is_input_scale_first: false,
    };

    /// A first scale above this goes second, since a 64-bit sum times it could overflow f32.
    pub const HUGE_SCALE: f32 = (1u128 << 64) as f32;

    pub fn width(self) -> Width {
        self.input.map_or(Width::I8, Encoding::width)
    }
}
