use std::fmt;
use std::path::Path;

use burn::module::Module;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{GradientsParams, ModuleOptimizer};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::config::Settings;
use super::heap::keep_freed_memory;
use super::parameters::{self, Flat, Parameter};
use super::reducer::{Contribution, Reducer, Weight};
use super::updates::Round;
use super::{broadcast, checkpoint, statistics};
use crate::comm::Call;
use crate::{Compression, Error, Method, Residuals, Result, Skip, Stats, StepError, Worker};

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
    pub(super) inner: ModuleOptimizer,
    pub(super) reducer: Reducer,
    pub(super) worker: Worker,
    pub(super) round: Round,
    /// The parameters that the last step updated.
    pub(super) updated: Vec<bool>,
}

impl CompressedOptimizer {
    pub(super) fn new(inner: ModuleOptimizer, config: &Settings, worker: &Worker) -> Result<Self> {
        keep_freed_memory();
        Ok(Self {
            inner,
            reducer: Reducer::new(config, "an optimizer", worker)?,
            worker: worker.metered(),
            round: Round::default(),
            updated: Vec::new(),
        })
    }

    /// Replaces every rank's parameters and running statistics with rank 0's.
    ///
    /// Call it before the first forward pass. The other ranks' lazy weights are then never drawn,
    /// so the device's seed alone decides where training starts.
    ///
    /// # Errors
    ///
    /// If the ranks' models differ, or a rank is lost.
    pub fn broadcast<M: Module>(&mut self, model: M) -> Result<M, StepError<M>> {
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
    /// model, unchanged.
    pub fn step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: M,
        grads: GradientsParams,
    ) -> Result<M, StepError<M>> {
        self.step_with(lr.into(), model, grads, Weight::Equal)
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
        self.step_with(lr.into(), model, grads, Weight::Samples(samples))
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
        let model = match self.converge(&model, &parameters) {
            Ok(news) => news.into_iter().fold(model, |model, new| {
                parameters::write(model, &parameters, new)
            }),
            Err(error) => return Err(StepError::new(error, model)),
        };
        match self.take_late(&model, &parameters) {
            Ok(Some(mean)) => Ok(self.inner.step(lr, model, mean)),
            Ok(None) => Ok(model),
            Err(error) => Err(StepError::new(error, model)),
        }
    }

    /// The first half of [`step`](Self::step): the mean gradients, the same on every rank, or
    /// `None` if all skip this step. With a delay they are the last step's, or at first `None`.
    ///
    /// Change them alike on every rank, for instance to clip by global norm, and pass them to
    /// [`inner_mut`](Self::inner_mut)`().step`. With [`Method::OneBitAdam`] they are Adam's
    /// direction, and with [`Method::Updates`] it is an error.
    pub fn reduce<M: Module>(
        &mut self,
        model: &M,
        grads: GradientsParams,
    ) -> Result<Option<GradientsParams>> {
        self.mean(model, grads, Weight::Equal, None)
    }

    /// The first half of [`step_weighted`](Self::step_weighted). See [`reduce`](Self::reduce).
    pub fn reduce_weighted<M: Module>(
        &mut self,
        model: &M,
        grads: GradientsParams,
        samples: usize,
    ) -> Result<Option<GradientsParams>> {
        self.mean(model, grads, Weight::Samples(samples), None)
    }

    /// The delayed mean that [`flush`](Self::flush) would apply. See [`reduce`](Self::reduce).
    pub fn reduce_flush<M: Module>(&mut self, model: &M) -> Result<Option<GradientsParams>> {
        self.refuse_updates()?;
        let parameters = parameters::list(model);
        self.reducer.meet(Call::Flush, &parameters, &self.worker)?;
        self.take_late(model, &parameters)
    }

