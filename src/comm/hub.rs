//! What the threads of one job share: their mailboxes, and who is still there.
//!
//! A thread is known here by its id, which is its rank at the start.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;

use super::channels::{CHANNELS, check_buffers};
use super::lock;
use crate::CommError;

#[derive(Debug)]
pub(super) struct Hub {
    state: Mutex<State>,
    /// Each thread has its own, so that a message wakes only a thread that can go on.
    wakers: Vec<Condvar>,
}

#[derive(Debug)]
struct State {
    /// The id of each rank.
    members: Vec<usize>,
    threads: Vec<Thread>,
    /// The ids that make no more exchanges, and why. The first is the cause of the rest.
    departures: Vec<(usize, String)>,
}

#[derive(Debug, Default)]
struct Thread {
    /// By channel, then by the sender's id.
    mailboxes: [Vec<VecDeque<Bytes>>; CHANNELS],
    /// By channel, the ids of its partners in each exchange under way.
    partners: [VecDeque<Vec<usize>>; CHANNELS],
    /// A failure leaves the thread's mailboxes out of step, so only a shrink clears it.
    failure: Option<CommError>,
    is_gone: bool,
    is_shrinking: bool,
}

impl Thread {
    fn among(threads: usize) -> Self {
        Self {
            mailboxes: std::array::from_fn(|_| vec![VecDeque::new(); threads]),
            ..Self::default()
        }
    }

    /// The ids that hold up the oldest exchange.
    fn awaited(&self, channel: usize) -> impl Iterator<Item = usize> {
        let partners = self.partners[channel].front().into_iter().flatten();
        partners
            .copied()
            .filter(move |&id| self.mailboxes[channel][id].is_empty())
    }
}

impl State {
    /// A thread that has been left out keeps its id as its rank.
    fn rank_of(&self, id: usize) -> usize {
        self.members.binary_search(&id).unwrap_or(id)
    }

    /// Only a thread's first reason counts.
    fn depart(&mut self, id: usize, reason: &str) {
        if self.departures.iter().all(|(other, _)| *other != id) {
            self.departures.push((id, reason.into()));
        }
    }

    /// Why the oldest exchange of `id` can never be complete.
    fn failure(&self, channel: usize, id: usize) -> Option<CommError> {
        let thread = &self.threads[id];
        let is_awaited = |(other, _): &&(usize, _)| thread.awaited(channel).any(|id| id == *other);
        let lost = self.departures.iter().find(is_awaited);
        let lost = lost.map(|(other, reason)| match &self.threads[*other].failure {
            // A thread that has only waited in vain is not to blame.
            Some(late @ CommError::Timeout { ranks, .. }) if !ranks.contains(&self.rank_of(id)) => {
                late.clone()
            }
            _ => CommError::rank_lost(self.rank_of(*other), reason),
        });
        thread.failure.clone().or(lost)
    }

    /// The ranks that hold up the oldest exchange of `id`. One that waits itself gives way to those
    /// that it waits for.
    fn silent(&self, channel: usize, id: usize) -> Vec<usize> {
        let awaited =
            |id: usize| (0..CHANNELS).flat_map(move |channel| self.threads[id].awaited(channel));
        let direct = BTreeSet::from_iter(self.threads[id].awaited(channel));
        let (mut reached, mut next) = (BTreeSet::new(), Vec::from_iter(direct.clone()));
        while let Some(other) = next.pop() {
            if reached.insert(other) {
                next.extend(awaited(other));
            }
        }
        reached.retain(|&other| awaited(other).next().is_none());
        let silent = if reached.is_empty() { direct } else { reached };
        silent
            .into_iter()
            .map(|other| self.rank_of(other))
            .collect()
    }

    fn must_wait(&self, channel: usize, id: usize) -> bool {
        self.threads[id].awaited(channel).next().is_some() && self.failure(channel, id).is_none()
    }

    /// Keeps the members that are shrinking, with empty mailboxes.
    fn regroup(&mut self) {
        let count = self.threads.len();
        for id in std::mem::take(&mut self.members) {
            if self.threads[id].is_shrinking {
                self.threads[id] = Thread::among(count);
                self.departures.retain(|(other, _)| *other != id);
                self.members.push(id);
            } else {
                let failure = CommError::rank_lost(id, "the others have gone on without it");
                let thread = &mut self.threads[id];
                (thread.is_gone, thread.failure) = (true, Some(failure));
            }
        }
    }
}

