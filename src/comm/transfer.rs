//! Sends a large buffer to the ranks that lack it.

use std::ops::Range;

use super::Call;
use crate::{Error, Result, Worker};

/// A piece is small enough to beat any sensible deadline, and to be cheap to copy.
const PIECE_BYTES: usize = 1 << 24;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Receiver {
    All,
    Only(usize),
}

/// Who sends which bytes to whom, in each exchange.
///
/// If one rank sends to several, each gets one share of a piece and passes it to the others in the next
/// exchange. The sender's link then carries every byte once. Several senders each send one share.
struct Route {
    senders: Vec<usize>,
    /// The ranks that receive, in order and without the senders.
    audience: Vec<usize>,
    len: usize,
}

impl Route {
    fn exchanges(&self) -> usize {
        let pieces = self.len.div_ceil(PIECE_BYTES);
        match (self.senders.len(), self.audience.len()) {
            (_, 0) => 0,
            (1, 2..) => pieces + 1,
            _ => pieces,
        }
    }

    fn share(&self, piece: usize, rank: usize, among: &[usize]) -> Option<Range<usize>> {
        let position = among.binary_search(&rank).ok()?;
        let start = self.len.min(piece * PIECE_BYTES);
        let len = PIECE_BYTES.min(self.len - start);
        let edge = |position: usize| start + len.min(position * len.div_ceil(among.len()));
        Some(edge(position)..edge(position + 1))
    }

    fn part(&self, exchange: usize, from: usize, to: usize) -> Range<usize> {
        let part = match (&self.senders[..], exchange.checked_sub(1)) {
            _ if from == to || self.audience.binary_search(&to).is_err() => None,
            (&[sender], _) if from == sender => self.share(exchange, to, &self.audience),
            ([_], before) => before.and_then(|before| self.share(before, from, &self.audience)),
            (senders, _) => self.share(exchange, from, senders),
        };
        part.unwrap_or(0..0)
    }
}

impl Worker {
    /// Collective. Only `sender` calls `produce`, and its error goes to every rank. The result is
    /// `Some` on the receivers.
    pub(crate) fn transfer(
        &self,
        call: Call,
        sender: usize,
        receiver: Receiver,
        produce: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Option<Vec<u8>>> {
        self.transfer_from(call, &[sender], receiver, produce)
    }

    /// The same for bytes that all the `senders` have. Those are in order, and at least one.
    pub(crate) fn transfer_from(
        &self,
        call: Call,
        senders: &[usize],
        receiver: Receiver,
        produce: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Option<Vec<u8>>> {
        let receives = |rank| [Receiver::All, Receiver::Only(rank)].contains(&receiver);
        let mut bytes = Vec::new();
        let produced = senders.contains(&self.rank()).then(|| {
            bytes = produce()?;
            Ok((bytes.len(), crc32fast::hash(&bytes)))
        });
        let header = self.all_gather(call, produced.transpose())?[senders[0]];
        let (len, checksum) = header.unwrap_or_default();
        let audience = (0..self.size()).filter(|&rank| !senders.contains(&rank) && receives(rank));
        let route = Route {
            senders: senders.into(),
            audience: audience.collect(),
            len,
        };
        self.abort_on_error(self.follow(&route, &mut bytes))?;
        if route.audience.contains(&self.rank()) && crc32fast::hash(&bytes) != checksum {
            return self
                .abort_on_error(Err(Error::bytes_from(senders[0], "the checksum is wrong")));
        }
        Ok(receives(self.rank()).then_some(bytes))
    }

    fn follow(&self, route: &Route, bytes: &mut Vec<u8>) -> Result<()> {
        let (rank, mut incoming) = (self.rank(), vec![Vec::new(); self.size()]);
        for exchange in 0..route.exchanges() {
            let message = |to| &bytes[route.part(exchange, rank, to)];
            let outgoing: Vec<&[u8]> = (0..self.size()).map(message).collect();
            self.exchange(&outgoing, &mut incoming)?;
            for (from, message) in incoming
                .iter()
                .enumerate()
                .filter(|&(from, _)| from != rank)
            {
                let part = route.part(exchange, from, rank);
                Error::check_len(from, message, part.len())?;
                // The buffer grows as bytes come, so that a damaged length cannot take all memory.
                bytes.resize(bytes.len().max(part.end), 0);
                bytes[part].copy_from_slice(message);
            }
        }
        Ok(())
    }
}