    /// Saves the model, the inner optimizer, the step count and every rank's residuals into
    /// `folder`, with `progress`: any serde value that tells your loop where it is.
    ///
    /// Every rank calls it, and only rank 0 writes. It replaces the checkpoint that is there only
    /// once the new one is whole, and it does not alter training. With local steps, call
    /// [`flush`](Self::flush) first.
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
        checkpoint::save(self, folder.as_ref(), model, progress)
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
        checkpoint::load(self, folder.as_ref(), model)
    }

    /// Changes the compression from the next step on, as for a density schedule of your own.
    /// Every rank must do so before the same step. The residuals carry over, so nothing is lost.
    /// It ends any warm-up, though 1-bit Adam's variance still freezes at the set step.
    pub fn set_compression(&mut self, compression: Compression) {
        self.reducer.feedback.chosen = Some(compression);
    }

    /// The compression of the next step outside any group, with any warm-up applied.
    pub fn compression(&self) -> Compression {
        self.reducer.feedback.compression()
    }

    /// The wrapped optimizer. Its state is the same on every rank, except with [`Method::Updates`].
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
        self.reducer.feedback.norm(&self.worker)
    }

    /// Copies this rank's residuals out, which does not alter training.
    ///
    /// # Errors
    ///
    /// If a failed step left them half updated, or they are not all there is to save: before a
    /// [`flush`](Self::flush), with outer momentum, or under 1-bit Adam.
    pub fn residuals(&self) -> Result<Residuals> {
        self.refuse_other_state()?;
        self.reducer.residuals(&self.worker)
    }

    /// Replaces this rank's residuals with saved ones. A delayed gradient goes with the old ones.
    ///
    /// # Errors
    ///
    /// If they are from another rank, worker count, model or block size. Nothing changes then.
    pub fn load_residuals<M: Module>(&mut self, model: &M, residuals: &Residuals) -> Result<()> {
        self.refuse_other_state()?;
        self.reducer
            .load_residuals(&parameters::list(model), residuals, &self.worker)
    }

    /// Discards this rank's residuals, local momentum and any delayed gradient. A warm-up goes on
    /// where it was. The next step may bring another model.
    pub fn reset_residuals(&mut self) {
        self.reducer
            .replace_residuals(&[], Vec::new(), &self.worker);
    }

    #[cfg(feature = "train")]
    pub(crate) fn worker(&self) -> &Worker {
        &self.worker
    }

    #[cfg(feature = "train")]
    pub(crate) fn local_steps(&self) -> usize {
        self.reducer.feedback.local_steps() as usize
    }

    /// Resuming from the residuals alone would lose these in silence.
    fn refuse_other_state(&self) -> Result<()> {
        let config = &self.reducer.feedback.config;
        match config.method == Method::OneBitAdam
            || config.outer_momentum > 0.0
            || self.round.steps > 0
        {
            true => Err(Error::setting(
                "moment to save",
                "the residuals hold neither moments nor local steps; use `save_checkpoint`",
            )),
            false => Ok(()),
        }
    }

    fn step_with<M: Module>(
        &mut self,
        lr: ModuleLearningRate,
        model: M,
        grads: GradientsParams,
        weight: Weight,
    ) -> Result<M, StepError<M>> {
        match self.reducer.feedback.config.method {
            Method::Updates => self.step_locally(lr, model, grads, weight),
            _ => self.step_on_the_mean(lr, model, grads, weight),
        }
    }

    /// The new running statistics, and the new weights if a round of local steps was open.
    fn converge(&mut self, model: &impl Module, parameters: &[Parameter]) -> Result<[Flat; 2]> {
        self.reducer.meet(Call::Flush, parameters, &self.worker)?;
        let is_statistic =
            |index: usize| !parameters[index].is_trained && !self.round.has_moved(index);
        let eligible: Vec<bool> = (0..parameters.len()).map(is_statistic).collect();
        let statistics = statistics::means(model, parameters, &eligible, &self.worker)?;
        let statistics = self
            .worker
            .alone(parameters::send_home(statistics, parameters))?;
        match self.round.steps {
            0 => Ok([statistics, Flat::new()]),
            _ => Ok([statistics, self.exchange_updates(model, parameters)?]),
        }
    }

    pub(super) fn contribution(
        &self,
        model: &impl Module,
        parameters: &[Parameter],
        (grads, weight): (GradientsParams, Weight),
        rates: Option<&ModuleLearningRate>,
    ) -> Result<Contribution> {
        parameters::refuse_none(parameters)?;
        self.reducer.feedback.config.check_groups(parameters)?;
        // A mean over no samples is often NaN, and must not count.
        let grads = if weight == Weight::Samples(0) {
            GradientsParams::new()
        } else {
            grads
        };
        Ok(Contribution {
            gradients: parameters::take_gradients(model, parameters, grads)?,
            weight,
            rates: rates.map_or(Vec::new(), |rates| {
                parameters::distinct_rates(rates, parameters)
            }),
            checksum: None,
        })
    }

    pub(super) fn report(&self, skip: Skip) -> Result<()> {
        if self.worker.rank() == 0 {
            log::warn!("skipping a step: {skip}");
        }
        let steps = self.reducer.counts.non_finite_run;
        match skip {
            Skip::NonFinite { ranks, path }
                if steps > self.reducer.feedback.config.max_skipped_steps =>
            {
                Err(Error::Diverged { steps, ranks, path })
            }
            _ => Ok(()),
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
