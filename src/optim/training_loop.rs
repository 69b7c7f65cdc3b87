//! Runs the user's loop so that it outlives restarts, lost ranks and signals.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::pacer::Pacer;
use super::recovery::MOST_RETURNS;
use super::store::Store;
use crate::comm::OpenDoor;
use crate::{BoxError, Checkpoints, CommError, CompressedOptimizer, Error, Result, StepError};

/// Runs your training loop, and keeps it going: it resumes from the last checkpoint, goes on when a
/// rank is lost, and saves and stops on SIGTERM or SIGUSR1. Under `run_iroh` it also lets new ranks in.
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
    paces: Option<bool>,
}

impl TrainingLoop {
    /// A loop with no checkpoints, which only recovers from lost ranks.
    pub fn new() -> Self {
        Self::default()
    }

    /// Rank 0 [saves](CompressedOptimizer::save_checkpoint) the checkpoints of all ranks into `folder`.
    /// Under `run_iroh`, each also [rescues](Checkpoints::rescue) its last step there when a rank is lost.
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

    /// Under [`Method::Outer`](crate::Method::Outer), a rank whose steps take over 1.2 times as long as is usual sits some out, so that the
    /// others need not wait for it. It counts by its samples. This is on by default only under `run_iroh`.
    ///
    /// It takes a loop that deals with [`shared_batches`](crate::Worker::shared_batches) and calls
    /// [`step_weighted`](TrainingRun::step_weighted). The other ranks get the slow one's samples, so their batches can
    /// double. When the paces change, `train` is called again as after a recovery, and the run no longer repeats bit for bit.
    pub fn with_pacing(mut self, is_on: bool) -> Self {
        self.paces = Some(is_on);
        self
    }

    /// Calls `train`, and returns its value once all ranks have finished and their saves are safe.
    /// Returns `None` if a signal has stopped the run, which it can only if there are checkpoints, or under
    /// `run_iroh`. There Ctrl-C is such a signal too, and a second one ends the process.
    ///
    /// Every rank calls it, with a [broadcast](CompressedOptimizer::broadcast) model. `start` is any
    /// serde value that says where a new run begins, such as step 0.
    ///
    /// After a [recovery](CompressedOptimizer::recover), `train` is called again, perhaps with no steps
    /// left. So it must take its place in the data and its learning rate from
    /// [`progress`](TrainingRun::progress), and split the data anew each time. A stop or a recovery
    /// can skip the code between two steps, so put any that must run before its step, not after it.
    ///
    /// The ranks wait for each other at the end, so do one rank's long work, such as an export, after this call.
    ///
    /// # Errors
    ///
    /// Those of a load or a recovery, and any from `train` that no failed exchange has caused. Also
    /// that of an exchange which fails again, with no rank lost and no step taken since the last time.
    pub fn run<M: Module, P: Serialize + DeserializeOwned, T>(
        mut self,
        optim: &mut CompressedOptimizer,
        model: M,
        start: P,
        train: impl FnMut(&mut TrainingRun<M, P>) -> Result<T, BoxError>,
    ) -> Result<Option<T>, BoxError> {
        let (model, saved) = self.store.load(optim, model).map_err(Error::from)?;
        let door = (!self.fails_fast)
            .then(|| optim.open_door(&model, self.store.kind()))
            .flatten();
        // A rank that says goodbye spares the others a wait, even with nothing to save.
        let hears_signals =
            door.is_some() || !self.fails_fast && !matches!(self.store, Store::None);
        let was_listening = optim.signals.is_some();
        if hears_signals {
            optim.listen_for_signals(door.is_some())?;
        }
        let run = TrainingRun {
            pacer: optim.pacer(self.paces.unwrap_or(door.is_some())),
            door,
            optim,
            model: Some(model),
            progress: saved.unwrap_or(start),
            store: self.store,
            hears_signals,
            is_stopped: false,
            has_left: false,
            has_new_paces: false,
            may_lack_save: false,
        };
        let ended = run.until_finished(train, self.fails_fast);
        optim.worker.set_paces(Vec::new());
        // After a stop, the launcher may pass the same signal on again.
        if !was_listening && !matches!(ended, Ok(None)) {
            optim.signals = None;
        }
        ended
    }
}

/// The model, the optimizer and the progress of a [`TrainingLoop`].
///
/// The progress changes only together with a step, so a failure never repeats a step or skips one.
/// Only a [delayed](crate::CompressedOptimizerConfig::with_delay) gradient that is under way is lost.
pub struct TrainingRun<'a, M, P> {
    optim: &'a mut CompressedOptimizer,
    /// It is `None` only while the optimizer has the model. A clone would double the weights' memory.
    model: Option<M>,
    progress: P,
    store: Store,
    hears_signals: bool,
    is_stopped: bool,
    /// Whether it has stopped while the others go on.
    has_left: bool,
    door: Option<OpenDoor>,
    pacer: Option<Pacer>,
    has_new_paces: bool,
    /// Whether a recovery has come since the last save, and so may have interrupted one.
    may_lack_save: bool,
}

