//! Runs the user's loop so that it outlives restarts, lost ranks and signals.

use std::fmt;
use std::path::PathBuf;

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{BoxError, Checkpoints, CompressedOptimizer, Error, Result, StepError};

/// Runs your training loop, and keeps it going: it resumes from the last checkpoint, goes on when a
/// rank is lost, and saves and stops on SIGTERM or SIGUSR1.
///
/// ```
/// use burn::{nn::LinearConfig, optim::{AdamConfig, GradientsParams}, prelude::*};
/// use burn_compress::{Checkpoints, CompressedOptimizerConfig, TrainingLoop, run_threads};
///
/// let folder = tempfile::tempdir()?;
/// let sizes = run_threads(3, |worker| {
///     let device = Device::flex().autodiff();
///     let mut optim = CompressedOptimizerConfig::default().init(AdamConfig::new().init(), &worker)?;
///     let model = optim.broadcast(LinearConfig::new(8, 8).init(&device))?;
///     let training = TrainingLoop::new().with_checkpoint_parts(Checkpoints::new(folder.path()));
///     training.run(&mut optim, model, 0, |run| {
///         for step in *run.progress()..10 {
///             if (worker.size(), worker.rank(), step) == (3, 0, 4) {
///                 return Err("this worker breaks down".into());
///             }
///             let loss = run.model().forward(Tensor::<2>::ones([1, 8], &device)).sum();
///             let grads = GradientsParams::from_grads(loss.backward(), run.model());
///             run.step(0.01, grads, step + 1)?;
///         }
///         run.save()?;
///         Ok(worker.size())
///     })
/// })?;
/// assert_eq!(sizes, [Some(2); 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct TrainingLoop {
    store: Store,
    fails_fast: bool,
}

impl TrainingLoop {
    /// A loop with no checkpoints, which only recovers from lost ranks.
    pub fn new() -> Self {
        Self::default()
    }

    /// Rank 0 [saves](CompressedOptimizer::save_checkpoint) the checkpoints of all ranks into `folder`.
    pub fn with_checkpoints(mut self, folder: impl Into<PathBuf>) -> Self {
        self.store = Store::Gathered(folder.into());
        self
    }

    /// Each rank saves its own part. When a rank is lost, the others also
    /// [rescue](Checkpoints::rescue) their last step, in case the job has to start again.
    pub fn with_checkpoint_parts(mut self, checkpoints: Checkpoints) -> Self {
        self.store = Store::Parts(checkpoints);
        self
    }

    /// On by default. Without it the loop only resumes and saves: a lost rank is an error, and a
    /// signal ends the process.
    pub fn with_fault_tolerance(mut self, is_on: bool) -> Self {
        self.fails_fast = !is_on;
        self
    }

    /// Calls `train`, and returns its value once all ranks have finished and their saves are safe.
    /// Returns `None` if a signal has stopped the run, which it can only if there are checkpoints.
    ///
    /// Every rank calls it, with a [broadcast](CompressedOptimizer::broadcast) model. `start` is any
    /// serde value that says where a new run begins, such as step 0.
    ///
    /// After a [recovery](CompressedOptimizer::recover), `train` is called again, perhaps with no steps
    /// left. So it must take its place in the data and its learning rate from
    /// [`progress`](TrainingRun::progress), and split the data anew each time.
    ///
    /// # Errors
    ///
    /// Those of a load or a recovery, and any from `train` but an [`Error::Comm`] that it recovers from.
    pub fn run<M: Module, P: Serialize + DeserializeOwned, T>(
        mut self,
        optim: &mut CompressedOptimizer,
        model: M,
        start: P,
        mut train: impl FnMut(&mut TrainingRun<M, P>) -> Result<T, BoxError>,
    ) -> Result<Option<T>, BoxError> {
        if !self.fails_fast && !matches!(self.store, Store::None) {
            optim.stop_on_signals()?;
        }
        let (model, saved) = self.store.load(optim, model).map_err(Error::from)?;
        let mut run = TrainingRun {
            optim,
            model: Some(model),
            progress: saved.unwrap_or(start),
            store: self.store,
        };
        loop {
            let ended = match train(&mut run) {
                Err(error) if error.is::<Stopped>() => Ok(None),
                ended => ended.map(Some),
            };
            match ended.and_then(|value| Ok(run.finish().map(|()| value)?)) {
                Err(error)
                    if !self.fails_fast && matches!(error.downcast_ref(), Some(Error::Comm(_))) =>
                {
                    log::warn!("recovering from a failed exchange: {error}");
                    run.recover()?;
                }
                ended => return ended,
            }
        }
    }
}

/// The model, the optimizer and the progress of a [`TrainingLoop`].
///
/// The progress changes only together with a step, so a failure never repeats a step or skips one.
pub struct TrainingRun<'a, M, P> {
    optim: &'a mut CompressedOptimizer,
    /// It is `None` only while the optimizer has the model. A clone would double the weights' memory.
    model: Option<M>,
    progress: P,
    store: Store,
}

const MODEL_IS_BACK: &str = "the optimizer gives the model back unless it panics";

