//! One tensor's place in the all-reduce.

use std::ops::Range;

use burn::tensor::{Shape, Tensor};

use super::joined::{join, split};
use crate::codec::Choice;
use crate::layout::{LowRank, Precision};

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
/// it changes only with a codec that has blocks of its own.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Slot {
    pub spec: TensorSpec,
    pub block: usize,
    pub ranks: usize,
    /// Into how many parts each stripe is cut, so that an owner sums a bucket's worth at a time.
    pub parts: usize,
    /// Whether it stands in for a low-rank matrix, which has been weighted and counted already.
    pub(super) carries_factor: bool,
    cut: Cut,
    /// With two levels, where it is hosts that own the stripes.
    pub seat: Option<Seat>,
}

/// Where a tensor's stripes end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cut {
    /// The ranks own whole multiples of so many values, which are whole blocks.
    pub unit: usize,
    /// The owner of the first stripe.
    pub first_owner: usize,
}

impl Cut {
    /// The values of a tensor of `len` that `rank` owns. There may be none.
    pub fn stripe(self, len: usize, rank: usize, ranks: usize) -> Range<usize> {
        let units = len.div_ceil(self.unit);
        let edge = |position: usize| {
            let unit = position * (units / ranks) + position.min(units % ranks);
            (unit * self.unit).min(len)
        };
        let position = (rank + ranks - self.first_owner) % ranks;
        edge(position)..edge(position + 1)
    }
}

/// One rank's part in a tensor's way between the hosts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Seat {
    pub host: usize,
    /// On each host, one rank carries all tensors of a rail.
    pub rail: usize,
    pub is_leader: bool,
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
    /// owner would send all of it to every rank. A codec's own blocks differ in size, so they
    /// start at the rank that has least of them.
    pub fn list(specs: impl Iterator<Item = TensorSpec>, sizes: Sizes, ranks: usize) -> Vec<Self> {
        let (mut next_owners, mut loads) = ([0, 0], vec![0; ranks]);
        let slot = |spec: TensorSpec| {
            let len = spec.shape.num_elements();
            let is_small = len < sizes.dense_below;
            let usual_block = if is_small { 1 } else { sizes.block };
            let next_owner = &mut next_owners[usize::from(is_small)];
            let mut first_owner = *next_owner;
            // Every tensor counts here, so that one's codec moves no other's stripes.
            *next_owner = (first_owner + len.div_ceil(usual_block)) % ranks;

            let own_block = spec.codecs[0].codec().own_block(len, ranks);
            if own_block.is_some() {
                first_owner = (0..ranks).min_by_key(|&rank| loads[rank]).unwrap_or(0);
            }
            let block = own_block.unwrap_or(usual_block);
            let slot = Self::new(
                spec,
                block,
                Cut {
                    unit: block,
                    first_owner,
                },
                (sizes.bucket, ranks),
            );
            if own_block.is_some() {
                for (rank, load) in loads.iter_mut().enumerate() {
                    *load += slot.stripe(rank).len();
                }
            }
            slot
        };
        specs.map(slot).collect()
    }

    pub fn new(
        spec: TensorSpec,
        block: usize,
        cut: Cut,
        (bucket_len, ranks): (usize, usize),
    ) -> Self {
        let longest = cut
            .stripe(spec.shape.num_elements(), cut.first_owner, ranks)
            .len();
        Self {
            parts: longest
                .div_ceil(block)
                .div_ceil((bucket_len / block).max(1)),
            spec,
            block,
            ranks,
            carries_factor: false,
            cut,
            seat: None,
        }
    }

    pub fn len(&self) -> usize {
        self.spec.shape.num_elements()
    }

    /// Whether its codecs drop anything.
    pub fn is_lossy(&self) -> bool {
        !self.spec.codecs[0].is_exact()
    }

    /// The number under which `rank`, this one, owns stripes.
    pub fn owner(&self, rank: usize) -> usize {
        self.seat.map_or(rank, |seat| seat.host)
    }

    /// Whether this rank encodes it for the other owners, and sums a stripe of it.
    pub fn is_leader(&self) -> bool {
        self.seat.is_none_or(|seat| seat.is_leader)
    }

    pub(super) fn rail(&self) -> usize {
        self.seat.map_or(0, |seat| seat.rail)
    }

    /// Whether the two can share a bucket or a batch.
    pub(super) fn goes_with(&self, other: &Self) -> bool {
        self.spec.codecs == other.spec.codecs && self.rail() == other.rail()
    }

    pub fn low_rank(&self) -> Option<LowRank> {
        self.spec.codecs[0].low_rank(self.len())
    }

    /// The slot of a factor of `len` values, which travels in place of this low-rank matrix.
    pub(super) fn for_factor(&self, len: usize, bucket_len: usize) -> Self {
        let spec = TensorSpec {
            shape: Shape::new([len]),
            precision: self.spec.precision,
            codecs: self.spec.codecs.map(Choice::for_factors),
        };
        let parts = len.div_ceil(self.ranks).div_ceil(bucket_len);
        Self {
            spec,
            block: 1,
            parts,
            carries_factor: true,
            cut: Cut {
                unit: 1,
                ..self.cut
            },
            ..*self
        }
    }

    /// What `rank` would send of it without compression.
    pub(super) fn dense_bytes(&self, rank: usize) -> u64 {
        let own = self.stripe(rank).len();
        ((self.len() - own + own * (self.ranks - 1)) * self.spec.precision.bytes()) as u64
    }

    /// What a rank sends of it in both stages, on average.
    pub fn mean_bytes(&self) -> f64 {
        let payloads: usize = match self.low_rank() {
            Some(format) => 2 * (format.left_len() + format.right_len()) * format.precision.bytes(),
            None => (self.spec.codecs.iter())
                .map(|choice| choice.bytes(self.len(), self.block))
                .sum(),
        };
        payloads as f64 * (1.0 - 1.0 / self.ranks as f64)
    }

    /// The values that `rank` owns. There may be none.
    pub fn stripe(&self, rank: usize) -> Range<usize> {
        self.cut.stripe(self.len(), rank, self.ranks)
    }

    /// The values that this rank sums, if it is `rank`.
    pub fn own_stripe(&self, rank: usize) -> Range<usize> {
        match self.is_leader() {
            true => self.stripe(self.owner(rank)),
            false => 0..0,
        }
    }

    /// That part of the whole tensor, unless it is empty.
    pub fn own_part_of(&self, whole: Tensor<1>, rank: usize) -> Option<Tensor<1>> {
        let stripe = self.own_stripe(rank);
        split(Some(whole), &[stripe.start, stripe.len()])
            .last()
            .flatten()
    }

    /// One part of `rank`'s stripe. It may be empty.
    pub fn part(&self, rank: usize, part: usize) -> Range<usize> {
        let stripe = self.stripe(rank);
        let blocks = stripe.len().div_ceil(self.block).div_ceil(self.parts);
        let edge = |part: usize| stripe.end.min(stripe.start + part * blocks * self.block);
        edge(part)..edge(part + 1)
    }

    pub(super) fn part_lens(&self, rank: usize) -> Vec<usize> {
        (0..self.parts)
            .map(|part| self.part(rank, part).len())
            .collect()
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
    /// The right factor of the last low-rank sum, which is the same on every rank.
    pub factor: Option<Tensor<1>>,
}

