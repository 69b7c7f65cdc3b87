//! One rank's two channels over MPI, and its leave-taking.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;

use super::backoff::Backoff;
use super::channel::{Channel, Receiving, Sending};
use super::farewell::Farewell;
use super::pieces::Pieces;
use super::running::Running;
use crate::comm::channels::{CHANNELS, SMALL, check_buffers};
use crate::comm::lock;
use crate::{BulkChannel, CommError};

/// A channel's tag is its number.
const FAREWELL_TAG: c_int = CHANNELS as c_int;

/// How long a rank that leaves stays for farewells to cross.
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
    /// By rank, this one included.
    farewells: Vec<Option<Farewell>>,
    farewells_out: Vec<Sending>,
    farewells_in: Vec<Receiving>,
    failure: Option<CommError>,
}

impl Endpoint {
    pub fn new(mpi: Channel, rank: usize, size: usize) -> Self {
        let state = State {
            mpi,
            rank,
            channels: std::array::from_fn(|channel| Pieces::new(channel as c_int, rank, size)),
            farewells: vec![None; size],
            farewells_out: Vec::new(),
            farewells_in: Vec::new(),
            failure: None,
        };
        Self {
            state: Arc::new(Mutex::new(state)),
            channel: SMALL,
            backoff: Backoff::new(),
        }
    }

    pub fn on(&self, channel: usize) -> Self {
        Self {
            channel,
            ..self.clone()
        }
    }

    /// Leaves, and waits for the others to do so. It fails as soon as one of them has failed.
    pub fn part(&self, reason: &str, timeout: Duration) -> Result<(), CommError> {
        lock(&self.state).part(reason, timeout)
    }
}

impl BulkChannel for Endpoint {
    fn send(&mut self, outgoing: Vec<Bytes>) -> Result<(), CommError> {
        lock(&self.state).attempt(|state| {
            Running::hold()?;
            check_buffers(outgoing.len(), state.farewells.len())?;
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

    fn abort(&mut self, reason: &str) {
        let mut state = lock(&self.state);
        let failure = CommError::rank_lost(state.rank, reason);
        state.fail(failure);
    }
}

impl State {
    /// Any failure is final, on both channels.
    fn attempt<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, CommError>,
    ) -> Result<T, CommError> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        work(self).map_err(|failure| self.fail(failure))
    }

    /// Returns the first failure.
    fn fail(&mut self, failure: CommError) -> CommError {
        self.leave(&failure, true);
        self.failure.get_or_insert(failure).clone()
    }

    /// The messages of the channel's oldest exchange, if it is complete.
    fn poll(&mut self, channel: usize) -> Result<Option<Vec<Bytes>>, CommError> {
        self.channels[channel].advance(&mut self.mpi)?;
        if let Some(inbox) = self.channels[channel].collect() {
            return Ok(Some(inbox));
        }
        self.hear_farewells()?;
        // A rank that left after this exchange has done its part of it.
        let exchanges = self.channels[channel].exchanges;
        let lost = self.lost(|farewell| farewell.exchanges[channel] <= exchanges);
        lost.map_or(Ok(None), Err)
    }

    fn hear_farewells(&mut self) -> Result<(), CommError> {
        while let Some(receive) = self.mpi.receive(FAREWELL_TAG, Vec::new)? {
            self.farewells_in.push(receive);
        }
        for receive in &mut self.farewells_in {
            if let Some(bytes) = receive.finish()? {
                self.farewells[receive.peer] = Some(Farewell::from_bytes(&bytes, receive.peer));
            }
        }
        Ok(())
    }

    /// Why the first peer went whose farewell `counts`.
    fn lost(&self, counts: impl Fn(&Farewell) -> bool) -> Option<CommError> {
        let mut heard = self
            .farewells_in
            .iter()
            .filter_map(|receive| self.farewells[receive.peer].as_ref());
        heard
            .find(|&farewell| counts(farewell))
            .map(Farewell::error)
    }

    /// Tells the others, once, that this rank makes no more exchanges.
    fn leave(&mut self, cause: &CommError, is_failure: bool) {
        if self.farewells[self.rank].is_some() || Running::hold().is_err() {
            return;
        }
        let exchanges = self.channels.each_ref().map(|pieces| pieces.exchanges);
        let farewell = Farewell::new(self.rank, exchanges, cause, is_failure);
        let bytes = Bytes::from(farewell.to_bytes());
        self.farewells[self.rank] = Some(farewell);
        // A peer that cannot be reached meets its own deadline.
        let send = |peer| self.mpi.send(bytes.clone(), peer, FAREWELL_TAG).ok();
        let peers = (0..self.farewells.len()).filter(|&peer| peer != self.rank);
        self.farewells_out = peers.filter_map(send).collect();
        let _ = Backoff::new().poll(LINGER, || {
            drop_finished(&mut self.farewells_out).map(|()| self.farewells_out.is_empty())
        });
    }

    fn part(&mut self, reason: &str, timeout: Duration) -> Result<(), CommError> {
        self.leave(&CommError::rank_lost(self.rank, reason), false);
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let is_done = Backoff::new().poll(timeout, || {
            drop_finished(&mut self.farewells_out)?;
            self.hear_farewells()?;
            let is_done =
                self.farewells_out.is_empty() && self.farewells.iter().all(Option::is_some);
            self.lost(|farewell| farewell.is_failure)
                .map_or(Ok(is_done), Err)
        })?;
        if !is_done {
            let silent = (0..self.farewells.len()).filter(|&rank| self.farewells[rank].is_none());
            return Err(CommError::timeout(silent.collect(), timeout));
        }
        self.failure = Some(CommError::transport("this rank has left"));
        self.mpi.free();
        Ok(())
    }
}

fn drop_finished(sends: &mut Vec<Sending>) -> Result<(), CommError> {
    // From the back, and only while they finish, so that a poll stays short with many ranks.
    while let Some(last) = sends.last_mut()
        && last.finish()?.is_some()
    {
        sends.pop();
    }
    Ok(())
}
