use std::fmt;
use std::path::Path;

use burn::module::{Module, ParamId};
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{GradientsParams, ModuleOptimizer};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::config::Settings;
use crate::checkpoint::{self, Job};
use crate::collective::{Contribution, Reducer, Share, statistics};
use crate::comm::Call;
use crate::heap::keep_freed_memory;
use crate::method::{Algorithm, Context, LiveReplica, Replica, auto, local};
use crate::model::{Flat, Parameter, ReplicaCheck, broadcast, parameters};
use crate::{
    Compression, Error, Forecast, Method, Residuals, Result, Skip, Stats, StepError, Worker,
};

/// Any Burn optimizer, stepping on the mean of all ranks' compressed gradients.
///
/// Make it with [`CompressedOptimizerConfig::init`](crate::CompressedOptimizerConfig::init).
/// Every rank calls [`broadcast`](Self::broadcast) once and then [`step`](Self::step) equally
/// often. After each step the trained parameters are bit-identical on all ranks. With one worker
/// nothing is compressed, and it equals the inner optimizer.
///
/// A run repeats exactly for a seed, unless the model draws from Burn's global generator while
/// it trains, as dropout does: threads take turns at that generator in no fixed order.
///
/// ```
/// use burn::nn::LinearConfig;
/// use burn::optim::{GradientsParams, SgdConfig};
/// use burn::prelude::*;
/// use burn_compress::{CompressedOptimizerConfig, Compression, run_threads};
///
/// let weights = run_threads(2, |worker| {
///     let device = Device::flex().autodiff();
///     let mut optim = CompressedOptimizerConfig::new(Compression::one_bit())
///         .init(SgdConfig::new().init(), &worker)?;
///     let mut model = optim.broadcast(LinearConfig::new(64, 32).init(&device))?;
///
///     let input = Tensor::<2>::full([8, 64], worker.rank() as f32, &device);
///     let loss = model.forward(input).square().mean();
///     let grads = GradientsParams::from_grads(loss.backward(), &model);
///     model = optim.step(0.01, model, grads)?;
///     Ok(model.weight.val().into_data())
/// })?;
/// assert_eq!(weights[0], weights[1]);
/// # Ok::<(), burn_compress::Error>(())
/// ```
pub struct CompressedOptimizer {
    inner: ModuleOptimizer,
    method: Method,
    algorithm: Box<dyn Algorithm>,
    reducer: Reducer,
    check: ReplicaCheck,
    /// Tells this run's checkpoints from those of others.
    run: u64,
    /// The step count at the last checkpoint.
    saved_at: Option<u64>,
    worker: Worker,
}

impl CompressedOptimizer {
    pub(super) fn new(
        inner: ModuleOptimizer,
        settings: &Settings,
        worker: &Worker,
    ) -> Result<Self> {
        keep_freed_memory();
        Ok(Self {
            inner,
            method: settings.method,
            algorithm: settings.algorithm(worker.size()),
            reducer: settings.reducer("an optimizer", worker)?,
            check: ReplicaCheck::new(settings.replica_check && worker.size() > 1),
            run: ParamId::new().val(),
            saved_at: None,
            worker: worker.metered(),
        })
    }

    /// Replaces every rank's parameters and running statistics with rank 0's.
    ///
    /// Call it before the first forward pass. The other ranks' lazy weights are then never drawn,
    /// so the device's seed alone decides where training starts.
    ///
    /// # Errors
    ///
    /// If the ranks' models differ, or a rank is lost. Under [`Method::Outer`], also between a step
    /// and a flush.
    pub fn broadcast<M: Module>(&mut self, model: M) -> Result<M, StepError<M>> {
        if self.method == Method::Outer && self.algorithm.standing().moved.is_some() {
            let reason = "each rank has local steps in its weights; call `flush` first, and do not \
                          broadcast a model from `load_checkpoint`";
            return Err(StepError::new(Error::setting("call", reason), model));
        }
        broadcast::run(&model, &self.worker).map_err(|error| StepError::new(error, model))
    }

