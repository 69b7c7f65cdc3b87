//! Attention that holds the scores of only a few keys at a time, and reads its operands where they lie.
//!
//! Scores are in units of log2, so that a weight is a power of two.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use fearless_simd::Level;

use super::{few_queries, many_queries};
use crate::kernels::cpu::tasks;
use crate::layout::{Mask, Scoring};

/// A view of `[batch, heads, positions, width]`, whose last axis has no gaps.
#[derive(Clone, Copy)]
pub(crate) struct Heads<'a> {
    pub values: &'a [f32],
    pub dims: [usize; 4],
    pub strides: [usize; 3],
}

impl<'a> Heads<'a> {
    #[inline(always)]
    pub(super) fn head(self, sequence: usize, head: usize) -> Head<'a> {
        Head {
            values: &self.values[sequence * self.strides[0] + head * self.strides[1]..],
            stride: self.strides[2],
            width: self.dims[3],
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Head<'a> {
    values: &'a [f32],
    pub stride: usize,
    width: usize,
}

impl<'a> Head<'a> {
    #[inline(always)]
    pub fn at(self, position: usize) -> &'a [f32] {
        &self.values[position * self.stride..][..self.width]
    }

    /// Everything from one value on.
    #[inline(always)]
    pub fn from(self, position: usize, column: usize) -> &'a [f32] {
        &self.values[position * self.stride + column..]
    }
}

/// Neighbouring heads of queries may share a head of keys and values. No size is zero.
#[derive(Clone, Copy)]
pub(crate) struct Operands<'a> {
    pub queries: Heads<'a>,
    pub keys: Heads<'a>,
    pub values: Heads<'a>,
    pub masks: &'a [Mask],
    pub scoring: Scoring,
}

impl Operands<'_> {
    /// The heads of queries for each head of keys.
    #[inline(always)]
    pub(super) fn group(&self) -> usize {
        self.queries.dims[1] / self.keys.dims[1]
    }

    #[inline(always)]
    pub(super) fn scale(&self) -> f32 {
        LOG2_E / (self.queries.dims[3] as f32).sqrt()
    }

    /// The score of a key that a mask hides.
    #[inline(always)]
    pub(super) fn hidden_score(&self) -> f32 {
        (self.scoring.min_float * LOG2_E).max(f32::MIN)
    }

    /// The largest score and the sum of the weights, before any key. A quiet softmax has one more score, of zero.
    #[inline(always)]
    pub(super) fn start(&self) -> (f32, f32) {
        if self.scoring.is_quiet {
            (0.0, 1.0)
        } else {
            (f32::MIN, 0.0)
        }
    }

    /// How many keys the query at `position` sees.
    #[inline(always)]
    pub(super) fn seen_by(&self, position: usize) -> usize {
        let (keys, later) = (self.keys.dims[2], self.queries.dims[2] - 1 - position);
        keys - if self.scoring.is_causal { later } else { 0 }
    }

    /// What all products cost, in values of a codec.
    pub(super) fn cost(&self) -> usize {
        let products = self
            .queries
            .dims
            .iter()
            .product::<usize>()
            .saturating_mul(self.keys.dims[2]);
        tasks::in_a_model(products / 16)
    }
}

impl Mask {
    /// Whether each of `keys` is hidden from one query.
    #[inline(always)]
    pub(super) fn row(&self, sequence: usize, position: usize, keys: Range<usize>) -> &[bool] {
        let [sequences, positions, len] = self.dims;
        let row = sequence.min(sequences - 1) * positions + position.min(positions - 1);
        &self.is_hidden[row * len..][keys]
    }
}

/// Returns `[batch, positions, heads * width]`.
pub(crate) fn attend(level: Level, operands: &Operands) -> Vec<f32> {
    match few_queries::suits(operands) {
        true => few_queries::attend(level, operands),
        false => many_queries::attend(level, operands),
    }
}
