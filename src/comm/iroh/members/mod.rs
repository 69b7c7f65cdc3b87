//! Decides who is in the job, from the ranks' statuses alone. It sends nothing and reads no clock.
//!
//! The oldest rank that waits proposes a view, and the view forms once all its members have voted for
//! it. A rank votes only for a view that has a quorum of the last one that formed, and of each that it
//! has voted for since. So of two sides that cannot hear each other, at most one goes on. This is the
//! dynamic voting of Yeger Lotem, Keidar and Dolev.

mod outlook;
mod proposal;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::status::{Departure, Fault, Id, Phase, Status, View};

/// Each rank tells all others of its connection to each, so a start takes work that grows with the fourth power of this.
pub(super) const MOST_RANKS: usize = 64;
/// A rank counts as lost after so long without a sign.
pub(super) const SILENCE: Duration = Duration::from_secs(7);

pub(super) struct Members {
    pub id: Id,
    pub own: Status,
    /// The others that are heard now.
    pub peers: BTreeMap<Id, Status>,
    /// The view that this rank has last trained in.
    pub view: Option<View>,
    /// On the first rank, how many a new job starts with.
    pub founds: Option<usize>,
    /// The name of a job that it starts.
    pub job: u64,
    /// The ranks that have had this one's seat.
    pub vouched: Vec<Departure>,
    /// Until then, members that are heard but busy are waited for.
    patient_until: Option<Instant>,
    proposed_at: Option<Instant>,
    split_since: Option<Instant>,
}

impl Members {
    pub fn new(id: Id, own: Status) -> Self {
        Self {
            id,
            own,
            peers: BTreeMap::new(),
            view: None,
            founds: None,
            job: 0,
            vouched: Vec::new(),
            patient_until: None,
            proposed_at: None,
            split_since: None,
        }
    }

    pub fn ask_for_view(&mut self, patient_until: Instant) {
        (self.own.phase, self.patient_until) = (Phase::Ready, Some(patient_until));
    }

    /// Only a view's first fault counts.
    pub fn fail(&mut self, fault: Fault) {
        if self.own.phase == Phase::Training {
            (self.own.phase, self.own.fault) = (Phase::Broken, Some(fault));
        }
    }

    pub fn depart(&mut self, reason: &str) {
        if self.departure_of(self.id).is_none() {
            let (id, last_vote, reason) = (self.id, self.own.last_number(), reason.into());
            self.own.departures.push(Departure {
                id,
                last_vote,
                reason,
            });
        }
    }

    pub fn departure_of(&self, id: Id) -> Option<&Departure> {
        self.own.departures.iter().find(|one| one.id == id)
    }

    /// Takes whatever step the statuses now allow.
    pub fn advance(&mut self, now: Instant) {
        let job = self.own.formed.as_ref().map(|view| view.job);
        // A first rank that cannot reach its old job starts another, and then the later one gives way.
        let ends_this_job = |(&id, peer): (&Id, &Status)| match peer.formed.as_ref().zip(job) {
            Some((view, job)) if view.job == job => peer.is_superseded,
            Some((view, job)) => {
                view.job < job && peer.phase == Phase::Training && !peer.has_ended(id)
            }
            None => false,
        };
        if self.peers.iter().any(ends_this_job) {
            self.own.is_superseded = true;
            self.depart("an earlier job of this ticket is still running; start this rank again to join that one");
        }
        self.peers.retain(|_, peer| {
            (peer.formed.as_ref().zip(job)).is_none_or(|(view, job)| view.job == job)
        });
        self.own.hears = self.peers.keys().copied().collect();
        if self.departure_of(self.id).is_some() {
            return;
        }
        self.note_formed();
        self.note_departures();
        if self.own.phase == Phase::Ready {
            self.vote();
            self.propose(now);
            self.note_formed();
        }
        if let Some(fault) = self.fault() {
            self.fail(fault);
        }
    }