const MODEL_IS_BACK: &str = "the optimizer gives the model back unless it panics";

#[derive(Debug, thiserror::Error)]
#[error("a signal has stopped the run; pass this error on to `TrainingLoop::run`")]
struct Stopped;

#[derive(Debug, thiserror::Error)]
#[error("the data is to be shared out anew; pass this error on to `TrainingLoop::run`")]
struct NewPaces;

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
        self.advance(next, None)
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
        self.advance(next, Some(samples))
    }

    /// [Brings the replicas together](CompressedOptimizer::flush).
    pub fn flush(&mut self, lr: impl Into<ModuleLearningRate>) -> Result<()> {
        self.update(|optim, model| optim.flush(lr, model))
    }

    /// Saves a checkpoint, if the loop has any. Every rank calls it.
    pub fn save(&mut self) -> Result<()> {
        let model = self.model.as_ref().expect(MODEL_IS_BACK);
        self.store.save(self.optim, model, &self.progress)?;
        self.may_lack_save = false;
        Ok(())
    }

    fn until_finished<T>(
        mut self,
        mut train: impl FnMut(&mut Self) -> Result<T, BoxError>,
        fails_fast: bool,
    ) -> Result<Option<T>, BoxError> {
        let (mut value, mut recovered_at, mut repeats) = (None, None, 0);
        // Where ranks can return, as many can be there as before though some were lost.
        let most_repeats = self.door.as_ref().map_or(0, |_| MOST_RETURNS);
        loop {
            let Err(error) = self.attempt(&mut train, &mut value, recovered_at.is_some()) else {
                return Ok(value.flatten());
            };
            // The user's code may have wrapped the error, so the transport is asked too.
            let cause = error.downcast_ref();
            let is_from_exchange = cause.is_some_and(|cause| self.optim.can_recover_from(cause));
            if fails_fast || !(is_from_exchange || self.optim.worker.has_failed()) {
                return Err(error);
            }
            if !matches!(cause, Some(Error::Comm(CommError::Admission))) {
                log::warn!("recovering from a failed exchange: {error}");
            }
            if let Err(failure) = self.recover() {
                return Err(if is_from_exchange {
                    failure.into()
                } else {
                    error
                });
            }
            let now = (self.optim.worker.size(), self.optim.stats().steps);
            repeats = if recovered_at.replace(now) == Some(now) {
                repeats + 1
            } else {
                0
            };
            if repeats > most_repeats {
                return Err(error);
            }
        }
    }

    /// Puts the result of `train` into `value`, and waits until all ranks have theirs. After a
    /// recovery, `train` runs again only if some rank has none.
    fn attempt<T>(
        &mut self,
        train: &mut impl FnMut(&mut Self) -> Result<T, BoxError>,
        value: &mut Option<Option<T>>,
        has_recovered: bool,
    ) -> Result<(), BoxError> {
        self.optim.knock(self.door.as_ref())?;
        let worker = self.optim.worker.metered();
        if has_recovered && worker.mean([f64::from(value.is_none())], 1)? != [0.0] {
            (*value, self.is_stopped, self.may_lack_save) = (None, false, true);
        }
        if value.is_none() {
            let mut trained = train(self);
            while std::mem::take(&mut self.has_new_paces) {
                self.may_lack_save = true;
                trained = train(self);
            }
            if self.has_left {
                *value = Some(None);
                return Ok(());
            }
            let trained = if self.is_stopped {
                None
            } else {
                Some(trained?)
            };
            if self.may_lack_save {
                self.save()?;
            }
            self.store.wait(self.optim)?;
            *value = Some(trained);
        }
        // A rank that left earlier could take the last step with it, while the others still need that.
        Ok(worker.barrier()?)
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

    fn advance(&mut self, next: P, samples: Option<usize>) -> Result<(), BoxError> {
        self.progress = next;
        if self.hears_signals && self.optim.should_stop() {
            self.save()?;
            self.store.wait(self.optim)?;
            self.has_left = self.optim.part_on_signal(self.door.as_ref())?;
            self.is_stopped = true;
            return Err(Stopped.into());
        }
        if (self.optim).pause_for_paces(self.pacer.as_mut(), samples, Duration::ZERO)? {
            self.has_new_paces = true;
            return Err(NewPaces.into());
        }
        Ok(())
    }

    fn recover(&mut self) -> Result<()> {
        let model = self.model.take().expect(MODEL_IS_BACK);
        (self.store).rescue(self.optim, &model, &self.progress, self.door.is_some());
        let (model, progress) = self.optim.recover(model, &self.progress)?;
        (self.model, self.progress) = (Some(model), progress);
        self.pacer.iter_mut().for_each(Pacer::restart);
        Ok(())
    }
}

impl<M, P: fmt::Debug> fmt::Debug for TrainingRun<'_, M, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TrainingRun({:?})", self.progress)
    }
}
