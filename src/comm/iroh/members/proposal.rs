//! Which rank proposes the next view, when, and with whom in it.

use std::time::{Duration, Instant};

use super::{MOST_RANKS, Members};
use crate::comm::iroh::status::{Id, Phase, Status, View};

/// Two ranks that both propose would otherwise outbid each other as fast as their messages go.
const BETWEEN_PROPOSALS: Duration = Duration::from_millis(500);
/// Ranks that cannot hear each other get so long to find a route, before one is left out.
const FOR_ROUTES: Duration = Duration::from_secs(3);

impl Members {
    pub(super) fn propose(&mut self, now: Instant) {
        let wanted = match self.own.formed.clone() {
            Some(formed) => self.successor(&formed, now).map(|next| (formed.job, next)),
            None => self
                .founders()
                .map(|members| (self.job, (members.len(), members))),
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
        let mut ids = Vec::from_iter(self.peers.keys().copied());
        ids.retain(|&id| {
            !is_member(&id)
                && !self.peers[&id].has_ended(id)
                && self.is_ready(id)
                && is_wanted(&self.peers[&id])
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
}