    /// Builds the model on rank 0 first, then on the others, and [broadcasts](Self::broadcast) it.
    ///
    /// Use it if building draws random numbers at once, as `Tensor::random` and LoRA do and
    /// Burn's layers do not. Threads would race for those, and the seed would not fix the run.
    ///
    /// ```
    /// use burn::{module::Param, optim::SgdConfig, prelude::*, tensor::Distribution};
    /// use burn_compress::{CompressedOptimizerConfig, Compression, run_threads};
    ///
    /// let start = |workers| run_threads(workers, |worker| {
    ///     let device = Device::flex().autodiff();
    ///     device.seed(7);
    ///     let mut optim = CompressedOptimizerConfig::new(Compression::one_bit())
    ///         .init(SgdConfig::new().init(), &worker)?;
    ///     let token = optim.broadcast_with(|| {
    ///         Param::from_tensor(Tensor::<1>::random([8], Distribution::Default, &device))
    ///     })?;
    ///     Ok(token.val().into_data())
    /// });
    /// assert_eq!(start(8)?[7], start(1)?[0]);
    /// # Ok::<(), burn_compress::Error>(())
    /// ```
    pub fn broadcast_with<M: Module>(&mut self, build: impl FnOnce() -> M) -> Result<M> {
        let model = broadcast::build_in_turn(build, &self.worker)?;
        Ok(self.broadcast(model)?)
    }

