//! Stripes that their owner sums together, though they are of several buckets.

use burn::tensor::{Device, Tensor};

use super::bucket::Bucket;
use super::joined::{join, split};
use super::{Residual, Slot};
use crate::codec::Codec;
use crate::layout::Columns;

/// One part of one bucket's stripes.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub bucket: usize,
    pub number: usize,
}

/// Parts that have the same codecs and rail. Every rank has the same parts in it.
#[derive(Clone)]
pub(super) struct Batch {
    pub parts: Vec<Part>,
    /// The values that a rank owns of it, on average.
    pub share: usize,
    /// For each piece that this rank owns, the index of its slot and the number of its part.
    pieces: Vec<(usize, usize)>,
    lens: Vec<usize>,
    /// The columns of those pieces.
    pub columns: Columns,
    /// The owner residuals of those pieces, joined.
    pub residual: Option<Tensor<1>>,
}

impl Batch {
    /// Batches of the buckets' parts, in which a rank owns up to `limit` values on average. They
    /// have no residuals yet.
    pub fn list(buckets: &[Bucket], slots: &[Slot], rank: usize, limit: usize) -> Vec<Self> {
        let slot_of = |bucket: usize| &slots[buckets[bucket].members[0]];
        let mut batches: Vec<Self> = Vec::new();
        for (index, bucket) in buckets.iter().enumerate() {
            for (number, stripes) in bucket.to_owners.parts.iter().enumerate() {
                let values: usize = stripes.iter().map(|stripe| stripe.columns.values()).sum();
                let share = values.div_ceil(stripes.len());
                // Only the last of its kind is open, which keeps a bucket's parts in order.
                let last = batches
                    .iter()
                    .rposition(|batch| slot_of(batch.parts[0].bucket).goes_with(slot_of(index)));
                let batch = match last.filter(|&last| batches[last].share + share <= limit) {
                    Some(open) => &mut batches[open],
                    None => batches.push_mut(Self::empty()),
                };
                batch.parts.push(Part {
                    bucket: index,
                    number,
                });
                batch.share += share;
                batch.columns.append(&stripes[rank].columns);
                for &member in &bucket.members {
                    batch.pieces.push((member, number));
                    batch.lens.push(slots[member].part(rank, number).len());
                }
            }
        }
        batches
    }

    fn empty() -> Self {
        Self {
            parts: Vec::new(),
            share: 0,
            pieces: Vec::new(),
            lens: Vec::new(),
            columns: Columns::default(),
            residual: None,
        }
    }

    /// The slots that it has a piece of.
    pub fn members(&self) -> impl Iterator<Item = usize> {
        self.pieces.iter().map(|&(slot, _)| slot)
    }

    pub fn has_the_pieces_of(&self, other: &Self) -> bool {
        self.pieces == other.pieces
    }

    /// The length of this rank's share of a payload under `codec`.
    pub fn bytes(&self, codec: &dyn Codec) -> usize {
        self.columns.sum(|len| codec.column_bytes(len))
    }

    /// Takes its pieces of the owners' parts as one.
    pub fn gather(&self, residuals: &mut [Residual], device: &Device) -> Option<Tensor<1>> {
        let take = |&(slot, part): &(usize, usize)| residuals[slot].owner.get_mut(part)?.take();
        join(self.pieces.iter().map(take).collect(), &self.lens, device)
    }

    /// The reverse of `gather`.
    pub fn scatter(&self, joined: Option<Tensor<1>>, residuals: &mut [Residual]) {
        for (&(slot, part), piece) in self.pieces.iter().zip(split(joined, &self.lens)) {
            let owner = &mut residuals[slot].owner;
            owner.resize(owner.len().max(part + 1), None);
            owner[part] = piece;
        }
    }

    /// Gives each piece's slot its share of the batch's residual.
    pub fn share_out(&self, residuals: &mut [Residual]) {
        self.scatter(self.residual.clone(), residuals);
    }
}
