//! The transport between threads of one process.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;

use super::channels::{BULK, CHANNELS, SMALL, check_buffers, exchange_on};
use super::{lock, reason_for_drop};
use crate::{BulkChannel, CommError, Communicator, Error, Result};

/// A [`Communicator`] between threads, for when you spawn them yourself or wrap the transport.
/// [`run_threads`](crate::run_threads) does the rest for you.
#[derive(Debug)]
pub struct ThreadCommunicator(End);

/// One rank's end of one channel.
#[derive(Debug)]
struct End {
    rank: usize,
    channel: usize,
    hub: Arc<Hub>,
}

#[derive(Debug)]
pub(super) struct Hub {
    state: Mutex<HubState>,
    /// One per rank, so that a message wakes only a rank that can go on.
    wakers: Vec<Condvar>,
}

#[derive(Debug)]
struct HubState {
    /// Indexed by channel, then receiver, then sender.
    mailboxes: [Vec<Vec<VecDeque<Bytes>>>; CHANNELS],
    /// In order, so that the first is the cause of the rest.
    departures: Vec<Departure>,
    /// By rank. After a failure its mailboxes are out of step, so the failure is final.
    failures: Vec<Option<CommError>>,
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
        }
        self.wakers.iter().for_each(Condvar::notify_all);
    }
}

impl HubState {
    fn awaited(&self, channel: usize, receiver: usize) -> impl Iterator<Item = usize> {
        let mailboxes = &self.mailboxes[channel][receiver];
        (0..mailboxes.len())
            .filter(move |&sender| sender != receiver && mailboxes[sender].is_empty())
    }

    /// Why an exchange of `receiver` can never be complete.
    fn failure(&self, channel: usize, receiver: usize) -> Option<CommError> {
        let is_awaited = |departure: &&Departure| {
            departure.rank != receiver
                && self.mailboxes[channel][receiver][departure.rank].is_empty()
        };
        let lost = self.departures.iter().find(is_awaited);
        let lost = lost.map(|departure| CommError::rank_lost(departure.rank, &departure.reason));
        self.failures[receiver].clone().or(lost)
    }
}

impl End {
    fn size(&self) -> usize {
        self.hub.wakers.len()
    }

    fn fail(&self, failure: CommError, reason: &str) {
        self.hub.lock().failures[self.rank].get_or_insert(failure);
        self.hub.leave(self.rank, reason);
    }
}

impl BulkChannel for End {
    fn send(&mut self, outgoing: Vec<Bytes>) -> Result<(), CommError> {
        let mut state = self.hub.lock();
        if let Some(failure) = &state.failures[self.rank] {
            return Err(failure.clone());
        }
        check_buffers(outgoing.len(), self.size())?;
        for (receiver, message) in outgoing.into_iter().enumerate() {
            if receiver != self.rank {
                state.mailboxes[self.channel][receiver][self.rank].push_back(message);
                if state.awaited(self.channel, receiver).next().is_none() {
                    self.hub.wakers[receiver].notify_all();
                }
            }
        }
        Ok(())
    }

    fn receive(&mut self, timeout: Duration) -> Result<Vec<Bytes>, CommError> {
        let (rank, channel) = (self.rank, self.channel);
        let must_wait = |state: &mut HubState| {
            state.awaited(channel, rank).next().is_some() && state.failure(channel, rank).is_none()
        };
        let (mut state, _) = self.hub.wakers[rank]
            .wait_timeout_while(self.hub.lock(), timeout, must_wait)
            .unwrap_or_else(PoisonError::into_inner);

        let silent: Vec<_> = state.awaited(channel, rank).collect();
        let failure = match state.failure(channel, rank) {
            Some(failure) => failure,
            None if !silent.is_empty() => CommError::timeout(silent, timeout),
            None => {
                let mailboxes = state.mailboxes[channel][rank].iter_mut();
                return Ok(mailboxes
                    .map(|mailbox| mailbox.pop_front().unwrap_or_default())
                    .collect());
            }
        };
        drop(state);
        self.fail(failure.clone(), &failure.to_string());
        Err(failure)
    }

    fn abort(&mut self, reason: &str) {
        self.fail(CommError::rank_lost(self.rank, reason), reason);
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
                mailboxes: std::array::from_fn(|_| vec![vec![VecDeque::new(); size]; size]),
                departures: Vec::new(),
                failures: vec![None; size],
            }),
            wakers: (0..size).map(|_| Condvar::new()).collect(),
        });
        let communicator = |rank| {
            Self(End {
                rank,
                channel: SMALL,
                hub: Arc::clone(&hub),
            })
        };
        Ok((0..size).map(communicator).collect())
    }

    pub(super) fn hub(&self) -> Arc<Hub> {
        Arc::clone(&self.0.hub)
    }
}

impl Communicator for ThreadCommunicator {
    fn rank(&self) -> usize {
        self.0.rank
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn exchange(
        &mut self,
        outgoing: &[&[u8]],
        incoming: &mut [Vec<u8>],
        timeout: Duration,
    ) -> Result<(), CommError> {
        let rank = self.rank();
        exchange_on(&mut self.0, rank, outgoing, incoming, timeout)
    }

    fn abort(&mut self, reason: &str) {
        self.0.abort(reason);
    }

    fn bulk_channel(&mut self) -> Option<Box<dyn BulkChannel>> {
        Some(Box::new(End {
            rank: self.rank(),
            channel: BULK,
            hub: self.hub(),
        }))
    }
}

impl Drop for ThreadCommunicator {
    fn drop(&mut self) {
        self.0.hub.leave(self.rank(), reason_for_drop());
    }
}
