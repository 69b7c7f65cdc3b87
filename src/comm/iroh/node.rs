//! What a rank's training threads and its network thread share.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use iroh::EndpointAddr;
use serde::{Deserialize, Serialize};

use super::frame::{CONTROL, Frame, Header};
use super::mailbox::Mailbox;
use super::members::{Members, SILENCE};
use super::routes::{Route, Routes};
use super::seat::Seat;
use super::status::{Fault, Id, Phase, Status};
use crate::comm::lock;

/// A status goes again after so many heartbeats, in case a rank that passed it on has lost it.
const BEATS_PER_STATUS: u64 = 10;

pub(super) struct Node {
    state: Mutex<State>,
    changed: Condvar,
}

/// The body of a frame on the control stream.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Report {
    pub status: Status,
    pub address: EndpointAddr,
}

/// The last report of another rank.
struct Known {
    report: Report,
    version: u64,
    heard: Instant,
}

pub(super) struct State {
    pub members: Members,
    pub routes: Routes,
    pub mailbox: Mailbox,
    pub address: EndpointAddr,
    /// Why no machine of the ticket has let this rank in.
    pub refusal: Option<String>,
    /// Whether the job's state has yet to reach this rank.
    pub is_newcomer: bool,
    pub came_late: bool,
    /// It is set once a signal has told this rank to stop.
    pub stop_wish: Arc<AtomicBool>,
    seat: Seat,
    noted_vote: u64,
    known: BTreeMap<Id, Known>,
    /// This rank's last report, and its version.
    published: Option<(Report, u64)>,
    /// The version that each rank was last sent, and by which line.
    told: HashMap<Id, (u64, Route)>,
    beats: u64,
}

impl Node {
    pub fn new(members: Members, seat: Seat, address: EndpointAddr) -> Self {
        let state = State {
            members,
            routes: Routes::default(),
            mailbox: Mailbox::default(),
            address,
            refusal: None,
            is_newcomer: false,
            came_late: false,
            stop_wish: Arc::default(),
            seat,
            noted_vote: 0,
            known: BTreeMap::new(),
            published: None,
            told: HashMap::new(),
            beats: 0,
        };
        Self {
            state: Mutex::new(state),
            changed: Condvar::new(),
        }
    }

    /// For what changes neither the members nor the lines.
    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Makes a change, draws its consequences, and tells the other ranks.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let result = change(&mut state);
        state.settle(Instant::now());
        self.changed.notify_all();
        result
    }

    /// Returns the first result of `look`, or `None` after `timeout`.
    pub fn wait<T>(
        &self,
        timeout: Duration,
        mut look: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut result = None;
        let is_pending = |state: &mut State| {
            result = result.take().or_else(|| look(state));
            result.is_none()
        };
        let waited = self
            .changed
            .wait_timeout_while(self.state(), timeout, is_pending);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
        result
    }

    pub fn receive(&self, frame: Frame) -> Result<(), postcard::Error> {
        let (
            mut state,
            Header {
                from, to, serial, ..
            },
        ) = (self.state(), frame.header);
        if to != state.members.id {
            // Only one rank passes a frame on, so none goes round in circles.
            if let Some(route) = state.routes.direct(to) {
                state.routes.lines[&route].send(frame);
            }
        } else if frame.header.stream != CONTROL {
            state.mailbox.deliver(frame);
            self.changed.notify_all();
        } else if !frame.body.is_empty()
            && state
                .known
                .get(&from)
                .is_none_or(|known| known.version < serial)
        {
            drop(state);
            let (report, heard) = (postcard::from_bytes(&frame.body)?, Instant::now());
            self.update(|state| {
                state.known.insert(
                    from,
                    Known {
                        report,
                        version: serial,
                        heard,
                    },
                )
            });
        }
        Ok(())
    }
}

impl State {
    /// Notes a sign of life from the line, and from the rank that wrote `header`.
    pub fn note_heard(&mut self, route: Route, header: &Header, now: Instant) {
        if let Some(line) = self.routes.lines.get_mut(&route) {
            line.heard = now;
        }
        if let Some(known) = self
            .known
            .get_mut(&header.from)
            .filter(|_| header.to == self.members.id)
        {
            known.heard = now;
        }
    }

