//! What both kernels of attention read, where it lies.
//!
//! Scores are in units of log2, so that a weight is a power of two.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use half::f16;

use crate::kernels::cpu::prefetch::prefetch;
use crate::kernels::cpu::{halves, tasks};
use crate::layout::{Mask, Scoring};

/// The floats in a cache line.
const LINE: usize = 16;

#[derive(Clone, Copy)]
pub(crate) enum Floats<'a> {
    Single(&'a [f32]),
    Half(&'a [f16]),
}

/// A view of `[batch, heads, positions, width]`, whose last axis has no gaps.
#[derive(Clone, Copy)]
pub(crate) struct Heads<V> {
    pub values: V,
    pub dims: [usize; 4],
    pub strides: [usize; 3],
}

impl<V> Heads<V> {
    #[inline(always)]
    fn start_of(&self, (sequence, head): (usize, usize), position: usize) -> usize {
        sequence * self.strides[0] + head * self.strides[1] + position * self.strides[2]
    }
}

impl<'a> Heads<&'a [f32]> {
    /// `head` is a sequence and one of its heads.
    #[inline(always)]
    pub(super) fn at(&self, head: (usize, usize), position: usize) -> &'a [f32] {
        &self.values[self.start_of(head, position)..][..self.dims[3]]
    }
}

impl<'a> Heads<Floats<'a>> {
    /// Half floats are widened into `scratch`.
    #[inline(always)]
    pub(super) fn block<'b>(
        &self,
        head: (usize, usize),
        positions: Range<usize>,
        scratch: &'b mut Vec<f32>,
    ) -> Block<'b>
    where
        'a: 'b,
    {
        let (start, stride, width) = (
            self.start_of(head, positions.start),
            self.strides[2],
            self.dims[3],
        );
        let (values, stride) = match self.values {
            Floats::Single(values) => (&values[start..], stride),
            Floats::Half(values) => {
                let len = positions.len() * width;
                scratch.resize((len + LINE).max(scratch.len()), 0.0);
                let skipped = scratch
                    .as_ptr()
                    .align_offset(LINE * size_of::<f32>())
                    .min(LINE);
                let (floats, piece) = (
                    &mut scratch[skipped..][..len],
                    if stride == width { len } else { width },
                );
                for (index, floats) in floats.chunks_mut(piece).enumerate() {
                    halves::widen(&values[start + index * stride..][..piece], floats);
                }
                (&*floats, width)
            }
        };
        Block { values, stride }
    }

    /// The positions need not exist. Only heads that lie in one piece, as in a cache, are asked for.
    #[inline(always)]
    pub(super) fn prefetch(&self, head: (usize, usize), positions: Range<usize>) {
        let (first, size) = match self.values {
            Floats::Single(values) => (values.as_ptr().cast::<u8>(), size_of::<f32>()),
            Floats::Half(values) => (values.as_ptr().cast(), size_of::<f16>()),
        };
        let start = first.wrapping_add(size * self.start_of(head, positions.start));
        if self.strides[2] == self.dims[3] {
            for offset in
                (0..size * self.dims[3] * positions.len()).step_by(LINE * size_of::<f32>())
            {
                prefetch(start.wrapping_add(offset));
            }
        }
    }
}

/// The keys or the values of neighbouring positions.
#[derive(Clone, Copy)]
pub(super) struct Block<'a> {
    values: &'a [f32],
    stride: usize,
}

impl<'a> Block<'a> {
    #[inline(always)]
    pub fn at(self, position: usize, columns: Range<usize>) -> &'a [f32] {
        &self.values[position * self.stride + columns.start..][..columns.len()]
    }
}

/// Neighbouring heads of queries may share a head of keys and values. No size is zero.
#[derive(Clone, Copy)]
pub(crate) struct Operands<'a> {
    pub queries: Heads<&'a [f32]>,
    pub keys: Heads<Floats<'a>>,
    pub values: Heads<Floats<'a>>,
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
        (self.scoring.min_float as f32 * LOG2_E).max(f32::MIN)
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