impl Hub {
    pub fn new(size: usize) -> Self {
        Self {
            state: Mutex::new(State {
                members: (0..size).collect(),
                threads: (0..size).map(|_| Thread::among(size)).collect(),
                departures: Vec::new(),
            }),
            wakers: (0..size).map(|_| Condvar::new()).collect(),
        }
    }

    pub fn members(&self) -> Vec<usize> {
        lock(&self.state).members.clone()
    }

    /// The ids that have left, in that order.
    pub fn departed(&self) -> Vec<usize> {
        let state = lock(&self.state);
        state.departures.iter().map(|&(id, _)| id).collect()
    }

    /// Removes the thread for good, so that no shrink waits for it.
    pub fn leave(&self, id: usize, reason: &str) {
        let mut state = lock(&self.state);
        let failure = CommError::rank_lost(state.rank_of(id), reason);
        state.threads[id].is_gone = true;
        state.threads[id].failure.get_or_insert(failure);
        state.depart(id, reason);
        self.wake_all();
    }

    fn wake_all(&self) {
        self.wakers.iter().for_each(Condvar::notify_all);
    }

    fn wait<'a>(
        &self,
        id: usize,
        state: MutexGuard<'a, State>,
        timeout: Duration,
        must_wait: impl FnMut(&mut State) -> bool,
    ) -> MutexGuard<'a, State> {
        let waited = self.wakers[id].wait_timeout_while(state, timeout, must_wait);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// `outgoing` is by rank.
    pub fn send(
        &self,
        channel: usize,
        id: usize,
        outgoing: Vec<Option<Bytes>>,
    ) -> Result<(), CommError> {
        let state = &mut *lock(&self.state);
        if let Some(failure) = &state.threads[id].failure {
            return Err(failure.clone());
        }
        check_buffers(outgoing.len(), state.members.len())?;
        let mut partners = Vec::new();
        for (&other, message) in state.members.iter().zip(outgoing) {
            if let Some(message) = message.filter(|_| other != id) {
                let receiver = &mut state.threads[other];
                receiver.mailboxes[channel][id].push_back(message);
                if receiver.awaited(channel).next().is_none() {
                    self.wakers[other].notify_all();
                }
                partners.push(other);
            }
        }
        state.threads[id].partners[channel].push_back(partners);
        Ok(())
    }

    pub fn is_ready(&self, channel: usize, id: usize) -> bool {
        !lock(&self.state).must_wait(channel, id)
    }

    /// The oldest exchange's messages, by rank.
    pub fn receive(
        &self,
        channel: usize,
        id: usize,
        timeout: Duration,
    ) -> Result<Vec<Bytes>, CommError> {
        let must_wait = |state: &mut State| state.must_wait(channel, id);
        let state = &mut *self.wait(id, lock(&self.state), timeout, must_wait);

        let silent = state.silent(channel, id);
        let late = (!silent.is_empty()).then(|| CommError::timeout(silent, timeout));
        if let Some(failure) = state.failure(channel, id).or(late) {
            state.depart(id, &failure.to_string());
            state.threads[id].failure = Some(failure.clone());
            self.wake_all();
            return Err(failure);
        }
        let mut inbox = vec![Bytes::new(); state.members.len()];
        for other in state.threads[id].partners[channel]
            .pop_front()
            .unwrap_or_default()
        {
            let message = state.threads[id].mailboxes[channel][other].pop_front();
            inbox[state.rank_of(other)] = message.unwrap_or_default();
        }
        Ok(inbox)
    }

    /// Waits until every member is gone or shrinks too, and leaves out those that are late.
    /// Returns the new rank and size.
    pub fn shrink(&self, id: usize, timeout: Duration) -> Result<(usize, usize), CommError> {
        let mut state = lock(&self.state);
        if let Thread {
            is_gone: true,
            failure: Some(failure),
            ..
        } = &state.threads[id]
        {
            return Err(failure.clone());
        }
        state.depart(id, "it has lost its connection");
        state.threads[id].is_shrinking = true;
        self.wake_all();
        let must_wait = |state: &mut State| {
            let is_busy =
                |&id: &usize| !(state.threads[id].is_gone || state.threads[id].is_shrinking);
            state.threads[id].is_shrinking && state.members.iter().any(is_busy)
        };
        let mut state = self.wait(id, state, timeout, must_wait);
        if state.threads[id].is_shrinking {
            state.regroup();
            self.wake_all();
        }
        Ok((state.rank_of(id), state.members.len()))
    }
}
