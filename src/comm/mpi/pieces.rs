//! The messages of one channel, cut into pieces that MPI sends without asking the receiver first.
//!
//! Over TCP, Open MPI sends only the first 64 kB of a message before the receiver has answered, so
//! a longer one would pay the link's latency three times. A message's first piece opens with its length.

use std::collections::VecDeque;
use std::ffi::c_int;

use bytes::Bytes;

use super::channel::{Channel, Receiving, Sending};
use crate::CommError;

const PIECE_BYTES: usize = 60 << 10;
/// How many pieces for one peer MPI holds at a time. Another channel's message waits behind these.
const PIECES_UNDER_WAY: usize = 8;

pub(super) struct Pieces {
    tag: c_int,
    rank: usize,
    peers: Vec<Peer>,
    /// The buffers of pieces that have been read.
    spare: Vec<Vec<u8>>,
    /// The exchanges that this rank has completed.
    pub exchanges: u64,
    /// The ranks that take part in each exchange under way.
    partners: VecDeque<Vec<usize>>,
}

#[derive(Default)]
struct Peer {
    /// The pieces that MPI has yet to get, and those that it has. The flag ends a message.
    unsent: VecDeque<(Bytes, bool)>,
    sends: VecDeque<(Sending, bool)>,
    /// How many whole messages have left, of the exchanges under way.
    sent: u64,
    /// In the order they were sent.
    receives: VecDeque<Receiving>,
    /// The message that is coming in, and how many of its bytes are missing.
    partial: Vec<u8>,
    missing: usize,
    received: VecDeque<Bytes>,
}

impl Pieces {
    pub fn new(tag: c_int, rank: usize, size: usize) -> Self {
        Self {
            tag,
            rank,
            peers: (0..size).map(|_| Peer::default()).collect(),
            spare: Vec::new(),
            exchanges: 0,
            partners: VecDeque::new(),
        }
    }

    /// Starts an exchange. Only [`advance`](Self::advance) moves its bytes.
    pub fn post(&mut self, outgoing: Vec<Option<Bytes>>) {
        let partners = self.partners.push_back_mut(Vec::new());
        for (peer, message) in outgoing.into_iter().enumerate() {
            let Some(mut message) = message.filter(|_| peer != self.rank) else {
                continue;
            };
            partners.push(peer);
            let (unsent, len) = (&mut self.peers[peer].unsent, message.len() as u64);
            let mut next_piece = || {
                let piece = message.split_to(PIECE_BYTES.min(message.len()));
                (piece, message.is_empty())
            };
            let (first, mut is_last) = next_piece();
            unsent.push_back(([&len.to_le_bytes()[..], &first].concat().into(), is_last));
            while !is_last {
                is_last = unsent.push_back_mut(next_piece()).1;
            }
        }
    }

    /// Sends and receives what it can without waiting.
    pub fn advance(&mut self, channel: &mut Channel) -> Result<(), CommError> {
        // Each rank starts with its successor, or all would first crowd the link of rank 0.
        for peer in (self.rank + 1..self.peers.len()).chain(0..self.rank) {
            self.peers[peer].send(channel, peer, self.tag)?;
        }
        while let Some(receive) =
            channel.receive(self.tag, || self.spare.pop().unwrap_or_default())?
        {
            let peer = &mut self.peers[receive.peer];
            peer.receives.push_back(receive);
            peer.read_pieces(&mut self.spare)?;
        }
        let mut peers = self.peers.iter_mut();
        peers.try_for_each(|peer| peer.read_pieces(&mut self.spare))
    }

    /// The ranks that hold up the oldest exchange under way.
    pub fn awaited(&self) -> impl Iterator<Item = usize> {
        let is_awaited = |peer: &Peer| peer.received.is_empty() || peer.sent == 0;
        let partners = self.partners.front().into_iter().flatten().copied();
        partners.filter(move |&rank| is_awaited(&self.peers[rank]))
    }

    /// Each rank's message in the oldest exchange, if that is complete.
    pub fn collect(&mut self) -> Option<Vec<Bytes>> {
        if self.awaited().next().is_some() {
            return None;
        }
        let mut inbox = vec![Bytes::new(); self.peers.len()];
        for rank in self.partners.pop_front()? {
            let peer = &mut self.peers[rank];
            inbox[rank] = peer.received.pop_front().unwrap_or_default();
            peer.sent -= 1;
        }
        self.exchanges += 1;
        Some(inbox)
    }
}

impl Peer {
    fn send(&mut self, channel: &mut Channel, peer: usize, tag: c_int) -> Result<(), CommError> {
        loop {
            while self.sends.len() < PIECES_UNDER_WAY
                && let Some((piece, is_last)) = self.unsent.pop_front()
            {
                self.sends
                    .push_back((channel.send(piece, peer, tag)?, is_last));
            }
            let Some((oldest, is_last)) = self.sends.front_mut() else {
                return Ok(());
            };
            if oldest.finish()?.is_none() {
                return Ok(());
            }
            self.sent += u64::from(*is_last);
            self.sends.pop_front();
        }
    }

    fn read_pieces(&mut self, spare: &mut Vec<Vec<u8>>) -> Result<(), CommError> {
        while let Some(oldest) = self.receives.front_mut()
            && let Some(piece) = oldest.finish()?
        {
            let sender = oldest.peer;
            self.receives.pop_front();
            self.add(&piece).ok_or_else(|| {
                CommError::transport(format!(
                    "rank {sender} sent a malformed message, or one too long for memory"
                ))
            })?;
            if spare.len() < PIECES_UNDER_WAY {
                spare.push(piece);
            }
        }
        Ok(())
    }

    fn add(&mut self, mut piece: &[u8]) -> Option<()> {
        if self.missing == 0 {
            let (len, rest) = piece.split_first_chunk()?;
            (self.missing, piece) = (u64::from_le_bytes(*len).try_into().ok()?, rest);
            self.partial.try_reserve_exact(self.missing).ok()?;
        }
        self.missing = self.missing.checked_sub(piece.len())?;
        self.partial.extend_from_slice(piece);
        if self.missing == 0 {
            self.received
                .push_back(std::mem::take(&mut self.partial).into());
        }
        Some(())
    }
}
