//! One tensor's place in the all-reduce.

use std::ops::Range;

use burn::tensor::{Shape, Tensor};

use crate::codec::Choice;
use crate::layout::Precision;

/// What the all-reduce is told of a tensor. It gets the values flat.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TensorSpec {
    pub shape: Shape,
    pub precision: Precision,
    /// The codec of its stripes, and that of their sums.
    pub codecs: [Choice; 2],
}

/// A tensor, cut into blocks that the ranks own in consecutive stripes.
///
/// Who owns a value does not depend on how tensors are bucketed, or on which have gradients. So
/// no residual ever has to move between ranks.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Slot {
    pub spec: TensorSpec,
    pub block: usize,
    pub ranks: usize,
    /// Into how many parts each stripe is cut, so that an owner sums a bucket's worth at a time.
    pub parts: usize,
    /// The owner of the first stripe.
    first_owner: usize,
}

/// The settings that cut and group tensors. Each counts values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub block: usize,
    pub dense_below: usize,
    pub bucket: usize,
}

impl Slot {
    /// Leftover blocks go round the ranks from tensor to tensor, so the load is even. A tensor
    /// under `dense_below` is never compressed and needs no blocks. It is cut evenly, or one
    /// owner would send all of it to every rank.
    pub fn list(specs: impl Iterator<Item = TensorSpec>, sizes: Sizes, ranks: usize) -> Vec<Self> {
        let mut next_owners = [0, 0];
        let slot = |spec: TensorSpec| {
            let len = spec.shape.num_elements();
            let is_small = len < sizes.dense_below;
            let block = if is_small { 1 } else { sizes.block };
            let next_owner = &mut next_owners[usize::from(is_small)];
            let first_owner = *next_owner;
            *next_owner = (first_owner + len.div_ceil(block)) % ranks;
            let stripe_blocks = len.div_ceil(block).div_ceil(ranks);
            Self {
                spec,
                block,
                ranks,
                parts: stripe_blocks.div_ceil((sizes.bucket / block).max(1)),
                first_owner,
            }
        };
        specs.map(slot).collect()
    }

    pub fn len(&self) -> usize {
        self.spec.shape.num_elements()
    }

    /// The values that `rank` owns. There may be none.
    pub fn stripe(&self, rank: usize) -> Range<usize> {
        let blocks = self.len().div_ceil(self.block);
        let edge = |position: usize| {
            let block = position * (blocks / self.ranks) + position.min(blocks % self.ranks);
            (block * self.block).min(self.len())
        };
        let position = (rank + self.ranks - self.first_owner) % self.ranks;
        edge(position)..edge(position + 1)
    }

    /// One part of `rank`'s stripe. It may be empty.
    pub fn part(&self, rank: usize, part: usize) -> Range<usize> {
        let stripe = self.stripe(rank);
        let blocks = stripe.len().div_ceil(self.block).div_ceil(self.parts);
        let edge = |part: usize| stripe.end.min(stripe.start + part * blocks * self.block);
        edge(part)..edge(part + 1)
    }
}

/// What one rank has not yet passed on, as a share of the mean. `None` is zero.
#[derive(Clone, Debug, Default)]
pub(crate) struct Residual {
    /// What its stripes lacked, for the whole tensor.
    pub sender: Option<Tensor<1>>,
    /// What its sums lacked, for each part of its stripe. An empty list is zero too.
    pub owner: Vec<Option<Tensor<1>>>,
    /// Its running sum of gradients, if momentum is applied before compression.
    pub velocity: Option<Tensor<1>>,
}

impl Residual {
    /// What the model has yet to receive.
    pub fn unsent(&self) -> impl Iterator<Item = &Tensor<1>> {
        self.sender.iter().chain(self.owner.iter().flatten())
    }
}
