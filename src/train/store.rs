//! Where a Learner's checkpoints go.

use std::path::PathBuf;

use burn::module::Module;

use super::position::Position;
use crate::{Checkpoints, CompressedOptimizer, Result, StepError};

pub(super) enum Store {
    None,
    Gathered(PathBuf),
    Parts(Checkpoints),
}

impl Store {
    pub fn load<M: Module>(
        &mut self,
        optim: &mut CompressedOptimizer,
        model: M,
    ) -> Result<(M, Option<Position>), StepError<M>> {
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
        position: &Position,
    ) -> Result<()> {
        match self {
            Self::None => Ok(()),
            Self::Gathered(folder) => optim.save_checkpoint(folder, model, position),
            Self::Parts(checkpoints) => checkpoints.save(optim, model, position),
        }
    }

    pub fn wait(&mut self, optim: &CompressedOptimizer) -> Result<()> {
        match self {
            Self::Parts(checkpoints) => checkpoints.wait(optim),
            _ => Ok(()),
        }
    }

    /// A failure here must not hide the one that it answers.
    pub fn rescue(
        &mut self,
        optim: &mut CompressedOptimizer,
        model: &impl Module,
        position: &Position,
    ) {
        if let Self::Parts(checkpoints) = self
            && let Err(error) = checkpoints.rescue(optim, model, position)
        {
            log::warn!("cannot save the last step: {error}");
        }
    }
}
