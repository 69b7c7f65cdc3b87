//! Says when the ranks compare checksums of their weights, and remembers where the weights were then.

use super::tolerance::Sample;
use crate::Result;
use crate::comm::Description;
use crate::model::{Flat, Parameter, parameters};
use crate::ops::scan::checksums;

/// The most exchanges between two comparisons.
const INTERVAL: u64 = 256;

/// It watches the parameters that are trained, or have been. Running statistics may differ.
#[derive(Default)]
pub(crate) struct ReplicaCheck {
    pub(super) is_on: bool,
    model: Description,
    updated: Vec<bool>,
    /// For each parameter, its weights when the replicas were last equal.
    pub(super) baselines: Vec<Option<Sample>>,
    /// Its weights at the last comparison. They become the baseline unless the checksums differ.
    pub(super) candidates: Vec<Option<Sample>>,
}

impl ReplicaCheck {
    pub fn new(is_on: bool) -> Self {
        Self {
            is_on,
            ..Self::default()
        }
    }

    /// Starts afresh for another model, which a step can bring after `reset_residuals`.
    fn adopt(&mut self, parameters: &[Parameter]) {
        let model = parameters::describe(parameters);
        if model != self.model {
            (self.model, self.updated) = (model, Vec::new());
            self.baselines = vec![None; parameters.len()];
            self.candidates = vec![None; parameters.len()];
        }
    }

    /// Every rank is about to update the parameters that have a mean.
    pub fn note(&mut self, parameters: &[Parameter], means: &Flat) {
        self.adopt(parameters);
        self.updated.resize(parameters.len(), false);
        for (updated, mean) in self.updated.iter_mut().zip(means) {
            *updated |= mean.is_some();
        }
    }

    pub fn drop_baselines(&mut self) {
        self.baselines.fill(None);
        self.candidates.fill(None);
    }

    pub fn forget(&mut self) {
        *self = Self::new(self.is_on);
    }

    /// Whether each parameter has been updated. It is empty before the first update.
    pub fn updated(&self) -> &[bool] {
        &self.updated
    }

    /// Often at first, since most causes are there from the start.
    pub fn is_due(exchanges: u64) -> bool {
        exchanges.is_multiple_of(INTERVAL) || exchanges < INTERVAL && exchanges.is_power_of_two()
    }

    /// The parameters to compare. A tied one is left out, since it follows its first.
    pub(super) fn watched(&mut self, parameters: &[Parameter]) -> Vec<bool> {
        self.adopt(parameters);
        let is_watched = |(index, parameter): (usize, &Parameter)| {
            (parameter.is_trained || self.updated.get(index) == Some(&true)) && !parameter.is_tied()
        };
        parameters.iter().enumerate().map(is_watched).collect()
    }

    /// The replica's checksum for the agreement that follows so many `exchanges`, if a comparison is
    /// due. `read` gives the chosen weights.
    pub fn checksum(
        &mut self,
        parameters: &[Parameter],
        exchanges: u64,
        read: impl FnOnce(&[bool]) -> Result<Flat>,
    ) -> Result<Option<u64>> {
        let is_due = Self::is_due(exchanges);
        // A resumed run needs a baseline before its first comparison.
        if !self.is_on || !is_due && self.baselines.iter().any(Option::is_some) {
            return Ok(None);
        }
        let weights = read(&self.watched(parameters))?;
        for (index, sample) in Sample::of_each(&weights, exchanges)?
            .into_iter()
            .enumerate()
        {
            // A skipped step makes the same comparison again, and the first one had no result.
            let passed = self.candidates[index]
                .take()
                .filter(|old| old.exchanges < exchanges);
            let baseline = &mut self.baselines[index];
            *baseline = passed.or(baseline.take()).or_else(|| sample.clone());
            self.candidates[index] = sample;
        }
        let join = |all: u64, next: u64| all.rotate_left(7) ^ next;
        let all = is_due.then(|| checksums(&weights)).transpose()?;
        Ok(all.map(|all| all.into_iter().flatten().fold(0, join)))
    }
}