    fn settle(&mut self, now: Instant) {
        self.routes.close_where(|_, line| {
            now > line.heard + SILENCE
                || self
                    .known
                    .get(&line.peer)
                    .is_some_and(|known| known.report.status.has_ended(line.peer))
        });
        // A rank that is heard again sends its report anew.
        self.known.retain(|_, known| now <= known.heard + SILENCE);
        let statuses = self
            .known
            .iter()
            .map(|(&id, known)| (id, known.report.status.clone()));
        self.members.peers = statuses.collect();
        self.members.own.neighbours = self
            .routes
            .neighbours(|id| Some(self.known.get(&id)?.report.address.clone()));
        self.members.advance(now);

        if let Some(view) = self.members.view.clone() {
            if !self.mailbox.is_of(&view) {
                self.mailbox.begin(&view);
                self.routes.begin_view();
                self.is_newcomer |= view.rank_of(self.members.id) >= Some(view.first_newcomer);
            }
            if let Some(rank) = self
                .routes
                .broken(&self.members.peers)
                .and_then(|id| view.rank_of(id))
            {
                self.members
                    .fail(Fault::Lost(rank, "its connection has closed".into()));
            }
        }
        let number = self.members.own.last_number();
        if std::mem::replace(&mut self.noted_vote, number) != number
            && let Err(error) = self.seat.note_vote(self.members.id, number)
        {
            self.members.own.phase = Phase::Broken;
            self.members.own.votes.pop_if(|view| view.number == number);
            self.members.depart(&format!(
                "it cannot write to the folder for temporary files: {error}"
            ));
        }
        self.publish();
    }

    /// The ranks that a neighbour can pass frames to, and the neighbours.
    fn in_reach(&self) -> BTreeMap<Id, Route> {
        let near = self.routes.lines.values().map(|line| line.peer);
        let far = self
            .members
            .peers
            .values()
            .flat_map(|peer| peer.neighbours.iter().map(|&(id, _)| id));
        let ids = std::collections::BTreeSet::from_iter(
            near.chain(far).filter(|&id| id != self.members.id),
        );
        ids.into_iter()
            .filter_map(|id| Some((id, self.routes.to(id, &self.members.peers)?)))
            .collect()
    }

    fn send_control(&self, to: Id, route: Route, serial: u64, body: Bytes) {
        let header = Header {
            from: self.members.id,
            to,
            stream: CONTROL,
            view: 0,
            serial,
        };
        self.routes.lines[&route].send(Frame { header, body });
    }

    fn publish(&mut self) {
        let report = Report {
            status: self.members.own.clone(),
            address: self.address.clone(),
        };
        let version = match &self.published {
            Some((last, version)) => version + u64::from(*last != report),
            None => 1,
        };
        let (mut body, told) = (None, std::mem::take(&mut self.told));
        for (id, route) in self.in_reach() {
            if told.get(&id) != Some(&(version, route)) {
                let encode =
                    || Bytes::from(postcard::to_allocvec(&report).expect("plain data serializes"));
                self.send_control(id, route, version, body.get_or_insert_with(encode).clone());
            }
            self.told.insert(id, (version, route));
        }
        self.published = Some((report, version));
    }

    /// Shows each line, and each rank beyond the neighbours, that this rank lives.
    pub fn beat(&mut self) {
        let lines = self
            .routes
            .lines
            .iter()
            .map(|(&route, line)| (line.peer, route));
        let far = self
            .in_reach()
            .into_iter()
            .filter(|&(id, _)| self.routes.direct(id).is_none());
        for (id, route) in lines.chain(far) {
            self.send_control(id, route, 0, Bytes::new());
        }
        self.beats += 1;
        // One that does not hear this rank has dropped its report.
        let (id, peers) = (self.members.id, &self.members.peers);
        let is_informed = |other: &Id| {
            peers
                .get(other)
                .is_some_and(|peer| peer.hears.contains(&id))
        };
        let is_due = self.beats.is_multiple_of(BEATS_PER_STATUS);
        self.told.retain(|other, _| {
            is_informed(other) && !(is_due && self.routes.direct(*other).is_none())
        });
    }

    /// Every rank that the reports name.
    pub fn addresses(&self) -> impl Iterator<Item = (Id, &EndpointAddr)> {
        let told = self
            .known
            .values()
            .flat_map(|known| &known.report.status.neighbours);
        (self.members.own.neighbours.iter().chain(told)).map(|(id, address)| (*id, address))
    }
}
