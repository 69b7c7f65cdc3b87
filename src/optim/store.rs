use std::path::PathBuf;

use burn::module::Module;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Checkpoints, CompressedOptimizer, Result, StepError};

/// Where the checkpoints of a `TrainingLoop` or a Learner go.
#[derive(Debug, Default)]
pub(crate) enum Store {
    #[default]
    None,
    Gathered(PathBuf),
    Parts(Checkpoints),
}

impl Store {
    /// Ranks with different kinds would make different calls.
    pub fn kind(&self) -> u8 {
        match self {
            Self::None => 0,
            Self::Gathered(_) => 1,
            Self::Parts(_) => 2,
        }
    }

    pub fn load<M: Module, P: DeserializeOwned>(
        &mut self,
        optim: &mut CompressedOptimizer,
        model: M,
    ) -> Result<(M, Option<P>), StepError<M>> {
        match self {
            // It gets its state from the ranks that are running.
            _ if optim.worker.is_joining() => Ok((model, None)),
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

    /// A failed rescue is only logged, so that it does not hide the loss of the rank. A rank that `may_wait`
    /// to be let in again saves with any kind of checkpoint, since that wait may never end.
    pub fn rescue(
        &mut self,
        optim: &mut CompressedOptimizer,
        model: &impl Module,
        progress: &impl Serialize,
        may_wait: bool,
    ) {
        let rescued = match self {
            _ if optim.worker.is_joining() => return,
            Self::Parts(checkpoints) => checkpoints.rescue(optim, model, progress),
            // A load would take the rescue, which may lack ranks, over a whole save of the same step.
            Self::Gathered(folder) if may_wait && !optim.is_saved() => {
                Checkpoints::new(&folder).rescue(optim, model, progress)
            }
            _ => return,
        };
        if let Err(error) = rescued {
            log::warn!("cannot save the last step: {error}");
        }
    }
}
