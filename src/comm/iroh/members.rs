//! Decides who is in the job, from the ranks' statuses alone. It sends nothing and reads no clock.
//!
//! The oldest rank that waits proposes a view, and the view forms once all its members have voted for
//! it. A rank votes only for a view that has a quorum of the last one that formed, and of each that it
//! has voted for since. So of two sides that cannot hear each other, at most one goes on. This is the
//! dynamic voting of Yeger Lotem, Keidar and Dolev.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::status::{Departure, Fault, Id, Phase, Status, View};

/// Each rank tells all others of its connection to each, so a start takes work that grows with the fourth power of this.
pub(super) const MOST_RANKS: usize = 64;
/// A rank counts as lost after so long without a sign.
pub(super) const SILENCE: Duration = Duration::from_secs(7);
/// Two ranks that both propose would otherwise outbid each other as fast as their messages go.
const BETWEEN_PROPOSALS: Duration = Duration::from_millis(500);
/// Ranks that cannot hear each other get so long to find a route, before one is left out.
const FOR_ROUTES: Duration = Duration::from_secs(3);

pub(super) struct Members {
    pub id: Id,
    pub own: Status,
    /// The others that are heard now.
    pub peers: BTreeMap<Id, Status>,
    /// The view that this rank has last trained in.
    pub view: Option<View>,
    /// On the first rank, how many a new job starts with.
    pub founds: Option<usize>,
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
        let known = self.peers.values().filter_map(|peer| peer.formed.as_ref());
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

