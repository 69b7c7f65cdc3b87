//! How one of a bucket's two exchanges is encoded, and cut among the ranks.

use std::ops::Range;

use super::Slot;
use crate::codec::Codec;
use crate::layout::Columns;
use crate::{Error, Result};

pub(super) struct Stage {
    pub codec: Box<dyn Codec>,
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

    /// This stripe's message, out of the bucket's payload.
    pub fn cut(&self, payload: &[u8]) -> Vec<u8> {
        let pieces = self.pieces.iter().map(|piece| &payload[piece.clone()]);
        pieces.collect::<Vec<_>>().concat()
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

impl Stage {
    pub fn new(codec: Box<dyn Codec>, members: &[Slot]) -> Self {
        let first = &members[0];
        let mut parts = vec![vec![Stripe::default(); first.ranks]; first.parts];
        let mut bytes = 0;
        for slot in members {
            let offset = |value| {
                bytes + Columns::blocks(value, slot.block).sum(|len| codec.column_bytes(len))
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
            bytes = offset(slot.len);
        }
        Self {
            codec,
            parts,
            bytes,
        }
    }

    pub fn validate(&self, message: &[u8], sender: usize, stripe: &Stripe) -> Result<()> {
        Error::check_len(sender, message, stripe.bytes())?;
        let validated = self.codec.validate(message, &stripe.columns);
        validated.map_err(|reason| Error::bytes_from(sender, reason))
    }
}
