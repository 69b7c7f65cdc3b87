use std::fmt;

use burn::module::Module;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{GradientsParams, ModuleOptimizer};

use super::reducer::Reducer;
use crate::{Compression, Residuals, Result, Skip, Stats, StepError};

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
    reducer: Reducer,
}

impl CompressedOptimizer {
    pub(super) fn new(inner: ModuleOptimizer, reducer: Reducer) -> Self {
        Self { inner, reducer }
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
        match self.reducer.receive_weights(&model) {
            Ok(mut weights) => Ok(model.map(&mut weights)),
            Err(error) => Err(StepError::new(error, model)),
        }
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
        let model = self.reducer.build_in_turn(build)?;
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
        self.reduce_and_step(lr.into(), model, grads, None)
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
        self.reduce_and_step(lr.into(), model, grads, Some(samples))
    }

    fn reduce_and_step<M: Module>(
        &mut self,
        lr: ModuleLearningRate,
        model: M,
        grads: GradientsParams,
        samples: Option<usize>,
    ) -> Result<M, StepError<M>> {
        match self.reducer.reduce(&model, grads, samples, Some(&lr)) {
            Ok(Some(mean)) => Ok(self.inner.step(lr, model, mean)),
            Ok(None) => Ok(model),
            Err(error) => Err(StepError::new(error, model)),
        }
    }

    /// The first half of [`step`](Self::step): the mean gradients, the same on every rank, or
    /// `None` if all skip this step.
    ///
    /// Change them alike on every rank, for instance to clip by global norm, and pass them to
    /// [`inner_mut`](Self::inner_mut)`().step`.
    pub fn reduce<M: Module>(
        &mut self,
        model: &M,
        grads: GradientsParams,
    ) -> Result<Option<GradientsParams>> {
        self.reducer.reduce(model, grads, None, None)
    }

    /// The first half of [`step_weighted`](Self::step_weighted). See [`reduce`](Self::reduce).
    pub fn reduce_weighted<M: Module>(
        &mut self,
        model: &M,
        grads: GradientsParams,
        samples: usize,
    ) -> Result<Option<GradientsParams>> {
        self.reducer.reduce(model, grads, Some(samples), None)
    }

    /// Changes the compression from the next step on, as for a density schedule of your own.
    /// Every rank must do so before the same step. The residuals carry over, so nothing is lost.
    /// It ends any warm-up.
    pub fn set_compression(&mut self, compression: Compression) {
        self.reducer.feedback.set_compression(compression);
    }

    /// The compression of the next step, with any warm-up applied.
    pub fn compression(&self) -> Compression {
        self.reducer.feedback.compression()
    }

    /// The wrapped optimizer. Its state is the same on every rank.
    pub fn inner(&self) -> &ModuleOptimizer {
        &self.inner
    }

    /// The wrapped optimizer, to step after [`reduce`](Self::reduce) or to replace with a loaded one.
    pub fn inner_mut(&mut self) -> &mut ModuleOptimizer {
        &mut self.inner
    }

    /// Why the last step was skipped, if it was. Rank 0 also logs each skip as a warning.
    pub fn last_skip(&self) -> Option<&Skip> {
        self.reducer.last_skip()
    }

    /// This rank's traffic and time so far.
    pub fn stats(&self) -> Stats {
        self.reducer.stats()
    }

    /// The L2 norm of what this rank has not yet sent. It takes a pass over the residuals.
    ///
    /// It should level off. If it keeps growing, the codec is too coarse for the model.
    pub fn residual_norm(&self) -> Result<f64> {
        self.reducer.feedback.norm()
    }

    /// Copies this rank's residuals out, which does not alter training.
    ///
    /// # Errors
    ///
    /// If a failed step left them half updated.
    pub fn residuals(&self) -> Result<Residuals> {
        self.reducer.feedback.save()
    }

    /// Replaces this rank's residuals with saved ones.
    ///
    /// # Errors
    ///
    /// If they are from another rank, worker count, model or block size. Nothing changes then.
    pub fn load_residuals<M: Module>(&mut self, model: &M, residuals: &Residuals) -> Result<()> {
        self.reducer.feedback.load(model, residuals)
    }

    /// Discards this rank's residuals and local momentum. A warm-up goes on where it was. The next
    /// step may bring another model.
    pub fn reset_residuals(&mut self) {
        self.reducer.feedback.reset();
    }
}

impl fmt::Debug for CompressedOptimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompressedOptimizer")
            .field("stats", &self.stats())
            .finish_non_exhaustive()
    }
}
