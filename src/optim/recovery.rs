//! The calls for a job that loses ranks, or is told to end.

use burn::module::Module;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::signals::Signals;
use crate::checkpoint::Handover;
use crate::model::parameters;
use crate::{CompressedOptimizer, Error, Result, StepError};

/// So often may ranks come and go with no step between.
pub(super) const MOST_RETURNS: usize = 16;

impl CompressedOptimizer {
    /// Goes on with the ranks that are left, after any call has failed with [`Error::Comm`]. Each of
    /// them calls it, with its model and with `progress`: any serde value that says where its loop is.
    ///
    /// A failure can catch one rank before a step and another after it. All get the model, the
    /// optimizer and the progress of the one that has come furthest. The worker and its clones then
    /// have a new [`rank`](crate::Worker::rank) and [`size`](crate::Worker::size), so split your data again.
    ///
    /// [Declared state](crate::CompressedOptimizerConfig::with_state) goes back to what it was after that step.
    /// The residuals of the lost ranks are gone, and under sharding those of a rank that was a step behind.
    ///
    /// # Errors
    ///
    /// If the transport cannot go on. Threads and iroh can, and so can Open MPI 5 with ULFM after a process
    /// has died. Also if the state could not be [saved](Self::save_checkpoint). It is then as it was.
    ///
    /// ```
    /// use burn::{nn::LinearConfig, optim::{GradientsParams, SgdConfig}, prelude::*};
    /// use burn_compress::{CompressedOptimizerConfig, Error, run_threads};
    ///
    /// let sizes = run_threads(3, |worker| {
    ///     let device = Device::flex().autodiff();
    ///     let mut optim = CompressedOptimizerConfig::default().init(SgdConfig::new().init(), &worker)?;
    ///     let (mut model, mut done) = (optim.broadcast(LinearConfig::new(8, 8).init(&device))?, 0);
    ///     while done < 10 {
    ///         if (worker.size(), worker.rank(), done) == (3, 0, 4) {
    ///             return Err("this worker breaks down".into());
    ///         }
    ///         let loss = model.forward(Tensor::<2>::ones([1, 8], &device)).sum();
    ///         let grads = GradientsParams::from_grads(loss.backward(), &model);
    ///         (model, done) = match optim.step(0.01, model, grads) {
    ///             Ok(model) => (model, done + 1),
    ///             Err(failed) if matches!(failed.error(), Error::Comm(_)) => {
    ///                 optim.recover(failed.into_model(), &done)?
    ///             }
    ///             Err(failed) => return Err(failed.into()),
    ///         };
    ///     }
    ///     Ok(worker.size())
    /// })?;
    /// assert_eq!(sizes, [2, 2]);
    /// # Ok::<(), burn_compress::Error>(())
    /// ```
    pub fn recover<M: Module, P: Serialize + DeserializeOwned>(
        &mut self,
        model: M,
        progress: &P,
    ) -> Result<(M, P), StepError<M>> {
        self.finish_sum_after_failure();
        drop(self.note_edits(&model));
        // More ranks may be lost meanwhile, but each only once, unless it can return.
        let mut tries = self.worker.size() + self.worker.door().map_or(0, |_| MOST_RETURNS);
        loop {
            tries -= 1;
            if let Err(error) = self.worker.shrink() {
                return Err(StepError::new(error, model));
            }
            match self.hand_state_over(&model, progress) {
                Err(error) if tries > 0 && self.can_recover_from(&error) => {}
                result => return result.map_err(|error| StepError::new(error, model)),
            }
        }
    }

    /// Whether a recovery may mend `error`. A rank that came late and does not fit must not end the job. It gets the
    /// same error and leaves, and the others go on without it.
    pub(crate) fn can_recover_from(&mut self, error: &Error) -> bool {
        let misfit = match *error {
            Error::Comm(_) => return true,
            Error::RankMismatch {
                rank, reference, ..
            } => Some(rank.max(reference)),
            Error::RankFailed { rank, .. } => Some(rank),
            // These name no rank, so the youngest goes first.
            Error::InvalidSetting { .. } | Error::Checkpoint { .. } => {
                self.late_ranks.last().copied()
            }
            _ => None,
        };
        let is_another =
            |rank: &usize| self.late_ranks.contains(rank) && *rank != self.worker.rank();
        let now = Some((self.worker.size(), self.reducer.counts().steps));
        // If nobody has left since the last time, the error is this rank's own.
        let Some(rank) = misfit.filter(is_another).filter(|_| self.blamed_at != now) else {
            return false;
        };
        log::warn!("going on without rank {rank}, which came late: {error}");
        self.blamed_at = now;
        // This fails once that rank has left. An earlier end of the exchanges could reach it before the error does.
        if !matches!(error, Error::InvalidSetting { .. }) {
            drop(self.worker.metered().barrier());
        }
        self.worker.interrupt();
        true
    }

    /// An exchange in the background either has come through, or is taken back.
    pub(super) fn finish_sum_after_failure(&mut self) {
        drop(self.algorithm.finish_sum(&mut self.reducer, &self.worker));
    }

    fn hand_state_over<M: Module, P: Serialize + DeserializeOwned>(
        &mut self,
        model: &M,
        progress: &P,
    ) -> Result<(M, P)> {
        self.late_ranks.clear();
        self.worker
            .clone()
            .abort_on_error(self.prepare_save(model))?;
        let parameters = parameters::list(model);
        let handover = Handover::meet(&self.job(&parameters))?;
        self.late_ranks.clone_from(&handover.late_ranks);
        let job = self.job(&parameters);
        let policy = self
            .settings
            .policy(&handover.membership.hosts, &self.worker);
        // A rank that is behind has made the changes of a step that now counts.
        let model = match self.reducer.counts().steps < handover.steps {
            true => model.clone(),
            false => self
                .worker
                .abort_on_error(self.features.buffers.as_committed(model))?,
        };
        let snapshot = handover.run(&job, &policy, &model, progress)?;
        drop(job);
        if self.worker.rank() == 0 {
            let (ranks, steps) = (policy.ranks, snapshot.reducer.counts.steps);
            log::warn!("going on with {ranks} ranks after step {steps}");
        }
        self.worker.door().inspect(|door| door.settle_in());
        self.algorithm = self.settings.algorithm(policy.ranks);
        self.reducer.reconfigure(handover.membership, policy);
        Ok(self.restore(snapshot))
    }

    /// While this optimizer lives, SIGTERM and SIGUSR1 do not end the process. They make
    /// [`should_stop`](Self::should_stop) true. Once no optimizer listens, they end the process, even
    /// if it has ignored or handled them before.
    pub fn stop_on_signals(&mut self) -> Result<()> {
        self.listen_for_signals(false)
    }

    pub(super) fn listen_for_signals(&mut self, hears_ctrl_c: bool) -> Result<()> {
        let signals = Signals::listen(self.reducer.stop_wish(), hears_ctrl_c);
        let refuse = |error| Error::launch(format!("cannot listen for signals: {error}"));
        self.signals = Some(signals.map_err(refuse)?);
        Ok(())
    }

    /// Whether any rank has had such a [signal](Self::stop_on_signals). It turns true after the same
    /// step on all ranks, at the next exchange or the one after. Save then, and leave the loop.
    pub fn should_stop(&self) -> bool {
        let is_stopping = self.reducer.flags().is_last;
        if is_stopping {
            self.worker.note_stop();
        }
        is_stopping
    }
}
