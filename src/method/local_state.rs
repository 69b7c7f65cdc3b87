//! The state that differs from rank to rank between two exchanges.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::model::Flat;

/// How one rank's weights have left those that all ranks share. It has an entry for each parameter.
#[derive(Clone, Default)]
pub(crate) struct LocalState {
    /// The shared weights, where this rank may have left them.
    pub anchors: Flat,
    /// Where its next update counts from, if not from the anchor.
    pub starts: Flat,
    /// What the codec has held back of the updates whose mean has yet to land.
    pub held_back: Flat,
    pub tallies: Vec<Tally>,
}

/// What no exchange has delivered yet. Checkpoints store it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tally {
    pub steps: u64,
    /// This rank's weight in the mean: its samples, or else the steps that it did not skip.
    pub samples: u64,
    /// The samples of the update whose mean has arrived and has yet to land.
    #[serde(default)]
    pub sent_samples: u64,
    /// Whether any of the steps had a gradient for the parameter.
    pub has_moved: bool,
    #[serde(default)]
    pub edit: EditMark,
    /// Whether the mean that has arrived is of weights, and not of updates.
    #[serde(default)]
    pub is_replaced: bool,
    /// Whether the weights hold the mean steps of other ranks. All ranks have those, so they need no samples to count.
    #[serde(default)]
    pub has_inherited: bool,
}

/// What the user has done to a parameter.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum EditMark {
    #[default]
    None,
    /// It has new weights with the old values. A clamp may have changed those of other ranks.
    Touched,
    Changed,
}

impl Tally {
    /// The samples whose steps the next exchange averages. Edited weights take no mean that is on its
    /// way, so they still hold the steps that were sent for it.
    pub fn unshared_samples(self) -> u64 {
        match self.edit {
            EditMark::Changed => self.samples.saturating_add(self.sent_samples),
            EditMark::None | EditMark::Touched => self.samples,
        }
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, more: Self) {
        self.steps += more.steps;
        self.samples = self.samples.saturating_add(more.samples);
        self.sent_samples = self.sent_samples.saturating_add(more.sent_samples);
        self.has_moved |= more.has_moved;
        self.edit = self.edit.max(more.edit);
        self.has_inherited |= more.has_inherited;
        self.is_replaced |= more.is_replaced;
    }
}

impl LocalState {
    pub fn none(parameters: usize) -> Self {
        Self {
            anchors: vec![None; parameters],
            starts: vec![None; parameters],
            held_back: vec![None; parameters],
            tallies: vec![Tally::default(); parameters],
        }
    }
}
