//! The settings of a transformer's ops between its linear layers.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Curve {
    Gelu,
    /// GELU's approximation by tanh.
    TanhGelu,
    Silu,
}

/// How the scores of attention become weights.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scoring {
    /// The score of a key that a mask hides.
    pub min_float: f64,
    pub is_quiet: bool,
    /// Whether the queries are of the last keys, and none sees a later key than its own.
    pub is_causal: bool,
}

impl Scoring {
    pub const CAUSAL: Self = Self {
        min_float: -1e30,
        is_quiet: false,
        is_causal: true,
    };
}

/// Hides keys from queries, in host memory.
#[cfg(feature = "flex")]
#[derive(Clone, Debug)]
pub(crate) struct Mask {
    pub is_hidden: Vec<bool>,
    /// Sequences, queries and keys. One sequence or one query stands for all.
    pub dims: [usize; 3],
}
