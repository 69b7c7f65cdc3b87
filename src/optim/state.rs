//! The calls that take an optimizer's state out, and put it back.

use std::path::Path;

use burn::module::Module;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::mending::Occasion;
use crate::checkpoint::{self, Job, LoadOptions, Snapshot};
use crate::comm::Call;
use crate::model::{Parameter, parameters};
use crate::twins::waiting;
use crate::{CompressedOptimizer, Error, Extras, Residuals, Result, StepError};

impl CompressedOptimizer {
    /// Saves the model, the inner optimizer, the step count and every rank's residuals into
    /// `folder`, with `progress`: any serde value that tells your loop where it is.
    ///
    /// Every rank calls it, and only rank 0 writes. It replaces the checkpoint that is there only
    /// once the new one is whole, and it does not alter training. For a large job, or one that may
    /// lose a machine, use [`Checkpoints`](crate::Checkpoints).
    ///
    /// # Errors
    ///
    /// [`Error::Checkpoint`] on every rank, if the disk fails, the folder has another run's
    /// checkpoint, or this state could not be resumed. The last checkpoint is then intact, and
    /// training can go on. [`Error::RankMismatch`] if the trained weights differ by more than rounding.
    ///
    /// ```
    /// use burn::{nn::LinearConfig, optim::AdamConfig, prelude::*};
    /// use burn_compress::{CompressedOptimizerConfig, Compression, run_threads};
    ///
    /// let folder = tempfile::tempdir()?;
    /// let run = |workers, epochs: usize| run_threads(workers, |worker| {
    ///     let mut optim = CompressedOptimizerConfig::new(Compression::one_bit())
    ///         .init(AdamConfig::new().init(), &worker)?;
    ///     let model = optim.broadcast(LinearConfig::new(8, 8).init(&Device::flex().autodiff()))?;
    ///     let (model, done) = optim.load_checkpoint(&folder, model)?;
    ///     for epoch in done.unwrap_or(0)..epochs {
    ///         // Train here.
    ///         optim.save_checkpoint(&folder, &model, &(epoch + 1))?;
    ///     }
    ///     Ok(done)
    /// });
    /// assert_eq!(run(2, 3)?, [None; 2]);
    /// assert_eq!(run(4, 5)?, [Some(3); 4]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn save_checkpoint<M: Module>(
        &mut self,
        folder: impl AsRef<Path>,
        model: &M,
        progress: &impl Serialize,
    ) -> Result<()> {
        self.save_checkpoint_with(folder, model, progress, Extras::new())
    }

    /// Like [`save_checkpoint`](Self::save_checkpoint), with a scheduler, more modules or more optimizers.
    pub fn save_checkpoint_with<M: Module>(
        &mut self,
        folder: impl AsRef<Path>,
        model: &M,
        progress: &impl Serialize,
        mut extras: Extras,
    ) -> Result<()> {
        let (model, parameters) = self.meet_to_save(model, &mut extras)?;
        let job = Job {
            extras: &extras.0,
            ..self.job(&parameters)
        };
        checkpoint::save(&job, folder.as_ref(), &model, progress)?;
        drop(job);
        self.note_save();
        Ok(())
    }

    /// Collective. Returns the model to save, whose trained weights are the same on all ranks.
    pub(super) fn meet_to_save<M: Module>(
        &mut self,
        model: &M,
        extras: &mut Extras,
    ) -> Result<(M, Vec<Parameter>)> {
        let parameters = self.features.check.as_trained(parameters::list(model));
        let (model, worker) = (
            self.meet_and_mend(model, &parameters)?,
            self.worker.metered(),
        );
        extras.each(|extra| extra.meet())?;
        worker.abort_on_error(
            self.prepare_save(&model)
                .and_then(|()| extras.each(|extra| extra.prepare())),
        )?;
        Ok((model, parameters))
    }

    /// Collective.
    pub(super) fn meet_and_mend<M: Module>(
        &mut self,
        model: &M,
        parameters: &[Parameter],
    ) -> Result<M> {
        let worker = self.worker.metered();
        self.note_edits(model)?;
        if parameters::list(model).iter().any(|one| one.is_trained) {
            self.features.buffers.commit(model);
        }
        self.meet(Call::Save, parameters, &worker)?;
        self.mend(Occasion::End, model, parameters, &worker)
    }

    /// Puts this rank into the state that a load would.
    pub(super) fn prepare_save(&mut self, model: &impl Module) -> Result<()> {
        let parameters = parameters::list(model);
        self.features.seeds.apply(&parameters, &self.reducer);
        self.features.decay.note(&self.inner, &parameters);
        self.features.widening.decide(&mut self.inner, &parameters)
    }

    /// Whether there has been a save since the last step.
    pub(super) fn is_saved(&self) -> bool {
        self.saved_at == Some(self.reducer.counts().steps)
    }

    pub(super) fn note_save(&mut self) {
        self.saved_at = Some(self.reducer.counts().steps);
    }

    /// Restores what [`save_checkpoint`](Self::save_checkpoint) or [`Checkpoints`](crate::Checkpoints)
    /// put into `folder`, and returns the model with the saved progress. With no checkpoint there,
    /// nothing changes and the progress is `None`.
    ///
    /// Every rank calls it. With the same worker count and settings, training goes on bit for bit.
    /// On other ranks or under another method, each saved rank's work still counts once.
    ///
    /// # Errors
    ///
    /// If a file is damaged, or is of another model or optimizer. Nothing has changed then.
    pub fn load_checkpoint<M: Module, P: DeserializeOwned>(
        &mut self,
        folder: impl AsRef<Path>,
        model: M,
    ) -> Result<(M, Option<P>), StepError<M>> {
        self.load_checkpoint_with(folder, model, Extras::new())
    }

    /// Like [`load_checkpoint`](Self::load_checkpoint), and it restores the `extras` in place. A
    /// checkpoint that lacks one of them is an error.
    pub fn load_checkpoint_with<M: Module, P: DeserializeOwned>(
        &mut self,
        folder: impl AsRef<Path>,
        model: M,
        extras: Extras,
    ) -> Result<(M, Option<P>), StepError<M>> {
        self.load_with_options(folder.as_ref(), model, extras, &mut LoadOptions::default())
    }

    pub(super) fn load_with_options<M: Module, P: DeserializeOwned>(
        &mut self,
        folder: &Path,
        model: M,
        extras: Extras,
        options: &mut LoadOptions,
    ) -> Result<(M, Option<P>), StepError<M>> {
        let loaded = extras.check().and_then(|()| {
            // Listing the parameters would draw their weights, which a broadcast may yet replace.
            let job = Job {
                extras: &extras.0,
                ..self.job(&[])
            };
            let changed = waiting::ended(&model);
            checkpoint::load(&job, folder, changed.as_ref().unwrap_or(&model), options)
        });
        match loaded {
            Ok(Some(snapshot)) => {
                let (model, progress) = self.restore(snapshot);
                self.note_save();
                // The extras come after this optimizer, in the order in which a save prepares them.
                extras.end_load(true);
                Ok((model, Some(progress)))
            }
            other => {
                extras.end_load(false);
                match other {
                    Err(error) => Err(StepError::new(error, model)),
                    Ok(_) => Ok((model, None)),
                }
            }
        }
    }

    pub(super) fn restore<M: Module, P>(&mut self, snapshot: Snapshot<M, P>) -> (M, P) {
        self.drop_delayed();
        (self.inner, self.features, self.run) = (snapshot.inner, snapshot.features, snapshot.run);
        let parameters = &snapshot.parameters;
        let has_state = |index: usize| {
            let mut arrays = snapshot.state.arrays.iter().map(|(_, array)| array);
            snapshot.reducer.residuals[index].unsent().next().is_some()
                || self.reducer.policy().is_sharded && parameters[index].is_trained
                || matches!(snapshot.state.exact.get(index), Some(Some(_)))
                || arrays.any(|array| matches!(array.get(index), Some(Some(_))))
        };
        self.features.edits.loaded = (0..parameters.len()).map(has_state).collect();
        self.algorithm.load(snapshot.state, parameters);
        self.reducer
            .restore(snapshot.reducer, parameters, &self.worker);
        self.reducer.forget_last_step();
        self.features.check.adopt(parameters);
        self.features.seeds.apply(parameters, &self.reducer);
        self.features.buffers.commit(&snapshot.model);
        self.claim_sums(&snapshot.model);
        self.note_paths(parameters);
        self.watch_edits(&snapshot.model, parameters);
        (snapshot.model, snapshot.progress)
    }

    /// The L2 norm of what this rank has not yet sent. It takes a pass over the residuals.
    ///
    /// It should level off. If it keeps growing, the codec is too coarse for the model.
    pub fn residual_norm(&self) -> Result<f64> {
        self.reducer.store().norm(&self.worker)
    }

    /// Copies this rank's residuals out, which does not alter training.
    ///
    /// # Errors
    ///
    /// If they are not all there is to save: before a [`flush`](Self::flush), with outer momentum,
    /// or under 1-bit Adam. Also if a panic in a step has left them half updated.
    pub fn residuals(&self) -> Result<Residuals> {
        self.refuse_other_state()?;
        if self.algorithm.standing().is_behind {
            let reason = "a delayed gradient would be missing from the residuals; call `flush` \
                          first, or use `save_checkpoint`";
            return Err(Error::setting("call", reason));
        }
        self.reducer.residuals_with_mask(&self.worker)
    }

    /// Replaces this rank's residuals with saved ones. A delayed gradient goes with the old ones.
    ///
    /// # Errors
    ///
    /// If they are from another rank, worker count, model or block size, or only one of the two
    /// optimizers uses `signs`. Nothing changes then. A model that has only gained parameters is no other one.
    pub fn load_residuals<M: Module>(&mut self, model: &M, residuals: &Residuals) -> Result<()> {
        self.refuse_other_state()?;
        let parameters = parameters::list(model);
        let state = self.reducer.state_with(residuals, &parameters)?;
        self.drop_delayed();
        self.reducer.restore(state, &parameters, &self.worker);
        Ok(())
    }

    /// Discards this rank's residuals, local momentum and any delayed gradient. A warm-up goes on
    /// where it was. The next step may bring another model.
    pub fn reset_residuals(&mut self) {
        self.drop_delayed();
        self.reducer.reset_residuals(&self.worker);
    }

    /// Resuming from the residuals alone would lose moments and local steps in silence.
    fn refuse_other_state(&self) -> Result<()> {
        let standing = self.algorithm.standing();
        if standing.has_moments || standing.moved.is_some() {
            let reason = "the residuals hold neither moments, local steps nor exact weights; use `save_checkpoint`";
            return Err(Error::setting("call", reason));
        }
        Ok(())
    }

    /// Discards the delayed gradient, and any error from its exchange.
    fn drop_delayed(&mut self) {
        drop(self.algorithm.finish_sum(&mut self.reducer, &self.worker));
        self.algorithm.take_delayed();
    }

    pub(super) fn job(&self, parameters: &[Parameter]) -> Job<'_> {
        Job {
            inner: &self.inner,
            reducer: &self.reducer,
            features: &self.features,
            state: self.algorithm.save(parameters),
            has_local_steps: self.algorithm.standing().moved.is_some(),
            run: self.run,
            extras: &[],
            worker: self.worker.metered(),
        }
    }
}
