//! The tensors that integer weights are stored as. `docs/formats.md` describes them.
//!
//! Floats are stored as their bits, because adapters and mappers round every float that they meet, and
//! a scale is often too small for f16.

use burn::tensor::TensorData;

use super::weights::Weights;
use crate::Result;

/// A vector of floats that goes with the codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Floats {
    Scales,
    Terms,
}

impl Weights {
    /// The shape of [`Self::codes`].
    pub fn codes_dims(&self) -> [usize; 2] {
        let [len, channels] = match self {
            Self::Lines(weights, _) => weights.dims(),
            Self::Rotated(weights) => weights.packed().dims(),
            Self::Blocks(weights) => return weights.stored_dims(),
        };
        [channels, len]
    }

    pub fn codes(&self) -> Result<TensorData> {
        match self {
            Self::Lines(weights, _) => weights.codes(),
            Self::Rotated(weights) => weights.packed().codes(),
            Self::Blocks(weights) => weights.words(),
        }
    }

    #[track_caller]
    pub fn with_codes(self, codes: TensorData) -> Self {
        match self {
            Self::Lines(weights, product) => Self::Lines(weights.with_codes(codes), product),
            Self::Rotated(weights) => {
                Self::Rotated(weights.with_packed(|packed| packed.with_codes(codes)))
            }
            Self::Blocks(weights) => Self::Blocks(weights.with_words(codes)),
        }
    }

    /// The name and the length of those floats, if these weights have them.
    pub fn field_of(&self, floats: Floats) -> Option<(&'static str, usize)> {
        match (self, floats) {
            (Self::Lines(..) | Self::Rotated(_), Floats::Scales) => {
                Some(("scale_bits", self.dims()[1]))
            }
            (Self::Rotated(weights), Floats::Terms) => Some(("term_bits", weights.terms_len())),
            (Self::Blocks(_), Floats::Terms) => Some(("input_bits", self.dims()[0])),
            (Self::Lines(..), Floats::Terms) | (Self::Blocks(_), Floats::Scales) => None,
        }
    }

    pub fn bits_of(&self, floats: Floats) -> Result<TensorData> {
        match (self, floats) {
            (Self::Lines(weights, _), _) => weights.scale_bits(),
            (Self::Rotated(weights), Floats::Scales) => {
                Ok(each_scale(weights.packed().scale_bits()?, |bits| {
                    bits | i32::MIN
                }))
            }
            (Self::Rotated(weights), Floats::Terms) => weights.term_bits(),
            (Self::Blocks(weights), _) => weights.terms(),
        }
    }

    #[track_caller]
    pub fn with_bits(self, floats: Floats, bits: TensorData) -> Self {
        match (self, floats) {
            (Self::Lines(weights, product), _) => {
                Self::Lines(weights.with_scale_bits(bits), product)
            }
            (Self::Rotated(weights), Floats::Scales) => {
                let bits = each_scale(bits, |bits| bits & i32::MAX);
                Self::Rotated(weights.with_packed(|packed| packed.with_scale_bits(bits)))
            }
            (Self::Rotated(weights), Floats::Terms) => Self::Rotated(weights.with_term_bits(bits)),
            (Self::Blocks(weights), _) => Self::Blocks(weights.with_terms(bits)),
        }
    }
}

/// Rotated weights store their scales with the sign bit set. A module cannot ask Burn's loaders what a
/// file holds, so that is how a default layer tells their files from those of `Int8`.
pub(super) fn are_rotated(scale_bits: &TensorData) -> bool {
    scale_bits.iter::<i32>().all(i32::is_negative)
}

fn each_scale(bits: TensorData, change: fn(i32) -> i32) -> TensorData {
    TensorData::new(
        bits.iter::<i32>().map(change).collect(),
        bits.shape().clone(),
    )
}
