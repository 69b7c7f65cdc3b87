use std::fmt;
use std::sync::Arc;

use burn::module::Module;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::Tensor;

use super::config::Settings;
use super::signals::Signals;
use crate::collective::{Reducer, Share};
use crate::comm::{Call, Description};
use crate::features::Features;
use crate::method::{Algorithm, Stepper};
use crate::model::{Parameter, broadcast, parameters};
use crate::twins::{adapter_scales, waiting};
use crate::{Compression, Forecast, Method, Result, Skip, Stats, StepError, Worker};

/// Any Burn optimizer, stepping on the mean of all ranks' compressed gradients.
///
/// Make it with [`CompressedOptimizerConfig::init`](crate::CompressedOptimizerConfig::init).
/// Every rank calls [`broadcast`](Self::broadcast) once and then [`step`](Self::step) equally
/// often. On CPUs, the trained parameters are then bit-identical on all ranks after each step, or under
/// local steps after each flush. GPUs can differ in their last bits, which the ranks [mend](crate::CompressedOptimizerConfig::with_replica_check).
/// With one worker nothing is compressed, and it equals the inner optimizer.
///
/// A run repeats exactly for a seed. The exception is ranks on threads whose model draws from Burn's
/// global generator while it trains, as dropout does: they take turns at it in no fixed order.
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
    pub(super) features: Features,
    pub(super) signals: Option<Signals>,
    /// Tells this run's checkpoints from those of others.
    pub(super) run: u64,
    /// The step count at the last checkpoint.
    pub(super) saved_at: Option<u64>,
    /// The ranks that came after the job had started.
    pub(super) late_ranks: Vec<usize>,
    /// The ranks and the steps when an error was last laid on one of those.
    pub(super) blamed_at: Option<(usize, u64)>,
    pub(super) worker: Worker,
    _token: Arc<()>,
}

impl CompressedOptimizer {
    pub(super) fn new(
        inner: ModuleOptimizer,
        settings: &Settings,
        worker: &Worker,
    ) -> Result<Self> {
        let reducer = settings.reducer(Ok("an optimizer"), worker)?;
        if settings.local_steps > 1 || settings.method == Method::Outer {
            worker.note_local_steps();
        }
        Ok(Self {
            inner,
            settings: settings.clone(),
            algorithm: settings.algorithm(worker.size()),
            run: reducer.membership().id,
            reducer,
            features: Features::new(settings.features(worker.size())),
            signals: None,
            saved_at: None,
            late_ranks: Vec::new(),
            blamed_at: None,
            worker: worker.metered(),
            _token: worker.optimizer_token(),
        })
    }

    /// Replaces every rank's parameters and running statistics with rank 0's.
    ///
    /// Call it before the first forward pass. The other ranks' lazy weights are then never drawn,
    /// so the device's seed alone decides where training starts. A frozen tensor that all ranks have is not sent.
    ///
    /// # Errors
    ///
    /// If the ranks' models differ, or a rank is lost. Also if the weights hold local steps, which a
    /// [`flush`](Self::flush) must exchange first, or still wait for a load under `freeze_on_load`.
    pub fn broadcast<M: Module>(&mut self, model: M) -> Result<M, StepError<M>> {
        let (worker, kept) = (self.worker.clone(), self.features.buffers.own(&model));
        let begin = |model| {
            self.end_local_steps(&model)?;
            worker
                .abort_on_error(self.after_broadcast(&model))
                .map(|()| model)
        };
        let mut random = None;
        let scales = waiting::random_paths(&model).map(|paths| {
            random = paths;
            let line = |(path, scale)| format!("adapter of `{path}` with alpha over rank {scale}");
            Description(adapter_scales(&model).into_iter().map(line).collect())
        });
        let ended = waiting::ended(&model);
        let begun = broadcast::run(ended.as_ref().unwrap_or(&model), &kept, scales, &worker);
        // The weights are rank 0's, and so it says which of them are random.
        let begun = begun.and_then(|model| {
            let Some(own) = random else { return Ok(model) };
            let model =
                waiting::marked_random(model, &worker.all_gather(Call::Broadcast, Ok(own))?[0]);
            waiting::refuse_random_base(&model).map(|()| model)
        });
        let begun = begun.and_then(begin);
        begun.map_err(|error| StepError::new(error, model))
    }

