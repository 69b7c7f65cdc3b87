//! The rotation that spreads a line's outliers before it is rounded. `docs/formats.md` defines it.
//!
//! A line is padded with zeros to whole chunks, and cut into blocks that are each the largest power
//! of two that fits. A block's values take fixed signs, and go through a Hadamard transform. The
//! rotation is orthonormal, so two rotated lines have the product of the plain ones.

/// The rotation of lines of `len` values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rotation {
    pub len: usize,
}

impl Rotation {
    /// The smallest block, which is also what rows of int8 codes are padded to.
    pub const CHUNK: usize = 16;
    /// The largest block.
    pub const BLOCK: usize = 256;

    pub fn padded_len(self) -> usize {
        self.len.next_multiple_of(Self::CHUNK)
    }

    pub fn row_words(self) -> usize {
        self.padded_len() / 4
    }
}

/// The signs are a bent function of the index, so a constant or periodic block spreads evenly, where
/// the transform alone would gather it into one value.
pub(crate) const fn rotation_sign(index: usize) -> f32 {
    [1.0, -1.0][(index & index >> 1 & 0x55).count_ones() as usize % 2]
}

/// What rotated weights keep in floats, in one flat tensor.
///
/// The *direction* is a unit vector that the channels share, and a channel's *part* is its product
/// with that. Only the rest of a weight is rounded, after it is divided by its input's *spread*.
#[derive(Clone, Copy)]
pub(crate) struct WeightTerms<'a> {
    pub parts: &'a [f32],
    pub direction: &'a [f32],
    pub spreads: &'a [f32],
}

impl<'a> WeightTerms<'a> {
    /// The direction comes from at most this many runs of channels. Any direction gives the right
    /// product, so a sample saves a pass over the weights at no risk.
    pub const SAMPLE_RUNS: usize = 2;
    pub const SAMPLE_RUN_LEN: usize = 64;
    /// A spread is at least this share of its input's value in the direction, which keeps the
    /// rounding errors of floats from being scaled up.
    pub const SPREAD_FLOOR: f32 = 1e-4;
    /// It is also at least this share of its input's largest weight. A mean over all channels would
    /// drown an input that only a few of them read. Twice this share triples SmolLM2's error.
    pub const PEAK_SHARE: f32 = 0.125;
    /// An input enters the direction only by what its mean has over three standard errors. Chance
    /// values there would give its weights the size of another input's.
    pub const CHANCE: f32 = 9.0;

    /// `len` is the number of inputs.
    pub fn new(terms: &'a [f32], len: usize) -> Self {
        let (parts, rest) = terms.split_at(terms.len() - 2 * len);
        let (direction, spreads) = rest.split_at(len);
        Self {
            parts,
            direction,
            spreads,
        }
    }

    /// The channels that give the direction, evenly spaced over all.
    pub fn sample(channels: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
        let all = channels.div_ceil(Self::SAMPLE_RUN_LEN);
        let runs = all.min(Self::SAMPLE_RUNS);
        let firsts =
            (0..runs).map(move |run| (2 * run + 1) * all / (2 * runs) * Self::SAMPLE_RUN_LEN);
        firsts.map(move |first| first..channels.min(first + Self::SAMPLE_RUN_LEN))
    }
}
