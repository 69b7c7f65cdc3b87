//! One rank's two channels over MPI, and how it closes them.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;

use super::backoff::Backoff;
use super::channel::{Channel, Receiving, Sending};
use super::exit_message::ExitMessage;
use super::mpi_lock::MpiGuard;
use super::pieces::Pieces;
use super::ulfm::{self, Ulfm};
use crate::comm::channels::{CHANNELS, SMALL, check_buffers};
use crate::comm::lock;
use crate::{BulkChannel, CommError};

/// A channel's tag is its number.
const EXIT_TAG: c_int = CHANNELS as c_int;

const DIED: &str = "its process has died";

/// How long a rank that leaves stays for the exit messages to cross.
pub(super) const LINGER: Duration = Duration::from_secs(1);

/// One channel of a rank. It holds the lock only for a poll, so the other channel can go on.
#[derive(Clone)]
pub(super) struct Endpoint {
    state: Arc<Mutex<State>>,
    channel: usize,
    backoff: Backoff,
}

struct State {
    mpi: Channel,
    rank: usize,
    channels: [Pieces; CHANNELS],
    /// Each rank's exit message, this rank's included.
    exits: Vec<Option<ExitMessage>>,
    exits_out: Vec<Sending>,
    exits_in: Vec<Receiving>,
    failure: Option<CommError>,
    has_aborted: bool,
    /// The name of each rank's machine, once they are known.
    hosts: Vec<String>,
    ulfm: Option<Ulfm>,
}

impl Endpoint {
    pub fn new(mpi: Channel, rank: usize, size: usize) -> Self {
        Self {
            state: Arc::new(Mutex::new(State::new(mpi, rank, size))),
            channel: SMALL,
            backoff: Backoff::new(),
        }
    }

    pub fn name_hosts(&self, hosts: Vec<String>) {
        lock(&self.state).hosts = hosts;
    }

    pub fn on(&self, channel: usize) -> Self {
        Self {
            channel,
            ..self.clone()
        }
    }

    /// Leaves, and waits for the others to do so. It fails as soon as one of them has failed.
    pub fn close(&self, reason: &str, timeout: Duration) -> Result<(), CommError> {
        let mut state = lock(&self.state);
        let closed = state.close(reason, timeout);
        closed.map_err(|failure| state.locate(failure))
    }

    /// Goes on with the living ranks, and returns the new rank and size.
    pub fn shrink(&self, timeout: Duration) -> Result<(usize, usize), CommError> {
        let mut state = lock(&self.state);
        let failure = state.fail(CommError::transport("it has lost its connection"));
        // MPI would wait for a rank that is only silent, as those of a lost machine are.
        let is_silent = matches!(failure, CommError::Timeout { .. });
        if state.has_aborted || is_silent || MpiGuard::hold().is_err() {
            return Err(failure);
        }
        let refuse = |cause: &dyn Display| match failure.clone() {
            CommError::RankLost { rank, reason, host } => {
                let reason = format!("{reason}; {cause}");
                CommError::RankLost { rank, reason, host }
            }
            CommError::Transport { reason } => CommError::transport(format!("{reason}; {cause}")),
            other => other,
        };
        let ulfm = state.ulfm.ok_or_else(|| refuse(&ulfm::REMEDY))?;
        let (mpi, left) = (state.mpi.shrink(ulfm, timeout)).map_err(|error| refuse(&error))?;
        let rank = left.partition_point(|&rank| rank < state.rank);
        *state = State {
            hosts: left.iter().map(|&rank| state.hosts[rank].clone()).collect(),
            ..State::new(mpi, rank, left.len())
        };
        Ok((rank, left.len()))
    }
}

impl BulkChannel for Endpoint {
    fn send(&mut self, outgoing: Vec<Bytes>) -> Result<(), CommError> {
        self.send_to_some(outgoing.into_iter().map(Some).collect())
    }

    fn send_to_some(&mut self, outgoing: Vec<Option<Bytes>>) -> Result<(), CommError> {
        lock(&self.state).attempt(|state| {
            MpiGuard::hold()?;
            check_buffers(outgoing.len(), state.exits.len())?;
            let pieces = &mut state.channels[self.channel];
            pieces.post(outgoing);
            pieces.advance(&mut state.mpi)
        })
    }

    fn receive(&mut self, timeout: Duration) -> Result<Vec<Bytes>, CommError> {
        let mut inbox = None;
        self.backoff.poll(timeout, || {
            inbox = lock(&self.state).attempt(|state| state.poll(self.channel))?;
            Ok(inbox.is_some())
        })?;
        inbox.ok_or_else(|| {
            let mut state = lock(&self.state);
            let silent = state.channels[self.channel].awaited().collect();
            state.fail(CommError::timeout(silent, timeout))
        })
    }

    fn try_receive(&mut self) -> Result<Option<Vec<Bytes>>, CommError> {
        lock(&self.state).attempt(|state| state.poll(self.channel))
    }

    fn abort(&mut self, reason: &str) {
        let mut state = lock(&self.state);
        let failure = CommError::rank_lost(state.rank, reason);
        state.fail(failure);
        state.has_aborted = true;
    }
}

impl State {
    fn new(mpi: Channel, rank: usize, size: usize) -> Self {
        Self {
            mpi,
            rank,
            channels: std::array::from_fn(|channel| Pieces::new(channel as c_int, rank, size)),
            exits: vec![None; size],
            exits_out: Vec::new(),
            exits_in: Vec::new(),
            failure: None,
            has_aborted: false,
            hosts: Vec::new(),
            ulfm: Ulfm::find(),
        }
    }

