//! MPI counts in 32 bits, so a message goes in pieces. A short piece, even of nothing, ends it.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem;

use super::channel::{Channel, Receiving};
use crate::CommError;

const PIECE_BYTES: usize = 1 << 26;

pub(super) fn pieces(message: &[u8]) -> impl Iterator<Item = &[u8]> {
    let whole = message.chunks_exact(PIECE_BYTES);
    let last = whole.remainder();
    whole.chain([last])
}

/// Puts one message from each rank together.
pub(super) struct Inbox<'a> {
    messages: &'a mut [Vec<u8>],
    stages: Vec<Stage>,
    /// In the order they were matched, which for one sender is the order they were sent.
    receives: VecDeque<Receiving>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Silent,
    Started,
    Complete,
}

impl<'a> Inbox<'a> {
    pub fn new(messages: &'a mut [Vec<u8>], own_rank: usize) -> Self {
        let mut stages = vec![Stage::Silent; messages.len()];
        stages[own_rank] = Stage::Complete;
        Self {
            messages,
            stages,
            receives: VecDeque::new(),
        }
    }

    /// Takes in what has come.
    pub fn receive(&mut self, channel: &mut Channel, tag: c_int) -> Result<(), CommError> {
        let mut buffer = |peer: usize| match self.stages[peer] {
            Stage::Silent => {
                self.stages[peer] = Stage::Started;
                mem::take(&mut self.messages[peer])
            }
            _ => Vec::new(),
        };
        while let Some(receive) = channel.receive(tag, &mut buffer)? {
            self.receives.push_back(receive);
        }
        // A stalled sender must not hold up the others, or they would be blamed with it.
        let mut is_stalled = vec![false; self.stages.len()];
        for _ in 0..self.receives.len() {
            let Some(mut receive) = self.receives.pop_front() else {
                break;
            };
            let peer = receive.peer;
            match if is_stalled[peer] {
                None
            } else {
                receive.finish()?
            } {
                Some(piece) => self.add(peer, piece)?,
                None => {
                    is_stalled[peer] = true;
                    self.receives.push_back(receive);
                }
            }
        }
        Ok(())
    }

    fn add(&mut self, peer: usize, piece: Vec<u8>) -> Result<(), CommError> {
        if self.stages[peer] == Stage::Complete {
            return Err(CommError::transport(format!(
                "rank {peer} sent a message too many"
            )));
        }
        if piece.len() < PIECE_BYTES {
            self.stages[peer] = Stage::Complete;
        }
        match &mut self.messages[peer] {
            message if message.is_empty() => *message = piece,
            message => message.extend_from_slice(&piece),
        }
        Ok(())
    }

    /// The ranks whose messages are not yet whole.
    pub fn awaited(&self) -> impl Iterator<Item = usize> {
        (0..self.stages.len()).filter(|&rank| self.stages[rank] != Stage::Complete)
    }
}
