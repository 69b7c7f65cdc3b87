//! How one of a bucket's two exchanges is encoded, and cut among the ranks.

use std::ops::Range;

use super::Slot;
use crate::codec::Codec;
use crate::layout::Columns;

pub(super) struct Stage {
    pub codec: Box<dyn Codec>,
    /// One per rank.
    pub stripes: Vec<Stripe>,
}

/// What one rank owns of a bucket: a piece of each member.
#[derive(Clone, Default)]
pub(super) struct Stripe {
    pub columns: Columns,
    /// Where the pieces lie in the bucket's payload.
    pub pieces: Vec<Range<usize>>,
}

impl Stripe {
    pub fn bytes(&self) -> usize {
        self.pieces.iter().map(Range::len).sum()
    }
}

impl Stage {
    pub fn new<'a>(
        codec: Box<dyn Codec>,
        members: impl Iterator<Item = &'a Slot>,
        ranks: usize,
    ) -> Self {
        let (mut stripes, mut start) = (vec![Stripe::default(); ranks], 0);
        for slot in members {
            let offset = |value| {
                start + Columns::blocks(value, slot.block).sum(|len| codec.column_bytes(len))
            };
            for (rank, stripe) in stripes.iter_mut().enumerate() {
                let values = slot.stripe(rank);
                if !values.is_empty() {
                    stripe.columns.push_blocks(values.len(), slot.block);
                    stripe.pieces.push(offset(values.start)..offset(values.end));
                }
            }
            start = offset(slot.len);
        }
        Self { codec, stripes }
    }
}