    fn after_broadcast(&mut self, model: &impl Module) -> Result<()> {
        let (features, parameters) = (&mut self.features, parameters::list(model));
        // In the middle of a run, a broadcast may be of some other model, such as a teacher.
        if self.reducer.counts().steps == 0 {
            features.check.adopt(&parameters);
            features.base.checksums.take_if(|_| self.saved_at.is_none());
        }
        features.base.note(model)?;
        features.seeds.after_broadcast(&parameters, &self.reducer)?;
        if features.check.is_of(&parameters) && !features.settings.is_alone {
            let buffers = features.buffers.list(model, &[]);
            features
                .buffers
                .settle(model, &parameters, &buffers, true)?;
            features.buffers.commit(model);
            self.claim_sums(model);
        }
        self.note_paths(&parameters);
        self.note_edits(model)
    }

    /// A synchronised norm is known to the other ranks by its path.
    pub(super) fn note_paths(&self, parameters: &[Parameter]) {
        let paths = parameters
            .iter()
            .map(|one| (one.id.val(), one.path.clone()));
        self.worker.gathers().paths.extend(paths);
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
    /// changes the gradients or uses other parameters than in the step before. Under low rank or
    /// `with_keep_zeros` none does, and a warning says so.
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
        if let Some(samples) = samples {
            self.worker.set_samples(samples);
        }
        let share = samples.map_or(Share::Equal, Share::Samples);
        self.features.overlap.backward(
            (loss, model, earlier),
            share,
            |policy, parameters| self.settings.check_backward(policy, parameters),
            &mut self.reducer,
            &self.worker,
        )
    }

    /// Averages `grads` over all ranks, and steps the inner optimizer on the mean.
    ///
    /// A parameter with no gradient on this rank counts as zero here. One with none on any rank
    /// is left alone. If any rank has a NaN or infinite gradient, all return their model
    /// unchanged, and [`last_skip`](Self::last_skip) says why. In a local step only that rank skips.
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
        self.step_with(Stepper::plain(lr), model, grads, Share::Equal)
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
        self.step_with(Stepper::plain(lr), model, grads, Share::Samples(samples))
    }

    /// Brings the replicas together, to evaluate, to save or to end. Training can go on after it.
    ///
    /// It applies a [delayed](crate::CompressedOptimizerConfig::with_delay) gradient at the rate
    /// `lr`, exchanges the [local steps](crate::CompressedOptimizerConfig::with_local_steps) so far,
    /// gives every rank the exact weights under [sharding](crate::CompressedOptimizerConfig::with_sharding),
    /// and merges batch norm's statistics and any [declared state](crate::CompressedOptimizerConfig::with_state).
    /// Every rank calls it.
    ///
    /// # Errors
    ///
    /// If a rank is lost, the trained weights differ by more than rounding, or undeclared state differs.
    pub fn flush<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: M,
    ) -> Result<M, StepError<M>> {
        self.flush_with(Stepper::plain(lr), model)
    }

    /// The first half of [`step`](Self::step): the mean gradients, the same on every rank, or
    /// `None` if all skip this step. With a delay they are the last step's, or at first `None`.
    ///
    /// You may clip them: a step whose gradients jump to over 32 times their recent size goes
    /// uncompressed, and leaves no huge error behind. Change them alike on every rank, and pass them to
    /// [`inner_mut`](Self::inner_mut)`().step`. With [`Method::OneBitAdam`] they are Adam's
    /// direction, and with [`Method::Updates`] or [`Method::Outer`] it is an error.
    pub fn reduce<M: Module>(
        &mut self,
        model: &M,
        grads: GradientsParams,
    ) -> Result<Option<GradientsParams>> {
        self.reduce_with(model, grads, Share::Equal)
    }

    /// The first half of [`step_weighted`](Self::step_weighted). See [`reduce`](Self::reduce).
    pub fn reduce_weighted<M: Module>(
        &mut self,
        model: &M,
        grads: GradientsParams,
        samples: usize,
    ) -> Result<Option<GradientsParams>> {
        self.reduce_with(model, grads, Share::Samples(samples))
    }

    /// The delayed mean that [`flush`](Self::flush) would apply. See [`reduce`](Self::reduce).
    pub fn reduce_flush<M: Module>(&mut self, model: &M) -> Result<Option<GradientsParams>> {
        self.delayed_mean(model)
    }

    /// Changes the compression from the next step on, as for a density schedule of your own.
    /// Every rank must do so before the same step. The residuals carry over, so nothing is lost.
    /// It ends any warm-up, though 1-bit Adam's variance still freezes at the set step.
    pub fn set_compression(&mut self, compression: Compression) {
        self.reducer.set_compression(compression);
    }

    /// The compression of the next step outside any group, with any warm-up applied. Under
    /// [`auto`](Compression::auto) it is the present pick.
    pub fn compression(&self) -> Compression {
        self.reducer.policy().current().resolved()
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
    /// and [`Method::Outer`], and under [sharding](crate::CompressedOptimizerConfig::with_sharding).
    pub fn inner(&self) -> &ModuleOptimizer {
        &self.inner
    }

    /// The wrapped optimizer, to step after [`reduce`](Self::reduce) or to replace with a loaded one.
    pub fn inner_mut(&mut self) -> &mut ModuleOptimizer {
        self.features.decay.kinds.clear();
        self.algorithm.note_lent_inner();
        // A loop that steps by hand borrows it in every step, and finding the limits takes long.
        if !self.features.widening.is_stepped_by_hand {
            self.features.clipping.forget_inner_limits();
        }
        &mut self.inner
    }

    /// Why the last step was skipped, if it was. Rank 0 also logs each skip as a warning.
    pub fn last_skip(&self) -> Option<&Skip> {
        self.reducer.last_skip()
    }

    /// This rank's traffic and time so far.
    pub fn stats(&self) -> Stats {
        let stats = self.reducer.stats(&self.worker);
        Stats {
            gradient_norm: self.features.clipping.own_norm.or(stats.gradient_norm),
            ..stats
        }
    }
}

