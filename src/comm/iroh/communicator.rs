//! The calls that a worker makes on its node.

use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::node::{Node, State};
use super::status::{Fault, Phase};
use crate::comm::channels::{BULK, SMALL, check_buffers, exchange_on};
use crate::comm::{Door, LEFT_EARLY, Terms};
use crate::{BulkChannel, CommError, Communicator};

/// A wait for the other ranks is logged after so long, and again whenever its cause changes.
const NOTICE: Duration = Duration::from_secs(5);

pub(super) struct IrohCommunicator {
    end: Channel,
    rank: usize,
    size: usize,
    local_rank: usize,
    host: u64,
}

struct Channel {
    node: Arc<Node>,
    channel: usize,
}

impl State {
    /// Why this rank can make no more exchanges in its view.
    fn failure(&self) -> Option<CommError> {
        let members = &self.members;
        let rank = members
            .view
            .as_ref()
            .and_then(|view| view.rank_of(members.id));
        let own = members.departure_of(members.id);
        let own = own.map(|own| CommError::rank_lost(rank.unwrap_or(0), &own.reason));
        let is_training = members.own.phase == Phase::Training;
        let fault = || {
            members
                .own
                .fault
                .clone()
                .unwrap_or(Fault::Other("this rank is in no job".into()))
                .into()
        };
        own.or_else(|| (!is_training).then(fault))
    }

    /// A rank that has finished with none of its messages left for the oldest exchange.
    fn finished_early(&self, channel: usize) -> Option<Fault> {
        let view = self.members.view.as_ref()?;
        let own = view.rank_of(self.members.id)?;
        let is_spent = |&(rank, taken): &(usize, u64)| {
            let phase = self
                .members
                .peers
                .get(&view.members[rank])
                .map(|peer| &peer.phase);
            matches!(phase, Some(Phase::Finished(sent)) if sent.get(own).is_none_or(|sent| sent[channel] <= taken))
        };
        let (rank, _) = self.mailbox.awaited(channel).find(is_spent)?;
        Some(Fault::Lost(rank, LEFT_EARLY.into()))
    }
}

impl Node {
    /// Waits until this rank trains in a new view, or `is_over` says that it will not.
    pub fn wait_for_view(
        &self,
        timeout: Duration,
        is_over: impl Fn(&State) -> Option<String>,
    ) -> Result<(), String> {
        let (start, mut told) = (Instant::now(), String::new());
        // A view may have failed already, which its first exchange then shows.
        let look = |state: &mut State| match state.members.own.phase {
            Phase::Ready => is_over(state).map(Err),
            _ => Some(Ok(())),
        };
        loop {
            if let Some(result) =
                self.wait(NOTICE.min(timeout.saturating_sub(start.elapsed())), look)
            {
                return result;
            }
            let wanting = self.state().members.wanting();
            if start.elapsed() >= timeout {
                return Err(format!("{wanting}, after a wait of {timeout:?}"));
            }
            if std::mem::replace(&mut told, wanting) != told {
                log::warn!("waiting: {told}");
            }
        }
    }
}

impl Channel {
    /// `None` if the oldest exchange is neither complete nor lost within `timeout`.
    fn look(&self, timeout: Duration) -> Result<Option<Vec<Bytes>>, CommError> {
        let look = |state: &mut State| match state.mailbox.take(self.channel) {
            Some(inbox) => Some(Ok(inbox)),
            None => (state
                .finished_early(self.channel)
                .map(Some)
                .or(state.failure().map(|_| None)))
            .map(Err),
        };
        self.node
            .wait(timeout, look)
            .transpose()
            .map_err(|fault| self.fail(fault))
    }

    /// The view's first fault is the error, even if that is not this one.
    fn fail(&self, fault: Option<Fault>) -> CommError {
        self.node.update(|state| {
            fault
                .into_iter()
                .for_each(|fault| state.members.fail(fault));
            state.failure().expect("the view has failed")
        })
    }
}

impl BulkChannel for Channel {
    fn send(&mut self, outgoing: Vec<Bytes>) -> Result<(), CommError> {
        self.send_to_some(outgoing.into_iter().map(Some).collect())
    }

    fn send_to_some(&mut self, outgoing: Vec<Option<Bytes>>) -> Result<(), CommError> {
        let state = &mut *self.node.state();
        state.failure().map_or(Ok(()), Err)?;
        check_buffers(outgoing.len(), state.mailbox.sent.len())?;
        for frame in state.mailbox.post(state.members.id, self.channel, outgoing) {
            state.routes.send(frame, &state.members.peers);
        }
        Ok(())
    }

