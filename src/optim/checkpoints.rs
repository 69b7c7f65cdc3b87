use std::fmt;
use std::path::PathBuf;

use burn::module::Module;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::checkpoint::shards::{self, Save, Written};
use crate::checkpoint::{Job, LoadOptions};
use crate::comm::{JobQueue, Pending};
use crate::compat::{FloatSnapshot, apply_running_updates};
use crate::model::parameters;
use crate::{CompressedOptimizer, Error, Extras, Result, StepError};

/// Checkpoints of which each rank writes its own part, so that no residual crosses the network.
///
/// The folder can be shared, or each machine can have its own. A load takes each file from a rank
/// that has it, so a new machine needs none. Every rank makes the same calls, but for
/// [`rescue`](Self::rescue).
///
/// ```
/// use burn::{nn::LinearConfig, optim::AdamConfig, prelude::*};
/// use burn_compress::{Checkpoints, CompressedOptimizerConfig, run_threads};
///
/// let folder = tempfile::tempdir()?;
/// let run = |workers, epochs: usize| run_threads(workers, |worker| {
///     let mut optim = CompressedOptimizerConfig::default().init(AdamConfig::new().init(), &worker)?;
///     let model = optim.broadcast(LinearConfig::new(8, 8).init(&Device::flex().autodiff()))?;
///     let mut checkpoints = Checkpoints::new(folder.path()).with_keep(3).with_background(true);
///     let (model, done) = checkpoints.load(&mut optim, model)?;
///     for epoch in done.unwrap_or(0)..epochs {
///         // Train here.
///         checkpoints.save(&mut optim, &model, &(epoch + 1))?;
///     }
///     checkpoints.wait(&optim)?;
///     Ok(done)
/// });
/// assert_eq!(run(2, 3)?, [None; 2]);
/// assert_eq!(run(4, 5)?, [Some(3); 4]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Checkpoints {
    folder: PathBuf,
    keep: usize,
    is_in_background: bool,
    options: LoadOptions,
    /// The session of the ranks that began it, and the save.
    writing: Option<(u64, Pending<Written>)>,
    /// One thread writes every save, since CubeCL keeps a stream and its memory for each thread
    /// that has read from a GPU.
    writer: JobQueue,
}

