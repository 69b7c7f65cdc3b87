//! Sends one rank's large buffer to others.

use super::Call;
use crate::{Error, Result, Worker};

/// Small enough that a piece beats any sensible deadline, and that copies of it cost little.
const PIECE_BYTES: usize = 1 << 24;

#[derive(Clone, Copy)]
pub(crate) enum Receiver {
    All,
    Only(usize),
}

impl Worker {
    /// Collective. Only `sender` calls `produce`, and its error goes to every rank. The result is
    /// `Some` on the receivers.
    pub(crate) fn transfer(
        &self,
        call: Call,
        (sender, receiver): (usize, Receiver),
        produce: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Option<Vec<u8>>> {
        let receives = |rank| !matches!(receiver, Receiver::Only(only) if only != rank);
        let (is_sender, mut bytes) = (self.rank() == sender, Vec::new());
        let produced = match is_sender {
            true => produce().map(|produced| bytes = produced),
            false => Ok(()),
        };
        let header = produced.map(|()| (bytes.len(), crc32fast::hash(&bytes)));
        let (len, checksum) = self.all_gather(call, header)?[sender];
        let has_audience = (0..self.size()).any(|rank| rank != sender && receives(rank));
        let is_audience = !is_sender && receives(self.rank());

        let mut incoming = vec![Vec::new(); self.size()];
        for start in (0..len).step_by(PIECE_BYTES).take_while(|_| has_audience) {
            let piece_len = PIECE_BYTES.min(len - start);
            let message = |rank| match is_sender && receives(rank) {
                true => &bytes[start..][..piece_len],
                false => &[],
            };
            let outgoing: Vec<&[u8]> = (0..self.size()).map(message).collect();
            self.exchange(&outgoing, &mut incoming)?;
            if is_audience {
                let piece = &incoming[sender];
                self.alone(Error::check_len(sender, piece, piece_len))?;
                bytes.extend_from_slice(piece);
            }
        }
        if is_audience && crc32fast::hash(&bytes) != checksum {
            return self.alone(Err(Error::bytes_from(sender, "the checksum is wrong")));
        }
        Ok(receives(self.rank()).then_some(bytes))
    }
}