    fn receive(&mut self, timeout: Duration) -> Result<Vec<Bytes>, CommError> {
        self.look(timeout)?.ok_or_else(|| {
            let late = self
                .node
                .state()
                .mailbox
                .awaited(self.channel)
                .map(|(rank, _)| rank)
                .collect();
            self.fail(Some(Fault::Late(late, timeout)))
        })
    }

    fn try_receive(&mut self) -> Result<Option<Vec<Bytes>>, CommError> {
        self.look(Duration::ZERO)
    }

    fn abort(&mut self, reason: &str) {
        self.node.update(|state| state.members.depart(reason));
    }
}

impl IrohCommunicator {
    /// A rank that is in no view is alone.
    pub fn new(node: Arc<Node>, local_rank: usize) -> Self {
        let host = node.state().members.own.origin.host;
        let end = Channel {
            node,
            channel: SMALL,
        };
        let mut communicator = Self {
            end,
            rank: 0,
            size: 1,
            local_rank,
            host,
        };
        communicator.take_place();
        communicator
    }

    fn take_place(&mut self) {
        let members = &self.end.node.state().members;
        if let Some(view) = &members.view {
            (self.rank, self.size) = (
                view.rank_of(members.id).unwrap_or_default(),
                view.members.len(),
            );
        }
    }
}

impl Communicator for IrohCommunicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn local_rank(&self) -> usize {
        self.local_rank
    }

    fn host(&self) -> usize {
        self.host as usize
    }

    fn exchange(
        &mut self,
        outgoing: &[&[u8]],
        incoming: &mut [Vec<u8>],
        timeout: Duration,
    ) -> Result<(), CommError> {
        exchange_on(&mut self.end, self.rank, outgoing, incoming, timeout)
    }

    fn abort(&mut self, reason: &str) {
        self.end.abort(reason);
    }

    fn bulk_channel(&mut self) -> Option<Box<dyn BulkChannel>> {
        Some(Box::new(Channel {
            node: Arc::clone(&self.end.node),
            channel: BULK,
        }))
    }

    /// Busy ranks get `timeout` to ask too, and then the rest get as long again.
    fn shrink(&mut self, timeout: Duration) -> Result<(), CommError> {
        // An `Instant` cannot hold every `Duration`.
        let (node, timeout) = (
            &self.end.node,
            timeout.min(Duration::from_secs(u32::MAX.into())),
        );
        if let Some(own) = node.update(|state| {
            state.members.ask_for_view(Instant::now() + timeout);
            state
                .members
                .departure_of(state.members.id)
                .and_then(|_| state.failure())
        }) {
            return Err(own);
        }
        // With a quorum in reach the wait is short, and the loop then stops in its own way.
        let is_over = |state: &State| {
            let is_stopped = state.stop_wish.load(Ordering::Relaxed)
                && (state.members.is_cut_off() || state.members.view.is_none());
            let ended = state
                .members
                .departure_of(state.members.id)
                .map(|own| own.reason.clone());
            (ended.or_else(|| state.members.refusal()))
                .or(is_stopped.then(|| "a signal has ended the wait for the other ranks".into()))
        };
        if let Err(reason) = node.wait_for_view(2 * timeout, is_over) {
            self.abort(&reason);
            return Err(CommError::transport(reason));
        }
        self.take_place();
        Ok(())
    }
}

// A node shares its state with its tasks already, so a caller's panic exposes nothing new.
impl RefUnwindSafe for Node {}

impl Door for Node {
    fn set_terms(&self, terms: Option<Terms>) {
        self.update(|state| state.members.own.terms = terms);
    }

    fn heed(&self, stop_wish: Arc<AtomicBool>) {
        self.state().stop_wish = stop_wish;
    }

    fn has_callers(&self) -> bool {
        let members = &self.state().members;
        // A lone rank makes no exchange that could show it that it must end.
        members.has_callers() || members.own.is_superseded
    }

    fn is_outside(&self) -> bool {
        self.state().members.view.is_none()
    }

    fn came_late(&self) -> bool {
        self.state().came_late
    }

    fn is_newcomer(&self) -> bool {
        self.state().is_newcomer
    }

    fn settle_in(&self) {
        self.state().is_newcomer = false;
    }
}
