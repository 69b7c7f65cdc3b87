//! Catches replicas that have drifted apart, by a checksum of their weights.

use super::parameters::{self, Flat, Parameter};
use crate::comm::Description;

/// The most exchanges between two comparisons.
const INTERVAL: u64 = 256;

/// It looks only at the parameters that were last updated, as running statistics may differ.
pub(crate) struct ReplicaCheck {
    is_on: bool,
    model: Description,
    updated: Vec<bool>,
}

impl ReplicaCheck {
    pub fn new(is_on: bool) -> Self {
        Self {
            is_on,
            model: Description::default(),
            updated: Vec::new(),
        }
    }

    /// Every rank is about to update the parameters that have a mean.
    pub fn note(&mut self, parameters: &[Parameter], means: &Flat) {
        self.model = parameters::describe(parameters);
        self.updated = parameters::are_present(means);
    }

    /// Like [`note`](Self::note) for a part of the model, so what was updated before still counts.
    pub fn note_more(&mut self, parameters: &[Parameter], means: &Flat) {
        let (model, before) = (
            std::mem::take(&mut self.model),
            std::mem::take(&mut self.updated),
        );
        self.note(parameters, means);
        if model == self.model {
            for (updated, before) in self.updated.iter_mut().zip(before) {
                *updated |= before;
            }
        }
    }

    pub fn forget(&mut self) {
        *self = Self::new(self.is_on);
    }

    /// Empty before the first update.
    pub fn updated(&self) -> &[bool] {
        &self.updated
    }

    /// Often at first, since most causes are there from the start.
    pub fn is_due(exchanges: u64) -> bool {
        exchanges.is_multiple_of(INTERVAL) || exchanges < INTERVAL && exchanges.is_power_of_two()
    }

    /// The parameters to compare after so many `exchanges`, if a comparison is due.
    pub fn due(&self, parameters: &[Parameter], exchanges: u64) -> Option<&[bool]> {
        (self.is_on && Self::is_due(exchanges) && parameters::describe(parameters) == self.model)
            .then_some(&self.updated)
    }
}