/// What the Learner needs beyond the public calls.
#[cfg(feature = "train")]
impl CompressedOptimizer {
    pub(crate) fn worker(&self) -> &Worker {
        &self.worker
    }

    pub(crate) fn is_sharded(&self) -> bool {
        self.reducer.policy().is_sharded
    }

    /// How many steps the next exchange is for.
    pub(crate) fn local_steps(&self) -> usize {
        self.algorithm.local_steps(self.reducer.policy()) as usize
    }

    /// Whether ranks ever take several steps between two exchanges.
    pub(crate) fn has_local_steps(&self) -> bool {
        self.settings.local_steps > 1
    }

    /// Whether a resumed run needs more than the model and the inner optimizer.
    pub(crate) fn has_state_of_its_own(&self, model: &impl Module) -> bool {
        let policy = self.reducer.policy();
        let parameters = crate::model::parameters::list(model);
        let mut slots = policy.slots(&parameters).into_iter().zip(&parameters);
        let has_more = self.settings.method.is_local()
            || !self.features.buffers.own(model).is_empty()
            || policy.dense_warmup.max(policy.density_warmup) > 0
            || slots.any(|(slot, parameter)| slot.is_lossy() && parameter.is_trained);
        self.algorithm.standing().has_moments
            || policy.local_momentum > 0.0
            || policy.ranks > 1 && has_more
    }

    /// Takes the inner optimizer's state from Burn's files, which have no residuals.
    pub(crate) fn start_from(&mut self, record: burn::optim::OptimizerRecord) {
        self.reset_residuals();
        self.inner = self.inner.clone().load_record(record);
        self.features.widening = Default::default();
        self.algorithm.note_lent_inner();
    }
}

impl Drop for CompressedOptimizer {
    fn drop(&mut self) {
        if self.algorithm.standing().is_behind && !self.is_saved() {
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