    /// Runs `work` unless a call has failed, since any failure is final on both channels.
    fn attempt<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, CommError>,
    ) -> Result<T, CommError> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        // A death makes calls for other ranks fail too.
        work(self).map_err(|failure| self.fail(self.first_death().unwrap_or(failure)))
    }

    /// Leaves the job, and returns the first failure that this rank has had.
    fn fail(&mut self, failure: CommError) -> CommError {
        self.leave(&failure, true);
        let failure = self.locate(failure);
        self.failure.get_or_insert(failure).clone()
    }

    /// Adds the names of the machines, if there are several.
    fn locate(&self, mut failure: CommError) -> CommError {
        let are_several = self.hosts.iter().any(|name| *name != self.hosts[0]);
        let name = |rank: &usize| self.hosts.get(*rank).filter(|_| are_several).cloned();
        match &mut failure {
            CommError::RankLost { rank, host, .. } => *host = name(rank),
            CommError::Timeout { ranks, hosts, .. } => {
                *hosts = BTreeSet::from_iter(ranks.iter().filter_map(name))
                    .into_iter()
                    .collect();
            }
            CommError::Transport { .. } | CommError::Admission => {}
        }
        failure
    }

    /// Returns the dead ranks. Without ULFM there are none, since a death ends the job.
    fn dead(&self) -> Vec<usize> {
        let dead = self.ulfm.and_then(|ulfm| self.mpi.dead(ulfm).ok());
        dead.unwrap_or_default()
    }

    fn first_death(&self) -> Option<CommError> {
        let rank = *self.dead().first()?;
        let own_reason = self.exits[rank].as_ref().map(ExitMessage::error);
        own_reason.or_else(|| Some(CommError::rank_lost(rank, DIED)))
    }

    /// The messages of the channel's oldest exchange, if it is complete.
    fn poll(&mut self, channel: usize) -> Result<Option<Vec<Bytes>>, CommError> {
        self.channels[channel].advance(&mut self.mpi)?;
        if let Some(inbox) = self.channels[channel].collect() {
            return Ok(Some(inbox));
        }
        self.receive_exits()?;
        // A rank that left after this exchange has done its part of it.
        let exchanges = self.channels[channel].exchanges;
        let lost = self.lost(|exit| exit.exchanges[channel] <= exchanges);
        lost.or_else(|| self.first_death()).map_or(Ok(None), Err)
    }

    fn receive_exits(&mut self) -> Result<(), CommError> {
        while let Some(receive) = self.mpi.receive(EXIT_TAG, Vec::new)? {
            self.exits_in.push(receive);
        }
        for receive in &mut self.exits_in {
            if let Some(bytes) = receive.finish()? {
                self.exits[receive.peer] = Some(ExitMessage::from_bytes(&bytes, receive.peer));
            }
        }
        Ok(())
    }

    /// Returns the error in the first exit message that `counts`.
    fn lost(&self, counts: impl Fn(&ExitMessage) -> bool) -> Option<CommError> {
        let mut heard = self
            .exits_in
            .iter()
            .filter_map(|receive| self.exits[receive.peer].as_ref());
        heard.find(|&exit| counts(exit)).map(ExitMessage::error)
    }

    /// Tells the others, once, that this rank makes no more exchanges.
    fn leave(&mut self, cause: &CommError, is_failure: bool) {
        if self.exits[self.rank].is_some() || MpiGuard::hold().is_err() {
            return;
        }
        let exchanges = self.channels.each_ref().map(|pieces| pieces.exchanges);
        let exit = ExitMessage::new(self.rank, exchanges, cause, is_failure);
        let bytes = Bytes::from(exit.to_bytes());
        self.exits[self.rank] = Some(exit);
        // A peer that cannot be reached meets its own deadline.
        let send = |peer| self.mpi.send(bytes.clone(), peer, EXIT_TAG).ok();
        let peers = (0..self.exits.len()).filter(|&peer| peer != self.rank);
        self.exits_out = peers.filter_map(send).collect();
        let _ = Backoff::new().poll(LINGER, || {
            drop_finished(&mut self.exits_out).map(|()| self.exits_out.is_empty())
        });
    }

    fn close(&mut self, reason: &str, timeout: Duration) -> Result<(), CommError> {
        self.leave(&CommError::rank_lost(self.rank, reason), false);
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let is_done = Backoff::new().poll(timeout, || {
            // Deaths are read first, since a rank that has finished may look dead after its exit message.
            let dead = self.dead();
            drop_finished(&mut self.exits_out)?;
            self.receive_exits()?;
            let is_done = self.exits_out.is_empty() && self.exits.iter().all(Option::is_some);
            let lost = self.lost(|exit| exit.is_failure);
            let silent = dead.into_iter().find(|&rank| self.exits[rank].is_none());
            let lost = lost.or(silent.map(|rank| CommError::rank_lost(rank, DIED)));
            lost.map_or(Ok(is_done), Err)
        })?;
        if !is_done {
            let silent = (0..self.exits.len()).filter(|&rank| self.exits[rank].is_none());
            return Err(CommError::timeout(silent.collect(), timeout));
        }
        self.failure = Some(CommError::transport("this rank has left"));
        self.mpi.free();
        Ok(())
    }
}

fn drop_finished(sends: &mut Vec<Sending>) -> Result<(), CommError> {
    // Stops at the first unfinished send, so that a poll stays short with many ranks.
    while let Some(last) = sends.last_mut()
        && last.finish()?.is_some()
    {
        sends.pop();
    }
    Ok(())
}