    /// Averages `grads` over all ranks, and steps the inner optimizer on the mean.
    ///
    /// A parameter with no gradient on this rank counts as zero here. One with none on any rank
    /// is left alone. If any rank has a NaN or infinite gradient, all return their model
    /// unchanged, and [`last_skip`](Self::last_skip) says why.
    ///
    /// # Errors
    ///
    /// If a rank is lost or differs, or too many steps in a row were skipped. The error holds the
    /// model, unchanged. A failed exchange leaves the residuals as they were too.
    pub fn step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: M,
        grads: GradientsParams,
    ) -> Result<M, StepError<M>> {
        self.step_with(lr.into(), model, grads, Share::Equal)
    }

    /// Like [`step`](Self::step), with each rank weighed by the samples that its loss is a mean of.
    ///
    /// A rank with no samples still calls it, and its `grads` are ignored.
    pub fn step_weighted<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: M,
        grads: GradientsParams,
        samples: usize,
    ) -> Result<M, StepError<M>> {
        self.step_with(lr.into(), model, grads, Share::Samples(samples))
    }

    /// Brings the replicas together, to evaluate, to save or to end. Training can go on after it.
    ///
    /// It applies a [delayed](crate::CompressedOptimizerConfig::with_delay) gradient at the rate
    /// `lr`, exchanges the [local steps](crate::CompressedOptimizerConfig::with_local_steps) so far,
    /// and averages running statistics such as batch norm's. Every rank calls it.
    pub fn flush<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: M,
    ) -> Result<M, StepError<M>> {
        let parameters = parameters::list(&model);
        let statistics = match self.mean_statistics(&model, &parameters) {
            Ok(statistics) => statistics,
            Err(error) => return Err(StepError::new(error, model)),
        };
        self.with_replica(
            model,
            &parameters,
            lr.into(),
            |algorithm, replica, context| {
                algorithm.converge(replica, context)?;
                replica.write(statistics)?;
                let Some(means) = algorithm.take_delayed() else {
                    return Ok(());
                };
                context.check.note(context.parameters, &means);
                replica.step_inner(means)
            },
        )
    }

    /// The first half of [`step`](Self::step): the mean gradients, the same on every rank, or
    /// `None` if all skip this step. With a delay they are the last step's, or at first `None`.
    ///
    /// Change them alike on every rank, for instance to clip by global norm, and pass them to
    /// [`inner_mut`](Self::inner_mut)`().step`. With [`Method::OneBitAdam`] they are Adam's
    /// direction, and with [`Method::Updates`] or [`Method::Outer`] it is an error.
    pub fn reduce<M: Module>(
        &mut self,
        model: &M,
        grads: GradientsParams,
    ) -> Result<Option<GradientsParams>> {
        self.mean(model, grads, Share::Equal)
    }

    /// The first half of [`step_weighted`](Self::step_weighted). See [`reduce`](Self::reduce).
    pub fn reduce_weighted<M: Module>(
        &mut self,
        model: &M,
        grads: GradientsParams,
        samples: usize,
    ) -> Result<Option<GradientsParams>> {
        self.mean(model, grads, Share::Samples(samples))
    }

    /// The delayed mean that [`flush`](Self::flush) would apply. See [`reduce`](Self::reduce).
    pub fn reduce_flush<M: Module>(&mut self, model: &M) -> Result<Option<GradientsParams>> {
        if self.algorithm.standing().steps_alone {
            return Err(local::no_mean());
        }
        let parameters = parameters::list(model);
        self.meet(Call::Flush, &parameters, &self.worker.clone())?;
        let means = self.algorithm.take_delayed();
        self.hand_over(means, model, &parameters)
    }

    /// Saves the model, the inner optimizer, the step count and every rank's residuals into
    /// `folder`, with `progress`: any serde value that tells your loop where it is.
    ///
    /// Every rank calls it, and only rank 0 writes. It replaces the checkpoint that is there only
    /// once the new one is whole, and it does not alter training. With the local steps of
    /// [`Method::Updates`], call [`flush`](Self::flush) first.
    ///
    /// # Errors
    ///
    /// [`Error::Checkpoint`] on every rank, if the disk fails, the folder has another run's
    /// checkpoint, or this state could not be resumed. The last checkpoint is then intact, and
    /// training can go on.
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
        let (folder, parameters) = (folder.as_ref(), parameters::list(model));
        self.meet(Call::Save, &parameters, &self.worker.metered())?;
        let job = self.job(&parameters);
        if self.algorithm.standing().moved.is_some() && job.state.drift.is_none() {
            let reason = "the replicas are between two exchanges; call `flush` first";
            return Err(Error::checkpoint(folder, reason));
        }
        checkpoint::save(&job, folder, model, self.check.updated(), progress)?;
        self.saved_at = Some(self.reducer.counts.steps);
        Ok(())
    }

    /// Restores what [`save_checkpoint`](Self::save_checkpoint) put into `folder`, and returns the
    /// model with the saved progress. With no checkpoint there, nothing changes and the progress
    /// is `None`.
    ///
    /// Every rank calls it. With the same worker count and settings, training goes on bit for bit.
    /// With others, what was unsent is shared out among the new ranks.
    ///
    /// # Errors
    ///
    /// If a file is damaged, or is of another model or optimizer. Nothing has changed then.
    pub fn load_checkpoint<M: Module, P: DeserializeOwned>(
        &mut self,
        folder: impl AsRef<Path>,
        model: M,
    ) -> Result<(M, Option<P>), StepError<M>> {
        // Listing the parameters would draw their weights, which a broadcast may yet replace.
        let snapshot = match checkpoint::load(&self.job(&[]), folder.as_ref(), &model) {
            Ok(Some(snapshot)) => snapshot,
            Ok(None) => return Ok((model, None)),
            Err(error) => return Err(StepError::new(error, model)),
        };
        self.drop_delayed();
        self.check.forget();
        self.algorithm.load(snapshot.state, &snapshot.parameters);
        (self.inner, self.run, self.saved_at) =
            (snapshot.inner, snapshot.run, Some(snapshot.counts.steps));
        let reducer = &mut self.reducer;
        (reducer.counts, reducer.last_skip, reducer.policy.chosen) =
            (snapshot.counts, None, snapshot.chosen);
        reducer.replace_residuals(
            &snapshot.parameters,
            snapshot.residuals,
            snapshot.exchanges,
            &self.worker,
        );
        Ok((snapshot.model, Some(snapshot.progress)))
    }

    /// Changes the compression from the next step on, as for a density schedule of your own.
    /// Every rank must do so before the same step. The residuals carry over, so nothing is lost.
    /// It ends any warm-up, though 1-bit Adam's variance still freezes at the set step.
    pub fn set_compression(&mut self, compression: Compression) {
        self.reducer.policy.chosen = Some(compression);
    }

    /// The compression of the next step outside any group, with any warm-up applied. Under
    /// [`auto`](Compression::auto) it is the present pick.
    pub fn compression(&self) -> Compression {
        self.reducer.policy.current().resolved()
    }

    /// Times the link and each codec, and says what an exchange of this model would take. Print
    /// the result for a table.
    ///
    /// Every rank calls it, after the [`broadcast`](Self::broadcast). It does not alter training.
    ///
    /// ```
    /// use burn::{nn::LinearConfig, optim::AdamConfig, prelude::*};
    /// use burn_compress::{CompressedOptimizerConfig, run_threads};
    ///
    /// let forecasts = run_threads(2, |worker| {
    ///     let mut optim = CompressedOptimizerConfig::default().init(AdamConfig::new().init(), &worker)?;
    ///     let model = optim.broadcast(LinearConfig::new(64, 64).init(&Device::flex().autodiff()))?;
    ///     Ok(optim.forecast(&model)?)
    /// })?;
    /// println!("{}", forecasts[0]);
    /// assert_eq!(forecasts[0].codecs[0].bytes, 4 * 65 * 64);
    /// # Ok::<(), burn_compress::Error>(())
    /// ```
    pub fn forecast<M: Module>(&self, model: &M) -> Result<Forecast> {
        let parameters = parameters::list(model);
        Forecast::of_every_codec(&self.reducer, &parameters, &self.worker.metered())
    }

    /// The wrapped optimizer. Its state is the same on every rank, except with [`Method::Updates`]
    /// and [`Method::Outer`].
    pub fn inner(&self) -> &ModuleOptimizer {
        &self.inner
    }

    /// The wrapped optimizer, to step after [`reduce`](Self::reduce) or to replace with a loaded one.
    pub fn inner_mut(&mut self) -> &mut ModuleOptimizer {
        &mut self.inner
    }

    /// Why the last step was skipped, if it was. Rank 0 also logs each skip as a warning.
    pub fn last_skip(&self) -> Option<&Skip> {
        self.reducer.last_skip.as_ref()
    }

    /// This rank's traffic and time so far.
    pub fn stats(&self) -> Stats {
        self.reducer.stats(&self.worker)
    }

    /// The L2 norm of what this rank has not yet sent. It takes a pass over the residuals.
    ///
    /// It should level off. If it keeps growing, the codec is too coarse for the model.
    pub fn residual_norm(&self) -> Result<f64> {
        self.reducer.residual_norm(&self.worker)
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
        self.reducer.residuals(&self.worker)
    }

    /// Replaces this rank's residuals with saved ones. A delayed gradient goes with the old ones.
    ///
    /// # Errors
    ///
    /// If they are from another rank, worker count, model or block size, or only one of the two
    /// optimizers uses `signs`. Nothing changes then.
    pub fn load_residuals<M: Module>(&mut self, model: &M, residuals: &Residuals) -> Result<()> {
        self.refuse_other_state()?;
        let parameters = parameters::list(model);
        let uploaded = self.reducer.upload(residuals, &parameters, &self.worker)?;
        self.drop_delayed();
        self.reducer
            .replace_residuals(&parameters, uploaded, residuals.steps, &self.worker);
        Ok(())
    }

    /// Discards this rank's residuals, local momentum and any delayed gradient. A warm-up goes on
    /// where it was. The next step may bring another model.
    pub fn reset_residuals(&mut self) {
        self.drop_delayed();
        self.reducer.reset_residuals(&self.worker);
    }

    #[cfg(feature = "train")]
    pub(crate) fn worker(&self) -> &Worker {
        &self.worker
    }

    #[cfg(feature = "train")]
    pub(crate) fn local_steps(&self) -> usize {
        self.algorithm.local_steps(&self.reducer.policy) as usize
    }

    /// Resuming from the residuals alone would lose these in silence.
    fn refuse_other_state(&self) -> Result<()> {
        let standing = self.algorithm.standing();
        if standing.has_moments || standing.moved.is_some() {
            let reason =
                "the residuals hold neither moments nor local steps; use `save_checkpoint`";
            return Err(Error::setting("call", reason));
        }
        Ok(())
    }

    /// Its error goes with it.
    fn drop_delayed(&mut self) {
        drop(self.algorithm.settle(&mut self.reducer, &self.worker));
        self.algorithm.take_delayed();
    }

    /// Checks that all ranks are making this call in the same state, with no sum under way.
    fn meet(&mut self, call: Call, parameters: &[Parameter], worker: &Worker) -> Result<()> {
        self.algorithm.settle(&mut self.reducer, worker)?;
        let is_behind = self.algorithm.standing().is_behind;
        self.reducer.meet(call, parameters, is_behind, worker)
    }

    fn job(&self, parameters: &[Parameter]) -> Job<'_> {
        Job {
            inner: &self.inner,
            reducer: &self.reducer,
            method: self.method,
            state: self.algorithm.save(parameters),
            steps_alone: self.algorithm.standing().steps_alone,
            run: self.run,
            worker: self.worker.metered(),
        }
    }

    fn contribution(
        &self,
        model: &impl Module,
        parameters: &[Parameter],
        grads: GradientsParams,
        share: Share,
    ) -> Result<Contribution> {
        parameters::refuse_none(parameters)?;
        self.reducer.policy.check_groups(parameters)?;
        auto::check_method(self.reducer.policy.current(), self.method)?;
        // A mean over no samples is often NaN, and must not count.
        let grads = if share == Share::Samples(0) {
            GradientsParams::new()
        } else {
            grads
        };
        let gradients = parameters::take_gradients(model, parameters, grads)?;
        if self.check.updated().is_empty() {
            self.algorithm
                .check_inner(&self.inner, &parameters[0].device)?;
        }
        let standing = self.algorithm.standing();
        let exchanges = if standing.steps_alone {
            self.reducer.policy.exchanges
        } else {
            self.reducer.counts.steps
        };
        let due = self.check.due(parameters, exchanges);
        let replica = due
            .filter(|_| standing.moved.is_none())
            .map(|updated| parameters::read(model, parameters, updated));
        Contribution::scanned(gradients, share, replica.transpose()?)
    }

    fn step_with<M: Module>(
        &mut self,
        lr: ModuleLearningRate,
        model: M,
        grads: GradientsParams,
        share: Share,
    ) -> Result<M, StepError<M>> {
        let parameters = parameters::list(&model);
        let own = self
            .contribution(&model, &parameters, grads, share)
            .map(|mut own| {
                own.rates = parameters::distinct_rates(&lr, &parameters);
                own
            });
        self.with_replica(model, &parameters, lr, |algorithm, replica, context| {
            algorithm.step(replica, own, context)
        })
    }

    fn parts<'a>(
        &'a mut self,
        parameters: &'a [Parameter],
    ) -> (&'a mut dyn Algorithm, &'a mut ModuleOptimizer, Context<'a>) {
        let context = Context {
            parameters,
            reducer: &mut self.reducer,
            check: &mut self.check,
            worker: &self.worker,
        };
        (&mut *self.algorithm, &mut self.inner, context)
    }

    fn with_replica<M: Module>(
        &mut self,
        model: M,
        parameters: &[Parameter],
        lr: ModuleLearningRate,
        work: impl FnOnce(&mut dyn Algorithm, &mut dyn Replica, &mut Context) -> Result<()>,
    ) -> Result<M, StepError<M>> {
        let (algorithm, inner, mut context) = self.parts(parameters);
        let mut replica = LiveReplica::new(model, parameters, inner, lr, context.worker);
        match work(algorithm, &mut replica, &mut context) {
            Ok(()) => Ok(replica.into_model(false)),
            Err(error) => Err(StepError::new(error, replica.into_model(true))),
        }
    }

    fn mean(
        &mut self,
        model: &impl Module,
        grads: GradientsParams,
        share: Share,
    ) -> Result<Option<GradientsParams>> {
        let parameters = &parameters::list(model);
        let own = self.contribution(model, parameters, grads, share);
        let (algorithm, _, mut context) = self.parts(parameters);
        let means = algorithm.mean(own, &mut context)?;
        self.hand_over(means, model, parameters)
    }

    fn hand_over(
        &mut self,
        means: Option<Flat>,
        model: &impl Module,
        parameters: &[Parameter],
    ) -> Result<Option<GradientsParams>> {
        let restore = |means| {
            self.check.note(parameters, &means);
            self.worker
                .alone(parameters::restore_gradients(model, parameters, means))
        };
        means.map(restore).transpose()
    }

    /// Opens a flush.
    fn mean_statistics(&mut self, model: &impl Module, parameters: &[Parameter]) -> Result<Flat> {
        self.meet(Call::Flush, parameters, &self.worker.clone())?;
        let moved = self.algorithm.standing().moved.unwrap_or_default();
        let is_statistic =
            |index: usize| !parameters[index].is_trained && moved.get(index) != Some(&true);
        let eligible: Vec<bool> = (0..parameters.len()).map(is_statistic).collect();
        statistics::means(model, parameters, &eligible, &self.worker)
    }
}

impl Drop for CompressedOptimizer {
    fn drop(&mut self) {
        if self.algorithm.standing().is_behind && self.saved_at != Some(self.reducer.counts.steps) {
            log::warn!(
                "the last step's gradients were never applied; call `flush` when training ends"
            );
        }
    }
}

impl fmt::Debug for CompressedOptimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompressedOptimizer")
            .field("stats", &self.stats())
            .finish_non_exhaustive()
    }
}
