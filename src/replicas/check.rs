//! Says which weights the ranks compare, and when.

use super::tolerance::{self, Sample};
use crate::Result;
use crate::comm::Description;
use crate::model::{Flat, Parameter, parameters};
use crate::ops::scan::checksums;

/// The most exchanges between two comparisons.
const INTERVAL: u64 = 256;

#[derive(Default)]
pub(crate) struct ReplicaCheck {
    pub(super) is_on: bool,
    model: Description,
    updated: Vec<bool>,
    /// Which parameters needed a gradient, when any last did.
    marked: Vec<bool>,
    /// A sample of each parameter before the run's first update. A resumed run has none.
    pub(super) starts: Vec<Option<Sample>>,
    /// How many exchanges there had been when a step last compared whole tensors.
    pub(super) copied_at: Option<u64>,
}

impl ReplicaCheck {
    pub fn new(is_on: bool) -> Self {
        Self {
            is_on,
            ..Self::default()
        }
    }

    /// Notes what is trained. It starts afresh for another model, which a step can bring after
    /// `reset_residuals`.
    pub fn adopt(&mut self, parameters: &[Parameter]) {
        let model = parameters::describe(parameters);
        if model != self.model {
            (self.model, self.updated, self.starts) = (model, Vec::new(), Vec::new());
            self.marked = vec![false; parameters.len()];
        }
        if parameters.iter().any(|one| one.is_trained) {
            self.marked = parameters.iter().map(|one| one.is_trained).collect();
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

    /// Whether each parameter is being trained. A model from `valid()` marks none as such, and it is
    /// then those that have been updated, or before any update those that were marked.
    pub fn trained(&mut self, parameters: &[Parameter]) -> Vec<bool> {
        self.adopt(parameters);
        match parameters.iter().any(|one| one.is_trained) || self.updated.is_empty() {
            true => self.marked.clone(),
            false => self.updated.clone(),
        }
    }

    /// The parameters to compare. A step leaves out those that another optimizer may be moving, and a
    /// tied one follows its first.
    pub(super) fn watched(&mut self, parameters: &[Parameter], is_in_step: bool) -> Vec<bool> {
        let trained = self.trained(parameters);
        let is_watched = |(index, parameter): (usize, &Parameter)| {
            let is_updated = self.updated.get(index) == Some(&true);
            let is_own = match is_in_step {
                true => trained[index] && is_updated,
                false => trained[index] || is_updated,
            };
            is_own && !parameter.is_tied()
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
        if !self.is_on || !Self::is_due(exchanges) {
            return Ok(None);
        }
        // Before the first update, any trained parameter may turn out to be this optimizer's.
        let weights = read(&self.watched(parameters, exchanges > 0))?;
        if exchanges == 0 {
            self.starts = tolerance::samples(&weights)?;
        }
        let all = checksums(&weights)?.into_iter().flatten();
        Ok(Some(all.fold(0, |all, next| all.rotate_left(7) ^ next)))
    }
}
