//! The transport between threads of one process.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use std::time::Duration;

use super::{lock, reason_for_drop};
use crate::{CommError, Communicator, Error, Result};

/// A [`Communicator`] between threads, for when you spawn them yourself or wrap the transport.
/// [`run_threads`](crate::run_threads) does the rest for you.
#[derive(Debug)]
pub struct ThreadCommunicator {
    rank: usize,
    hub: Arc<Hub>,
    /// Buffers that came with messages, to send later ones in.
    spare: Vec<Vec<u8>>,
    /// After a failure the mailboxes are out of step, so it is final.
    failure: Option<CommError>,
}

#[derive(Debug)]
pub(super) struct Hub {
    state: Mutex<HubState>,
    /// One per rank, so that a message wakes only a rank that can go on.
    wakers: Vec<Condvar>,
}

#[derive(Debug)]
struct HubState {
    /// Indexed by receiver, then sender.
    mailboxes: Vec<Vec<VecDeque<Vec<u8>>>>,
    /// In order, so that the first is the cause of the rest.
    departures: Vec<Departure>,
}

#[derive(Debug)]
struct Departure {
    rank: usize,
    reason: String,
}

impl Hub {
    fn lock(&self) -> MutexGuard<'_, HubState> {
        lock(&self.state)
    }

    /// The ranks that have left, in that order.
    pub fn departed(&self) -> Vec<usize> {
        self.lock()
            .departures
            .iter()
            .map(|departure| departure.rank)
            .collect()
    }

    /// Only a rank's first reason counts.
    pub fn leave(&self, rank: usize, reason: &str) {
        let mut state = self.lock();
        if state
            .departures
            .iter()
            .all(|departure| departure.rank != rank)
        {
            let reason = reason.into();
            state.departures.push(Departure { rank, reason });
            self.wakers.iter().for_each(Condvar::notify_all);
        }
    }
}

impl HubState {
    fn is_awaited(&self, sender: usize, receiver: usize) -> bool {
        sender != receiver && self.mailboxes[receiver][sender].is_empty()
    }

    fn awaited(&self, receiver: usize) -> impl Iterator<Item = usize> {
        (0..self.mailboxes.len()).filter(move |&sender| self.is_awaited(sender, receiver))
    }

    fn lost(&self, receiver: usize) -> Option<&Departure> {
        let mut departures = self.departures.iter();
        departures.find(|departure| self.is_awaited(departure.rank, receiver))
    }
}

impl ThreadCommunicator {
    /// `size` connected communicators, in rank order. Move each to its own thread.
    pub fn group(size: usize) -> Result<Vec<Self>> {
        if size == 0 {
            return Err(Error::setting("worker count", "it must be at least 1"));
        }
        let hub = Arc::new(Hub {
            state: Mutex::new(HubState {
                mailboxes: vec![vec![VecDeque::new(); size]; size],
                departures: Vec::new(),
            }),
            wakers: (0..size).map(|_| Condvar::new()).collect(),
        });
        let communicator = |rank| Self {
            rank,
            hub: Arc::clone(&hub),
            spare: Vec::new(),
            failure: None,
        };
        Ok((0..size).map(communicator).collect())
    }

    pub(super) fn hub(&self) -> Arc<Hub> {
        Arc::clone(&self.hub)
    }

    fn send(&mut self, outgoing: &[&[u8]]) {
        for (receiver, bytes) in outgoing
            .iter()
            .enumerate()
            .filter(|(receiver, _)| *receiver != self.rank)
        {
            let mut message = self.spare.pop().unwrap_or_default();
            message.clear();
            message.extend_from_slice(bytes);
            let mut state = self.hub.lock();
            state.mailboxes[receiver][self.rank].push_back(message);
            if state.awaited(receiver).next().is_none() {
                self.hub.wakers[receiver].notify_one();
            }
        }
    }

    fn receive(&mut self, incoming: &mut [Vec<u8>], timeout: Duration) -> Result<(), CommError> {
        let rank = self.rank;
        let must_wait = |state: &mut HubState| {
            state.awaited(rank).next().is_some() && state.lost(rank).is_none()
        };
        let (mut state, _) = self.hub.wakers[rank]
            .wait_timeout_while(self.hub.lock(), timeout, must_wait)
            .unwrap_or_else(PoisonError::into_inner);

        if let Some(Departure { rank, reason }) = state.lost(rank) {
            return Err(CommError::RankLost {
                rank: *rank,
                reason: reason.clone(),
            });
        }
        let ranks: Vec<_> = state.awaited(rank).collect();
        if !ranks.is_empty() {
            return Err(CommError::Timeout { ranks, timeout });
        }
        for (mailbox, buffer) in state.mailboxes[rank].iter_mut().zip(incoming) {
            if let Some(message) = mailbox.pop_front() {
                self.spare.push(std::mem::replace(buffer, message));
            }
        }
        Ok(())
    }
}

impl Communicator for ThreadCommunicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.hub.wakers.len()
    }

    fn exchange(
        &mut self,
        outgoing: &[&[u8]],
        incoming: &mut [Vec<u8>],
        timeout: Duration,
    ) -> Result<(), CommError> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        if outgoing.len() != self.size() || incoming.len() != self.size() {
            return Err(CommError::transport(
                "an exchange takes one buffer per rank",
            ));
        }
        self.send(outgoing);
        self.receive(incoming, timeout).inspect_err(|failure| {
            self.hub.leave(self.rank, &failure.to_string());
            self.failure = Some(failure.clone());
        })
    }

    fn abort(&mut self, reason: &str) {
        self.hub.leave(self.rank, reason);
        let (rank, reason) = (self.rank, reason.into());
        self.failure
            .get_or_insert(CommError::RankLost { rank, reason });
    }
}

impl Drop for ThreadCommunicator {
    fn drop(&mut self) {
        self.hub.leave(self.rank, reason_for_drop());
    }
}
