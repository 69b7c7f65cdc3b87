use std::fmt;

use burn::module::Module;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::Tensor;

use super::config::Settings;
use super::overlap::Overlap;
use super::signals::Signals;
use crate::collective::{Contribution, Reducer, Share, statistics};
use crate::comm::Call;
use crate::heap::keep_freed_memory;
use crate::method::{Algorithm, Context, LiveReplica, Replica, local};
use crate::model::{Flat, Parameter, ReplicaCheck, broadcast, parameters};
use crate::{Compression, Error, Forecast, Method, Result, Skip, Stats, StepError, Worker};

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
    pub(super) settings: Settings,
    pub(super) algorithm: Box<dyn Algorithm>,
    pub(super) reducer: Reducer,
    pub(super) check: ReplicaCheck,
    pub(super) overlap: Overlap,
    pub(super) signals: Option<Signals>,
    /// Tells this run's checkpoints from those of others.
    pub(super) run: u64,
    /// The step count at the last checkpoint.
    pub(super) saved_at: Option<u64>,
    pub(super) worker: Worker,
}

impl CompressedOptimizer {
    pub(super) fn new(
        inner: ModuleOptimizer,
        settings: &Settings,
        worker: &Worker,
    ) -> Result<Self> {
        keep_freed_memory();
        let reducer = settings.reducer(Ok("an optimizer"), worker)?;
        Ok(Self {
            inner,
            settings: settings.clone(),
            algorithm: settings.algorithm(worker.size()),
            run: reducer.session,
            reducer,
            check: ReplicaCheck::new(settings.replica_check && worker.size() > 1),
            overlap: Overlap::default(),
            signals: None,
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
        if self.settings.method == Method::Outer && self.algorithm.standing().moved.is_some() {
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

    /// Takes the place of `GradientsParams::from_grads(loss.backward(), &model)`, and sends each group
    /// of gradients off as soon as the pass has made it. Give the result to [`step`](Self::step) or
    /// [`reduce`](Self::reduce), unchanged. Training has the same bits as without it.
    ///
    /// The first call studies the graph. A step does not overlap if a rank leaves the call out,
    /// changes the gradients or uses other parameters than in the step before, or under low rank.
    /// [`Stats::overlapped_steps`] counts those that did.
    ///
    /// # Errors
    ///
    /// Under another method than [`Method::Gradients`], or with a delay.
    ///
    /// ```
    /// use burn::{nn::LinearConfig, optim::SgdConfig, prelude::*};
    /// use burn_compress::{CompressedOptimizerConfig, run_threads};
    ///
    /// run_threads(2, |worker| {
    ///     let device = Device::flex().autodiff();
    ///     let mut optim = CompressedOptimizerConfig::default().init(SgdConfig::new().init(), &worker)?;
    ///     let mut model = optim.broadcast(LinearConfig::new(64, 32).init(&device))?;
    ///     for _ in 0..10 {
    ///         let loss = model.forward(Tensor::<2>::ones([8, 64], &device)).square().mean();
    ///         let grads = optim.backward(loss, &model)?;
    ///         model = optim.step(0.01, model, grads)?;
    ///     }
    ///     assert_eq!(optim.stats().overlapped_steps, 9);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), burn_compress::Error>(())
    /// ```
    pub fn backward<M: Module>(&mut self, loss: Tensor<1>, model: &M) -> Result<GradientsParams> {
        self.backward_onto(GradientsParams::new(), loss, model, None)
    }

    /// Like [`backward`](Self::backward), for the last of several micro-batches: it adds the
    /// `earlier` gradients, as Burn's `GradientsAccumulator` does.
    ///
    /// `samples` is the count that [`step_weighted`](Self::step_weighted) will get, if you call that.
    pub fn backward_onto<M: Module>(
        &mut self,
        earlier: GradientsParams,
        loss: Tensor<1>,
        model: &M,
        samples: Option<usize>,
    ) -> Result<GradientsParams> {
        self.settings.check_overlap()?;
        let share = samples.map_or(Share::Equal, Share::Samples);
        (self.overlap).backward(
            (loss, model, earlier),
            share,
            &mut self.reducer,
            &self.worker,
        )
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

    #[cfg(feature = "train")]
    pub(crate) fn worker(&self) -> &Worker {
        &self.worker
    }

    #[cfg(feature = "train")]
    pub(crate) fn local_steps(&self) -> usize {
        self.algorithm.local_steps(&self.reducer.policy) as usize
    }

    /// Checks that all ranks are making this call in the same state, with no sum under way.
    pub(super) fn meet(
        &mut self,
        call: Call,
        parameters: &[Parameter],
        worker: &Worker,
    ) -> Result<()> {
        self.algorithm.settle(&mut self.reducer, worker)?;
        let is_behind = self.algorithm.standing().is_behind;
        self.reducer.meet(call, parameters, is_behind, worker)
    }

    fn contribution(
        &mut self,
        model: &impl Module,
        parameters: &[Parameter],
        grads: GradientsParams,
        share: Share,
    ) -> Result<Contribution> {
        parameters::refuse_none(parameters)?;
        self.reducer.policy.check_groups(parameters)?;
        self.settings.check_auto(self.reducer.policy.current())?;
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
        let sent = self.overlap.has_sent(&gradients, share)?;
        match sent.filter(|_| self.reducer.has_early_sum()) {
            Some(largest) => {
                Contribution::sent_early(gradients, largest, share, replica.transpose()?)
            }
            None => Contribution::scanned(gradients, share, replica.transpose()?),
        }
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
