//! What each rank tells the others of itself, whenever that changes.

use std::time::Duration;

use iroh::EndpointAddr;
use serde::{Deserialize, Serialize};

use crate::CommError;
use crate::comm::Terms;
use crate::comm::channels::CHANNELS;

/// A rank's random name for as long as it lives. One that returns has another.
pub(super) type Id = u64;

/// The ranks of a job between two changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct View {
    /// When the job began, in nanoseconds of its first rank's clock.
    pub job: u64,
    /// A later view has a higher one.
    pub number: u64,
    pub proposer: Id,
    /// In the order of their ranks, and so the oldest first.
    pub members: Vec<Id>,
    /// The members from this rank on lack the job's state.
    pub first_newcomer: usize,
}

impl View {
    pub fn rank_of(&self, id: Id) -> Option<usize> {
        self.members.iter().position(|&member| member == id)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum Phase {
    /// It waits for a new view.
    #[default]
    Ready,
    /// It came late, and runs its program alone up to the loop that asks to be let in.
    Outside,
    Training,
    /// Its view has failed, and it has yet to ask for another.
    Broken,
    /// Its work is done, after so many messages to each rank on each channel.
    Finished(Vec<[u64; CHANNELS]>),
}

/// A rank that is known to have ended, which one that is only silent is not.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Departure {
    pub id: Id,
    /// The number of the last view that it has voted for.
    pub last_vote: u64,
    pub reason: String,
}

/// Why a view has failed, in a form that can travel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Fault {
    Lost(usize, String),
    Late(Vec<usize>, Duration),
    Other(String),
}

impl From<Fault> for CommError {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Lost(rank, reason) => Self::rank_lost(rank, reason),
            Fault::Late(ranks, timeout) => Self::timeout(ranks, timeout),
            Fault::Other(reason) => Self::transport(reason),
        }
    }
}

/// What decides the ranks' order at the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Origin {
    /// The rank that a launcher has given it.
    pub rank: Option<usize>,
    pub host: u64,
    pub seat: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Status {
    pub origin: Origin,
    pub phase: Phase,
    pub fault: Option<Fault>,
    /// The newest view that it knows all members to have voted for.
    pub formed: Option<View>,
    /// The later views that it has voted for, in order. Any of them may have formed without its knowing.
    pub votes: Vec<View>,
    pub departures: Vec<Departure>,
    /// Whether its job has met an earlier one of the same ticket, and so ends.
    pub is_superseded: bool,
    /// What its loop asks of a newcomer, or has to offer as one.
    pub terms: Option<Terms>,
    /// The ranks that it hears from, by any route.
    pub hears: Vec<Id>,
    /// The ranks to which it has a connection, and where they are.
    pub neighbours: Vec<(Id, EndpointAddr)>,
}

impl Status {
    /// The number of the newest view that it has voted for or heard of.
    pub fn last_number(&self) -> u64 {
        (self.votes.last().or(self.formed.as_ref())).map_or(0, |view| view.number)
    }

    /// For the status of the rank with that `id`.
    pub fn has_ended(&self, id: Id) -> bool {
        self.departures.iter().any(|one| one.id == id)
    }

    pub fn has_left(&self, view: &View) -> bool {
        let has_been_in = self.formed.as_ref() == Some(view);
        self.last_number() > view.number
            || has_been_in && matches!(self.phase, Phase::Ready | Phase::Broken)
    }
}