impl Checkpoints {
    /// It touches no disk yet.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            keep: 2,
            is_in_background: false,
            options: LoadOptions::default(),
            writing: None,
            writer: JobQueue::new("checkpoint".into()),
        }
    }

    /// How many whole checkpoints stay, at least 1. The default is 2. The disk needs room for one more.
    #[must_use]
    pub fn with_keep(mut self, keep: usize) -> Self {
        self.keep = keep;
        self
    }

    /// A save only copies the state, and a thread writes it while training goes on. Off by default.
    ///
    /// The next [`save`](Self::save) or [`wait`](Self::wait) tells how it went.
    #[must_use]
    pub fn with_background(mut self, is_in_background: bool) -> Self {
        self.is_in_background = is_in_background;
        self
    }

    /// A load goes on without the parts of ranks whose disks are gone, and so without their
    /// residuals. Off by default.
    #[must_use]
    pub fn with_lost_parts(mut self, are_allowed: bool) -> Self {
        self.options.lacks_parts = are_allowed;
        self
    }

    /// Like [`CompressedOptimizer::load_checkpoint`]. If the newest checkpoint has a lost or damaged
    /// file, it takes the newest that has none, and [`passed_over`](Self::passed_over) names the file.
    ///
    /// # Errors
    ///
    /// If there are checkpoints, and none can be loaded. The error is that of the newest.
    pub fn load<M: Module, P: DeserializeOwned>(
        &mut self,
        optim: &mut CompressedOptimizer,
        model: M,
    ) -> Result<(M, Option<P>), StepError<M>> {
        self.load_with(optim, model, Extras::new())
    }

    /// Like [`load`](Self::load), and it restores the `extras` in place.
    pub fn load_with<M: Module, P: DeserializeOwned>(
        &mut self,
        optim: &mut CompressedOptimizer,
        model: M,
        extras: Extras,
    ) -> Result<(M, Option<P>), StepError<M>> {
        if let Err(error) = self.wait(optim) {
            return Err(StepError::new(error, model));
        }
        self.options.passed_over = Some(Vec::new());
        let loaded = optim.load_with_options(&self.folder, model, extras, &mut self.options);
        for fault in self
            .passed_over()
            .iter()
            .filter(|_| optim.worker.rank() == 0)
        {
            log::warn!("going back to an older checkpoint: {fault}");
        }
        loaded
    }

    /// What was wrong with each checkpoint that is newer than the one last loaded. A save that
    /// never came to an end is no checkpoint, and is only logged.
    pub fn passed_over(&self) -> &[Error] {
        self.options.passed_over.as_deref().unwrap_or_default()
    }

    /// Saves what [`CompressedOptimizer::save_checkpoint`] does. Older checkpoints go only once
    /// every part of this one is safe.
    ///
    /// # Errors
    ///
    /// [`Error::Checkpoint`] on every rank, if this save or the one in the background before it has
    /// failed on any. The older checkpoints are then intact, and training can go on.
    pub fn save<M: Module>(
        &mut self,
        optim: &mut CompressedOptimizer,
        model: &M,
        progress: &impl Serialize,
    ) -> Result<()> {
        self.save_with(optim, model, progress, Extras::new())
    }

    /// Like [`save`](Self::save), with a scheduler, more modules or more optimizers.
    pub fn save_with<M: Module>(
        &mut self,
        optim: &mut CompressedOptimizer,
        model: &M,
        progress: &impl Serialize,
        mut extras: Extras,
    ) -> Result<()> {
        if self.keep == 0 {
            return Err(Error::setting("keep", "it must be at least 1"));
        }
        let earlier = self.wait(optim);
        let ((model, parameters), worker) = (
            optim.meet_to_save(model, &mut extras)?,
            optim.worker.metered(),
        );
        let job = Job {
            extras: &extras.0,
            ..optim.job(&parameters)
        };
        let save = Save::begin(&job, &self.folder, &model, progress)?;
        drop(job);
        optim.note_save();
        if !self.is_in_background {
            return save
                .write()
                .confirm(self.keep, &self.options.verdicts, &worker);
        }
        let writing = worker.abort_on_error(self.writer.submit(|| save.write()))?;
        self.writing = Some((optim.reducer.membership().id, writing));
        earlier
    }

    /// Waits until the save in the background, if any, is safe on every rank. Call it when training ends.
    pub fn wait(&mut self, optim: &CompressedOptimizer) -> Result<()> {
        let Some((session, writing)) = self.writing.take() else {
            return Ok(());
        };
        let written = writing.wait();
        // After a recovery, the ranks are no longer those that began the save.
        if session != optim.reducer.membership().id {
            written.warn_of_failure();
            return Ok(());
        }
        written.confirm(self.keep, &self.options.verdicts, &optim.worker.metered())
    }

    /// Saves this rank's last committed step from memory, after an exchange has failed. It needs no
    /// other rank, so call it before anything else: the launcher may be about to end the job.
    ///
    /// A load takes the latest step that any rank has rescued, and the residuals of all that
    /// rescued that step.
    pub fn rescue<M: Module>(
        &mut self,
        optim: &mut CompressedOptimizer,
        model: &M,
        progress: &impl Serialize,
    ) -> Result<()> {
        self.rescue_with(optim, model, progress, Extras::new())
    }

    /// Like [`rescue`](Self::rescue), for a run that saves `extras`.
    pub fn rescue_with<M: Module>(
        &mut self,
        optim: &mut CompressedOptimizer,
        model: &M,
        progress: &impl Serialize,
        mut extras: Extras,
    ) -> Result<()> {
        optim.finish_sum_after_failure();
        optim.note_edits(model)?;
        apply_running_updates(model);
        // A recovery may follow, which can need the state as the failed step has left it.
        let (live, committed) = (
            FloatSnapshot::of(model),
            optim.features.buffers.as_committed(model)?,
        );
        let rescued = self.rescue_committed(optim, &committed, progress, &mut extras);
        live.put_back(model);
        rescued
    }

    fn rescue_committed(
        &self,
        optim: &mut CompressedOptimizer,
        model: &impl Module,
        progress: &impl Serialize,
        extras: &mut Extras,
    ) -> Result<()> {
        optim.prepare_save(model)?;
        extras.each(|extra| extra.prepare())?;
        let job = Job {
            extras: &extras.0,
            ..optim.job(&parameters::list(model))
        };
        shards::rescue(&job, &self.folder, model, progress)?;
        drop(job);
        optim.note_save();
        Ok(())
    }
}

impl Drop for Checkpoints {
    /// Finishes this rank's part. If all ranks do, the checkpoint loads.
    fn drop(&mut self) {
        if let Some(Ok(written)) = self.writing.take().map(|(_, writing)| writing.join()) {
            written.warn_of_failure();
        }
    }
}

impl fmt::Debug for Checkpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoints({})", self.folder.display())
    }
}
