use super::Precision;

/// A matrix as the sum of `rank` products of a *left* vector, with one value for each row, and a
/// *right* vector, with one for each column. A *factor* is the vectors of one side, back to back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LowRank {
    pub rows: usize,
    pub width: usize,
    pub rank: usize,
    pub precision: Precision,
}

impl LowRank {
    pub fn left_len(self) -> usize {
        self.rank * self.rows
    }

    pub fn right_len(self) -> usize {
        self.rank * self.width
    }

    /// The rows that one task adds up. All tasks' sums then take a sixteenth of the matrix.
    pub fn band_rows(self) -> usize {
        16 * self.rank.max(4)
    }
}

/// How to make sets of vectors orthonormal, each set by itself. A vector is first divided by its
/// largest magnitude, so that no square overflows or vanishes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Basis {
    /// The values in a vector.
    pub len: usize,
    /// The vectors in a set.
    pub rank: usize,
    /// The size of a fixed pattern from -1 to 1, which is added next.
    pub noise: f32,
    pub precision: Precision,
}

impl Basis {
    /// No vector is divided by less.
    pub const LEAST_DIVISOR: f32 = 1.0 / (1u128 << 100) as f32;
    /// A vector that keeps a smaller share of its squares beside the earlier ones is only their
    /// rounding error, and becomes zero.
    pub const LEAST_SHARE: f32 = 1.0 / (1u32 << 28) as f32;
    /// The pattern at index `i` of a set starts from `i + 1`. For each of these in turn, it is multiplied
    /// and has its high half xored onto its low half. The high 16 bits are the result.
    pub const MIXERS: [u32; 2] = [0x9e37_79b1, 0x85eb_ca6b];

    pub fn set_len(self) -> usize {
        self.rank * self.len
    }
}
