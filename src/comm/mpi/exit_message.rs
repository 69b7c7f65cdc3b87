//! A rank's last message. MPI itself does not tell that a rank has gone.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::CommError;
use crate::comm::channels::CHANNELS;

/// A message with no more text than this goes out even if nobody is listening yet.
const REASON_CHARS: usize = 900;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ExitMessage {
    /// How many exchanges the rank has completed on each channel.
    pub exchanges: [u64; CHANNELS],
    pub is_failure: bool,
    cause: Cause,
}

/// The first cause is passed on unchanged, so that no bystander takes the blame.
#[derive(Clone, Serialize, Deserialize)]
enum Cause {
    Lost {
        rank: usize,
        reason: String,
    },
    Timeout {
        ranks: Vec<usize>,
        timeout: Duration,
    },
}

impl ExitMessage {
    pub fn new(
        sender: usize,
        exchanges: [u64; CHANNELS],
        error: &CommError,
        is_failure: bool,
    ) -> Self {
        let lost = |rank, reason: &str| Cause::Lost {
            rank,
            reason: reason.chars().take(REASON_CHARS).collect(),
        };
        let cause = match error.clone() {
            CommError::RankLost { rank, reason, .. } => lost(rank, &reason),
            CommError::Timeout { ranks, timeout, .. } => Cause::Timeout { ranks, timeout },
            other => lost(sender, &other.to_string()),
        };
        Self {
            exchanges,
            is_failure,
            cause,
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("plain data serializes")
    }

    pub fn from_bytes(bytes: &[u8], sender: usize) -> Self {
        postcard::from_bytes(bytes).unwrap_or_else(|_| {
            Self::new(
                sender,
                [0; CHANNELS],
                &CommError::transport("its last message was malformed"),
                true,
            )
        })
    }

    pub fn error(&self) -> CommError {
        match self.cause.clone() {
            Cause::Lost { rank, reason } => CommError::rank_lost(rank, reason),
            Cause::Timeout { ranks, timeout } => CommError::timeout(ranks, timeout),
        }
    }
}
