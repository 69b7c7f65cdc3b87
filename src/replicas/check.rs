//! Says which weights the ranks compare, and when.

use super::tolerance::{self, Sample};
use crate::Result;
use crate::comm::Description;
use crate::model::{Flat, Parameter, parameters};
use crate::ops::scan::checksums;

/// The most exchanges between two comparisons.
const INTERVAL: u64 = 256;

/// Which parameters a comparison is of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope<'a> {
    /// In a step, those that this optimizer is updating.
    Updating,
    /// In a flush or a save, all that are trained or have been.
    All,
    /// In a flush or a save beside local steps, only those that this optimizer has updated or that
    /// these flags say it has moved. Another optimizer's may differ on purpose.
    Own(&'a [bool]),
}

#[derive(Default)]
pub(crate) struct ReplicaCheck {
    pub(super) is_on: bool,
    model: Description,
    updated: Vec<bool>,
    /// The parameters as they were when any last needed a gradient.
    in_training: Vec<Parameter>,
    /// A sample of each parameter before the run's first update. A resumed run has none.
    pub(super) starts: Vec<Option<Sample>>,
    /// How many exchanges there had been when a step last compared whole tensors.
    pub(super) copied_at: Option<u64>,
    /// Whether the last comparison has ended in an error, which a broadcast is the remedy for.
    pub has_refused: bool,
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
            self.in_training.clear();
        }
        if parameters.iter().any(|one| one.is_trained) {
            self.in_training = parameters.to_vec();
        }
    }

    /// Whether these are the parameters that it has been watching.
    pub fn is_of(&self, parameters: &[Parameter]) -> bool {
        self.model == parameters::describe(parameters)
    }

    /// Every rank is about to update the parameters that have a mean.
    pub fn note(&mut self, parameters: &[Parameter], means: &Flat) {
        self.adopt(parameters);
        self.updated.resize(parameters.len(), false);
        for (updated, mean) in self.updated.iter_mut().zip(means) {
            *updated |= mean.is_some();
        }
    }

    /// Whether each parameter has been updated. It is empty before the first update.
    pub fn updated(&self) -> &[bool] {
        &self.updated
    }

    /// Often at first, since most causes are there from the start.
    pub fn is_due(exchanges: u64) -> bool {
        exchanges.is_multiple_of(INTERVAL) || exchanges < INTERVAL && exchanges.is_power_of_two()
    }

    /// A model from `valid()` needs no gradient and has lost its ties. This gives its `parameters`
    /// those of the model that is being trained.
    pub fn as_trained(&mut self, mut parameters: Vec<Parameter>) -> Vec<Parameter> {
        // A call that brings another model by mistake must not make it forget this one.
        if !self.updated.is_empty() && !self.is_of(&parameters) {
            return parameters;
        }
        self.adopt(&parameters);
        if !parameters.iter().any(|one| one.is_trained) {
            for (parameter, trained) in parameters.iter_mut().zip(&self.in_training) {
                (parameter.is_trained, parameter.tie) = (trained.is_trained, trained.tie);
            }
            for (parameter, is_updated) in parameters.iter_mut().zip(&self.updated) {
                parameter.is_trained |= is_updated;
            }
        }
        parameters
    }

    /// The parameters to compare. A tied one follows its first.
    pub(super) fn watched(&mut self, parameters: &[Parameter], scope: Scope) -> Vec<bool> {
        let parameters = self.as_trained(parameters.to_vec());
        let is_known = self.is_of(&parameters);
        let is_watched = |(index, parameter): (usize, &Parameter)| {
            let is_updated = is_known && self.updated.get(index) == Some(&true);
            let is_in_scope = match scope {
                Scope::Updating => parameter.is_trained && is_updated,
                Scope::Own(moved) => is_updated || moved.get(index) == Some(&true),
                Scope::All => parameter.is_trained || is_updated,
            };
            is_in_scope && !parameter.is_tied()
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
        if exchanges == 0 && self.updated.is_empty() {
            self.adopt(parameters);
        }
        if !self.is_on || !Self::is_due(exchanges) {
            return Ok(None);
        }
        // Before the first update, any trained parameter may turn out to be this optimizer's.
        let scope = if exchanges > 0 {
            Scope::Updating
        } else {
            Scope::All
        };
        let weights = read(&self.watched(parameters, scope))?;
        if exchanges == 0 {
            self.starts = tolerance::samples(&weights)?;
        }
        let all = checksums(&weights)?.into_iter().flatten();
        Ok(Some(all.fold(0, |all, next| all.rotate_left(7) ^ next)))
    }
}
