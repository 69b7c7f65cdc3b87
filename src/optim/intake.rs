//! What a call does with the changes that the user's loop has made to the model since the last one.

use burn::module::Module;

use crate::collective::Share;
use crate::compat::{FloatSnapshot, apply_running_updates};
use crate::model::{Parameter, parameters};
use crate::replicas::Buffer;
use crate::{CompressedOptimizer, Result, StepError};

type Outcome<M> = Result<M, StepError<M>>;

impl CompressedOptimizer {
    /// Tells the method of the user's edits, runs `call`, and watches the model that comes of it.
    pub(super) fn with_edits<M: Module>(
        &mut self,
        model: M,
        parameters: &[Parameter],
        call: impl FnOnce(&mut Self, M) -> Outcome<M>,
    ) -> Outcome<M> {
        let outcome = match self.take_edits(&model, parameters) {
            Ok(()) => call(self, model),
            Err(error) => Err(StepError::new(error, model)),
        };
        let (result, model) = match outcome.map_err(StepError::into_parts) {
            Ok(model) => (Ok(()), model),
            Err((error, model)) => (Err(error), model),
        };
        self.watch_edits(&model, parameters);
        match result {
            Ok(()) => Ok(model),
            Err(error) => Err(StepError::new(error, model)),
        }
    }

    /// For a call that only borrows the model.
    pub(super) fn note_edits(&mut self, model: &impl Module) -> Result<()> {
        let parameters = parameters::list(model);
        self.take_edits(model, &parameters)?;
        self.watch_edits(model, &parameters);
        Ok(())
    }

    fn take_edits(&mut self, model: &impl Module, parameters: &[Parameter]) -> Result<()> {
        let edits = self
            .worker
            .abort_on_error(self.features.edits.take(model, parameters))?;
        if edits.is_empty() {
            return Ok(());
        }
        // In mid-round, the exchange of the edited weights drops their residuals.
        let spared = match self.algorithm.standing().moved {
            None => self.reducer.spare_edited(&edits, &self.worker),
            Some(_) => Ok(()),
        };
        let noted = spared.and_then(|()| {
            self.algorithm
                .note_edits(edits, &mut self.reducer, &self.worker)
        });
        noted.inspect_err(|error| {
            if matches!(error, crate::Error::Device(_)) {
                self.worker.abort(error)
            }
        })
    }

    /// The weights that this optimizer has never moved may be another's. A lone worker has no residuals.
    pub(super) fn watch_edits(&mut self, model: &impl Module, parameters: &[Parameter]) {
        let (settings, check) = (&self.features.settings, &self.features.check);
        let is_own_model = check.updated().is_empty() || check.is_of(parameters);
        if settings.is_alone && !settings.has_delay && !settings.method.is_local() || !is_own_model
        {
            return;
        }
        let moved = self.algorithm.standing().moved.unwrap_or_default();
        // Under local steps, another rank may have moved weights that this one has not.
        let watches_all = settings.has_delay
            || settings.method.is_local() && !self.worker.has_several_optimizers();
        let is_watched = |(index, one): (usize, &Parameter)| {
            let is_own = [check.updated(), &moved, &self.features.edits.loaded]
                .iter()
                .any(|flags| flags.get(index) == Some(&true));
            one.len() > 0 && !one.is_tied() && (is_own || watches_all && one.is_trained)
        };
        let watched = Vec::from_iter(parameters.iter().enumerate().map(is_watched));
        self.features.edits.remember(model, parameters, &watched);
    }

    /// From now on, this optimizer alone may add up the changes of the sums in `model`.
    pub(super) fn claim_sums(&mut self, model: &impl Module) {
        self.features
            .buffers
            .claim_sums(model, self.reducer.id(), &self.worker);
    }

    /// The tensors of `model` that are not trained, and hold no local steps.
    pub(super) fn buffers(&self, model: &impl Module, parameters: &[Parameter]) -> Vec<Buffer> {
        let moved = self.algorithm.standing().moved.unwrap_or_default();
        let is_trained =
            |(index, one): (usize, &Parameter)| one.is_trained || moved.get(index) == Some(&true);
        (self.features.buffers).list(
            model,
            &Vec::from_iter(parameters.iter().enumerate().map(is_trained)),
        )
    }

    /// Collective. Runs `call` on the model with its buffers merged, for a step of that `share` or else
    /// for a flush. If anything fails, the buffers go back to what they were.
    pub(super) fn with_merged<M: Module>(
        &mut self,
        model: M,
        parameters: &[Parameter],
        share: Option<Share>,
        call: impl FnOnce(&mut Self, M) -> Outcome<M>,
    ) -> Outcome<M> {
        let is_due = self.features.buffers.merges_in_steps()
            && self.algorithm.ends_round(self.reducer.policy());
        if self.worker.size() == 1 || share.is_some() && self.features.settings.state.is_empty() {
            return call(self, model);
        }
        let (buffers, ledger) = (
            self.buffers(&model, parameters),
            self.features.buffers.ledger.clone(),
        );
        self.features
            .buffers
            .count_means(&buffers, share.map_or(0, Share::weight));
        if share.is_some() && !is_due {
            return call(self, model);
        }
        apply_running_updates(&model);
        let floats = FloatSnapshot::of(&model);
        let merged = (self.features.buffers).merge(
            &model,
            parameters,
            &buffers,
            share.is_none(),
            &self.worker,
        );
        let error = match merged.map(|merged| call(self, merged)) {
            Ok(Ok(model)) => return Ok(model),
            Ok(Err(failed)) => failed.into(),
            Err(error) => error,
        };
        floats.put_back(&model);
        self.features.buffers.ledger = ledger;
        Err(StepError::new(error, model))
    }
}