#[derive(Debug, thiserror::Error)]
#[error("a signal has stopped the run; pass this error on to `TrainingLoop::run`")]
struct Stopped;

impl<M: Module, P: Serialize + DeserializeOwned> TrainingRun<'_, M, P> {
    /// Where the run is: at its start, or at the value that was given with the last step.
    pub fn progress(&self) -> &P {
        &self.progress
    }

    /// The model after the last step.
    pub fn model(&self) -> &M {
        self.model.as_ref().expect(MODEL_IS_BACK)
    }

    /// The optimizer and the model at once, as [`CompressedOptimizer::backward`] needs them.
    pub fn optim_and_model(&mut self) -> (&mut CompressedOptimizer, &M) {
        (self.optim, self.model.as_ref().expect(MODEL_IS_BACK))
    }

    /// Takes a [step](CompressedOptimizer::step), after which the progress is `next`.
    ///
    /// # Errors
    ///
    /// Those of the optimizer. After a signal it also saves, and returns an error that ends your loop.
    /// Pass every error on with `?`.
    pub fn step(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        grads: GradientsParams,
        next: P,
    ) -> Result<(), BoxError> {
        self.update(|optim, model| optim.step(lr, model, grads))?;
        self.advance(next)
    }

    /// Like [`step`](Self::step), with each rank [weighed](CompressedOptimizer::step_weighted) by its samples.
    pub fn step_weighted(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        grads: GradientsParams,
        samples: usize,
        next: P,
    ) -> Result<(), BoxError> {
        self.update(|optim, model| optim.step_weighted(lr, model, grads, samples))?;
        self.advance(next)
    }

    /// [Brings the replicas together](CompressedOptimizer::flush).
    pub fn flush(&mut self, lr: impl Into<ModuleLearningRate>) -> Result<()> {
        self.update(|optim, model| optim.flush(lr, model))
    }

    /// Saves a checkpoint, if the loop has any. Every rank calls it.
    pub fn save(&mut self) -> Result<()> {
        let model = self.model.as_ref().expect(MODEL_IS_BACK);
        self.store.save(self.optim, model, &self.progress)
    }

    fn update(
        &mut self,
        call: impl FnOnce(&mut CompressedOptimizer, M) -> Result<M, StepError<M>>,
    ) -> Result<()> {
        let updated = call(self.optim, self.model.take().expect(MODEL_IS_BACK));
        let (result, model) = match updated.map_err(StepError::into_parts) {
            Ok(model) => (Ok(()), model),
            Err((error, model)) => (Err(error), model),
        };
        self.model = Some(model);
        result
    }

    fn advance(&mut self, next: P) -> Result<(), BoxError> {
        self.progress = next;
        if !self.optim.should_stop() {
            return Ok(());
        }
        self.save()?;
        Err(Stopped.into())
    }

    /// A rank that left earlier could take the last step with it, while the others still need that to recover.
    fn finish(&mut self) -> Result<()> {
        self.store.wait(self.optim)?;
        self.optim.worker.metered().barrier()
    }

    fn recover(&mut self) -> Result<()> {
        let model = self.model.take().expect(MODEL_IS_BACK);
        self.store.rescue(self.optim, &model, &self.progress);
        let (model, progress) = self.optim.recover(model, &self.progress)?;
        (self.model, self.progress) = (Some(model), progress);
        Ok(())
    }
}

impl<M, P: fmt::Debug> fmt::Debug for TrainingRun<'_, M, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TrainingRun({:?})", self.progress)
    }
}

/// Where the checkpoints of a `TrainingLoop` or a Learner go.
#[derive(Debug, Default)]
pub(crate) enum Store {
    #[default]
    None,
    Gathered(PathBuf),
    Parts(Checkpoints),
}

impl Store {
    pub fn load<M: Module, P: DeserializeOwned>(
        &mut self,
        optim: &mut CompressedOptimizer,
        model: M,
    ) -> Result<(M, Option<P>), StepError<M>> {
        match self {
            Self::None => Ok((model, None)),
            Self::Gathered(folder) => optim.load_checkpoint(folder, model),
            Self::Parts(checkpoints) => checkpoints.load(optim, model),
        }
    }

    pub fn save(
        &mut self,
        optim: &mut CompressedOptimizer,
        model: &impl Module,
        progress: &impl Serialize,
    ) -> Result<()> {
        match self {
            Self::None => Ok(()),
            Self::Gathered(folder) => optim.save_checkpoint(folder, model, progress),
            Self::Parts(checkpoints) => checkpoints.save(optim, model, progress),
        }
    }

    pub fn wait(&mut self, optim: &CompressedOptimizer) -> Result<()> {
        match self {
            Self::Parts(checkpoints) => checkpoints.wait(optim),
            _ => Ok(()),
        }
    }

    /// A failed rescue is only logged, so that it does not hide the loss of the rank.
    pub fn rescue(
        &mut self,
        optim: &mut CompressedOptimizer,
        model: &impl Module,
        progress: &impl Serialize,
    ) {
        if let Self::Parts(checkpoints) = self
            && let Err(error) = checkpoints.rescue(optim, model, progress)
        {
            log::warn!("cannot save the last step: {error}");
        }
    }
}