impl Residual {
    /// What the model has yet to receive.
    pub fn unsent(&self) -> impl Iterator<Item = &Tensor<1>> {
        self.sender.iter().chain(self.owner.iter().flatten())
    }

    /// All that `rank` has yet to send, as one whole tensor.
    pub fn into_unsent(mut self, slot: &Slot, rank: usize) -> Option<Tensor<1>> {
        self.disown(slot, slot.owner(rank));
        self.sender
    }

    /// Lays out for `new` what `rank` had under `old`.
    pub(super) fn restripe(&mut self, old: &Slot, new: &Slot, rank: usize) {
        self.factor.take_if(|_| old.low_rank() != new.low_rank());
        if old.stripe(rank) != new.stripe(rank) {
            self.disown(old, rank);
        } else if old.part_lens(rank) != new.part_lens(rank) {
            self.owner = split(self.take_owned(old, rank), &new.part_lens(rank)).collect();
        }
    }

    /// Moves the owner residual of `rank` into its sender residual. So nothing is
    /// lost, and nothing moves between ranks.
    pub(super) fn disown(&mut self, slot: &Slot, rank: usize) {
        let Some(owned) = self.take_owned(slot, rank) else {
            return;
        };
        let (stripe, device) = (slot.stripe(rank), owned.device());
        let around = [stripe.start, stripe.len(), slot.len() - stripe.end];
        let whole = join(vec![None, Some(owned), None], &around, &device);
        self.sender = self
            .sender
            .take()
            .into_iter()
            .chain(whole)
            .reduce(Tensor::add);
    }

    pub(super) fn take_owned(&mut self, slot: &Slot, rank: usize) -> Option<Tensor<1>> {
        let mut parts = std::mem::take(&mut self.owner);
        let device = parts.iter().flatten().next()?.device();
        parts.resize(slot.parts, None);
        join(parts, &slot.part_lens(rank), &device)
    }
}