    fn suits(&self, (job, members): (Id, &[Id]), voter: &Status) -> bool {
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

    fn propose(&mut self, now: Instant) {
        let wanted = match self.own.formed.clone() {
            Some(formed) => self.successor(&formed, now).map(|next| (formed.job, next)),
            None => self
                .founders()
                .map(|members| (self.id, (members.len(), members))),
        };
        let Some((job, (first_newcomer, members))) = wanted else {
            return;
        };
        let voters = Vec::from_iter(members.iter().filter_map(|&id| self.status_of(id)));
        let is_open = |view: &View| {
            let may_vote = |voter: &&Status| {
                voter.last_number() < view.number || voter.votes.last() == Some(view)
            };
            view.proposer == self.id && view.members == members && voters.iter().all(may_vote)
        };
        let is_early = self
            .proposed_at
            .is_some_and(|last| now < last + BETWEEN_PROPOSALS)
            && !self.own.votes.is_empty();
        if is_early
            || self.own.votes.last().is_some_and(is_open)
            || !voters
                .iter()
                .all(|voter| self.suits((job, &members), voter))
        {
            return;
        }
        let last = voters
            .iter()
            .map(|voter| voter.last_number())
            .max()
            .unwrap_or(0);
        let (number, proposer) = (last.saturating_add(1), self.id);
        self.own.votes.push(View {
            job,
            number,
            proposer,
            members,
            first_newcomer,
        });
        self.proposed_at = Some(now);
    }

    /// `chosen`, and those `candidates` that hear and are heard by all before them.
    fn with_connected(
        &self,
        mut chosen: Vec<Id>,
        candidates: impl IntoIterator<Item = Id>,
    ) -> Vec<Id> {
        let hears = |one, other| {
            self.status_of(one)
                .is_some_and(|status| status.hears.contains(&other))
        };
        for id in candidates {
            if chosen.len() < MOST_RANKS
                && chosen
                    .iter()
                    .all(|&other| hears(id, other) && hears(other, id))
            {
                chosen.push(id);
            }
        }
        chosen
    }

    /// The ready ranks outside any view that `is_wanted`, with those of one machine side by side.
    fn outsiders(&self, is_wanted: impl Fn(&Status) -> bool) -> Vec<Id> {
        let is_member = |id: &Id| self.own.formed.iter().any(|view| view.members.contains(id));
        let has_ended = |id: Id| self.peers[&id].departures.iter().any(|one| one.id == id);
        let mut ids = Vec::from_iter(self.peers.keys().copied());
        ids.retain(|&id| {
            !is_member(&id) && !has_ended(id) && self.is_ready(id) && is_wanted(&self.peers[&id])
        });
        ids.sort_by_key(|id| {
            let origin = self.peers[id].origin;
            (origin.rank, origin.host != self.own.origin.host, origin)
        });
        ids
    }

    /// The members of a new job, once enough have come.
    fn founders(&self) -> Option<Vec<Id>> {
        let count = self.founds?;
        let ranks = self.with_connected(vec![self.id], self.outsiders(|_| true));
        Some(ranks.get(..count)?.to_vec())
    }

    fn with_callers(&self, members: Vec<Id>) -> Vec<Id> {
        self.with_connected(
            members,
            self.outsiders(|peer| peer.terms.is_some() && peer.terms == self.own.terms),
        )
    }

    /// Whether a new view would have more ranks.
    pub fn has_callers(&self) -> bool {
        let is_training = self.own.phase == Phase::Training;
        (self.view.iter()).any(|view| {
            is_training && self.with_callers(view.members.clone()).len() > view.members.len()
        })
    }

    /// If it is for this rank to propose now: how many of `view` go on, and all members.
    fn successor(&mut self, view: &View, now: Instant) -> Option<(usize, Vec<Id>)> {
        let heard = view
            .members
            .iter()
            .copied()
            .filter(|&id| self.status_of(id).is_some());
        let (ready, busy): (Vec<Id>, Vec<Id>) = heard.partition(|&id| self.is_ready(id));
        let is_patient = self.patient_until.is_some_and(|end| now < end);
        let split_since = self.split_since.take();
        if ready.first() != Some(&self.id) || is_patient && !busy.is_empty() {
            return None;
        }
        let old = self.with_connected(Vec::new(), ready.iter().copied());
        if old.len() < ready.len()
            && now < *self.split_since.insert(split_since.unwrap_or(now)) + FOR_ROUTES
        {
            return None;
        }
        Some((old.len(), self.with_callers(old)))
    }

    /// Why the view in which this rank trains cannot go on.
    fn fault(&self) -> Option<Fault> {
        let view = self
            .view
            .as_ref()
            .filter(|_| self.own.phase == Phase::Training)?;
        let others = || (0..).zip(&view.members).filter(|&(_, &id)| id != self.id);
        let ended = || {
            others().find_map(|(rank, &id)| {
                Some(Fault::Lost(rank, self.departure_of(id)?.reason.clone()))
            })
        };
        let silent = || {
            let (rank, _) = others().find(|(_, id)| !self.peers.contains_key(id))?;
            Some(Fault::Lost(
                rank,
                format!("nothing has come from it for {SILENCE:?}"),
            ))
        };
        let left = || {
            let (rank, id) = others().find(|(_, id)| self.peers[id].has_left(view))?;
            // Its own fault names the rank that is to blame, unless that is this one.
            let is_about_another = |fault: &Fault| !matches!(fault, &Fault::Lost(lost, _) if Some(lost) == view.rank_of(self.id));
            let told = self.peers[id].fault.clone().filter(is_about_another);
            Some(
                told.unwrap_or_else(|| {
                    Fault::Lost(rank, "it is looking for the ranks anew".into())
                }),
            )
        };
        let passed =
            || (self.own.last_number() > view.number).then(|| Fault::Other(LEFT_OUT.into()));
        ended().or_else(passed).or_else(silent).or_else(left)
    }

    /// Why this rank, which waits for a view, will never get one.
    pub fn refusal(&self) -> Option<String> {
        let formed = self
            .own
            .formed
            .as_ref()
            .filter(|view| view.rank_of(self.id).is_none())?;
        let Some(own) = &self.own.terms else {
            return Some(LEFT_OUT.into());
        };
        if formed
            .members
            .iter()
            .all(|&id| self.departure_of(id).is_some())
        {
            return Some("the job has ended".into());
        }
        if formed.members.len() >= MOST_RANKS {
            return Some(format!("the job has {MOST_RANKS} ranks, which is the most"));
        }
        let mut theirs = formed
            .members
            .iter()
            .filter_map(|&id| self.status_of(id)?.terms.as_ref());
        let part = theirs.find_map(|theirs| own.difference(theirs))?;
        Some(format!(
            "the job does not let this rank in, since they differ in {part}"
        ))
    }

    /// What this rank is waiting for.
    pub fn wanting(&self) -> String {
        let Some(formed) = &self.own.formed else {
            return match (self.founds, self.peers.len()) {
                (Some(ranks), came) => format!("{} of {ranks} ranks have come", came + 1),
                (None, 0) => "no machine of the ticket answers; the first must be running, and its UDP port open".into(),
                (None, came) => format!("{} ranks have come, and the job needs more", came + 1),
            };
        };
        let heard = Vec::from_iter(
            formed
                .members
                .iter()
                .copied()
                .filter(|&id| self.status_of(id).is_some()),
        );
        if !self.is_quorum(&heard, formed) {
            let (heard, all) = (heard.len(), formed.members.len());
            format!(
                "only {heard} of the job's {all} ranks are in reach, and the others may be training on"
            )
        } else if formed.rank_of(self.id).is_none() {
            "the job has not let this rank in; a `TrainingLoop` or a Learner does so between two steps".into()
        } else {
            "some ranks have not yet asked to go on".into()
        }
    }
}

const LEFT_OUT: &str = "the others have gone on without this rank";
