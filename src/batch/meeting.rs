//! Finds out which ranks are at the same gather. A rank with no batch, or with no rows, may be elsewhere.

use std::cmp::Reverse;

use burn::tensor::TensorData;
use serde::{Deserialize, Serialize};

use crate::{Result, Worker};

/// Names a gather for its backward pass: a number that rises on each rank, and the first rank that was there.
pub(super) type Ticket = (u64, usize);

#[derive(Serialize, Deserialize)]
pub(super) struct Message {
    pub step: u64,
    /// The layer's path, or the place of the call in the source.
    pub name: String,
    pub data: TensorData,
    pub pass: Pass,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Pass {
    Forward {
        clock: u64,
        /// Whether the rows take a gradient.
        is_tracked: bool,
    },
    Backward {
        ticket: Ticket,
        /// The ranks whose rows take a gradient, which must all come.
        needs: Vec<usize>,
        weight: usize,
    },
}

impl Message {
    /// Messages of one exchange have the same turn.
    fn turn(&self) -> (u64, Option<Ticket>) {
        match self.pass {
            Pass::Forward { .. } => (self.step, None),
            Pass::Backward { ticket, .. } => (self.step, Some(ticket)),
        }
    }
}

/// The turn that goes first: that of the earliest step, and in it the backward pass of the latest
/// gather, unless that still needs a rank that is in its forward pass.
fn next_turn(messages: &[Option<Message>]) -> Option<(u64, Option<Ticket>)> {
    let present = || messages.iter().flatten();
    let first = present().min_by_key(|message| (message.step, Reverse(message.turn().1)))?;
    let Pass::Backward { needs, .. } = &first.pass else {
        return Some(first.turn());
    };
    let turn_of = |&rank: &usize| Some(messages.get(rank)?.as_ref()?.turn());
    let forward = (first.step, None);
    let must_wait = needs.iter().any(|rank| turn_of(rank) == Some(forward));
    Some(if must_wait { forward } else { first.turn() })
}

/// Sends `own[rank]` to each rank, or a single message to all. Returns the messages of the ranks that
/// are at the same turn, once that turn has come.
pub(super) fn meet(own: &[Message], worker: &Worker) -> Result<Vec<Option<Message>>> {
    let turn = own[0].turn();
    loop {
        let messages = worker.swap_among_present(own)?;
        if next_turn(&messages) == Some(turn) {
            let at_turn = |message: Option<Message>| message.filter(|one| one.turn() == turn);
            return Ok(messages.into_iter().map(at_turn).collect());
        }
    }
}
