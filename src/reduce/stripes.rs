//! How a bucket's payload is cut among the ranks, in one of the two stages.

use std::ops::Range;
use std::sync::Arc;

use super::Slot;
use crate::codec::Codec;
use crate::layout::Columns;

#[derive(Clone)]
pub(super) struct Stripes {
    pub codec: Arc<dyn Codec>,
    /// For each part, one stripe per rank.
    pub parts: Vec<Vec<Stripe>>,
    /// The length of the bucket's payload.
    pub bytes: usize,
}

/// What one rank owns of one part of a bucket: a piece of each member.
#[derive(Clone, Default)]
pub(super) struct Stripe {
    pub columns: Columns,
    /// Where the pieces lie in the bucket's payload.
    pieces: Vec<Range<usize>>,
}

impl Stripe {
    pub fn bytes(&self) -> usize {
        self.pieces.iter().map(Range::len).sum()
    }

    /// Appends this stripe of the bucket's payload to a message.
    pub fn cut(&self, payload: &[u8], message: &mut Vec<u8>) {
        for piece in &self.pieces {
            message.extend_from_slice(&payload[piece.clone()]);
        }
    }

    /// The reverse of `cut`.
    pub fn paste(&self, mut message: &[u8], payload: &mut [u8]) {
        for piece in &self.pieces {
            let (bytes, rest) = message.split_at(piece.len());
            payload[piece.clone()].copy_from_slice(bytes);
            message = rest;
        }
    }
}

impl Stripes {
    pub fn new(codec: Box<dyn Codec>, members: &[&Slot]) -> Self {
        let first = members[0];
        let mut parts = vec![vec![Stripe::default(); first.ranks]; first.parts];
        let mut bytes = 0;
        for slot in members {
            let block_bytes = codec.column_bytes(slot.block);
            let offset = |value: usize| match value % slot.block {
                0 => bytes + value / slot.block * block_bytes,
                short => bytes + value / slot.block * block_bytes + codec.column_bytes(short),
            };
            for (part, stripes) in parts.iter_mut().enumerate() {
                for (rank, stripe) in stripes.iter_mut().enumerate() {
                    let values = slot.part(rank, part);
                    if !values.is_empty() {
                        stripe.columns.push_blocks(values.len(), slot.block);
                        stripe.pieces.push(offset(values.start)..offset(values.end));
                    }
                }
            }
            bytes = offset(slot.len());
        }
        Self {
            codec: codec.into(),
            parts,
            bytes,
        }
    }
}
