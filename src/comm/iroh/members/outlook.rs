//! What the statuses mean for this rank: why its view has failed, and what it is waiting for.

use super::{MOST_RANKS, Members, SILENCE};
use crate::comm::iroh::status::{Fault, Id, Phase, View};

const LEFT_OUT: &str = "the others have gone on without this rank";

impl Members {
    /// Why the view in which this rank trains cannot go on.
    pub(super) fn fault(&self) -> Option<Fault> {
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
        if self.view.is_none()
            && formed
                .members
                .iter()
                .all(|&id| self.status_of(id).is_none())
        {
            return Some("the job has ended, or none of its ranks is in reach any more".into());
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

    /// Whether too few ranks are in reach for the job to go on here.
    pub fn is_cut_off(&self) -> bool {
        let is_short = |view: &View| {
            let heard = view
                .members
                .iter()
                .copied()
                .filter(|&id| self.status_of(id).is_some());
            !self.is_quorum(&Vec::from_iter(heard), view)
        };
        self.own.formed.as_ref().is_some_and(is_short)
    }

    /// Whether every other rank of this one's view has finished or ended.
    pub fn is_last(&self) -> bool {
        let has_finished = |id: &Id| {
            self.peers
                .get(id)
                .is_some_and(|peer| matches!(peer.phase, Phase::Finished(_)) || peer.has_ended(*id))
        };
        let is_done =
            |id: &Id| *id == self.id || self.departure_of(*id).is_some() || has_finished(id);
        self.view.as_ref().is_some_and(|view| {
            view.members.iter().all(is_done) && self.own.formed.as_ref() == Some(view)
        })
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
        if self.is_cut_off() {
            let heard = formed
                .members
                .iter()
                .filter(|&&id| self.status_of(id).is_some());
            format!(
                "only {} of the job's {} ranks are in reach, and the others may be training on; if they are gone for good, \
                 stop the ranks that wait, and start the job again from its checkpoint",
                heard.count(),
                formed.members.len()
            )
        } else if formed.rank_of(self.id).is_none() {
            "the job has not let this rank in; a `TrainingLoop` or a Learner does so between two steps".into()
        } else {
            "some ranks have not yet asked to go on".into()
        }
    }
}