    fn status_of(&self, id: Id) -> Option<&Status> {
        let status = if id == self.id {
            Some(&self.own)
        } else {
            self.peers.get(&id)
        };
        status.filter(|_| self.departure_of(id).is_none())
    }

    fn is_ready(&self, id: Id) -> bool {
        self.status_of(id)
            .is_some_and(|status| status.phase == Phase::Ready)
    }

    fn note_formed(&mut self) {
        let vote = self.own.votes.last().cloned();
        let has_voted = |view: &View, id| {
            self.status_of(id)
                .is_some_and(|status| status.votes.last() == Some(view))
        };
        let unanimous = vote
            .iter()
            .filter(|view| view.members.iter().all(|&id| has_voted(view, id)));
        // A rank that has just started takes only a member's word, or a job that has ended could live on as hearsay.
        let is_shown = |id: Id, peer: &Status, view: &View| {
            self.view.is_some()
                || view.members.contains(&self.id)
                || view.members.contains(&id) && !peer.has_ended(id)
        };
        let known = self
            .peers
            .iter()
            .filter_map(|(&id, peer)| peer.formed.as_ref().filter(|view| is_shown(id, peer, view)));
        let number = self.own.formed.as_ref().map_or(0, |view| view.number);
        let newest = known.chain(unanimous).max_by_key(|view| view.number);
        let Some(newest) = newest.filter(|view| view.number > number).cloned() else {
            return;
        };
        self.own.votes.retain(|view| view.number > newest.number);
        if vote.as_ref() == Some(&newest) && self.own.phase == Phase::Ready {
            (self.own.phase, self.own.fault, self.view) = (Phase::Training, None, vote);
        }
        self.own.formed = Some(newest);
    }

    /// Keeps those that bear on a view which still counts.
    fn note_departures(&mut self) {
        let told = self.peers.values().flat_map(|peer| &peer.departures);
        let all = (self.own.departures.iter().chain(&self.vouched).chain(told))
            .filter(|one| one.id != self.id);
        let views = || {
            self.own
                .formed
                .iter()
                .chain(&self.own.votes)
                .chain(&self.view)
        };
        let mut kept = Vec::<Departure>::new();
        for one in all.filter(|one| views().any(|view| view.members.contains(&one.id))) {
            if kept.iter().all(|other| other.id != one.id) {
                kept.push(one.clone());
            }
        }
        self.own.departures = kept;
    }

    /// Whether `members` are over half of `view`, or the half with its oldest rank. A rank that has ended
    /// with no later vote can help no other side, so it does not count.
    fn is_quorum(&self, members: &[Id], view: &View) -> bool {
        let counts = |&&id: &&Id| {
            self.departure_of(id)
                .is_none_or(|gone| gone.last_vote > view.number)
        };
        let voters = Vec::from_iter(view.members.iter().filter(counts));
        let present = voters.iter().filter(|id| members.contains(id)).count();
        let has_oldest = voters.first().is_some_and(|id| members.contains(id));
        2 * present + usize::from(has_oldest) > voters.len()
    }

    fn suits(&self, (job, members): (u64, &[Id]), voter: &Status) -> bool {
        let number = self.own.formed.as_ref().map_or(0, |view| view.number);
        let open = voter.votes.iter().filter(|view| view.number > number);
        (self.own.formed.iter().chain(open))
            .all(|view| view.job != job || self.is_quorum(members, view))
    }

    fn vote(&mut self) {
        let proposal = |(&id, peer): (&Id, &Status)| {
            let view = peer
                .votes
                .last()
                .filter(|view| view.proposer == id && self.is_ready(id))?;
            let is_of_this_job = self.own.formed.iter().all(|formed| formed.job == view.job);
            let is_new = view.number > self.own.last_number() && view.members.contains(&self.id);
            (is_of_this_job && is_new && self.suits((view.job, &view.members), &self.own))
                .then(|| view.clone())
        };
        let newest = self
            .peers
            .iter()
            .filter_map(proposal)
            .max_by_key(|view| view.number);
        self.own.votes.extend(newest);
    }
}
