//! What one rank keeps while it trains. The loops in the other files are its methods.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;

use super::packing::Packings;
use super::position::Position;
use super::probe::Fingerprint;
use super::schedule::Schedule;
use crate::comm::OpenDoor;
use crate::compat::RecordMark;
use crate::optim::{Pacer, Store};
use crate::{BoxError, CompressedOptimizer, Error, Stats};

pub(super) struct Rank {
    pub optim: CompressedOptimizer,
    pub schedule: Schedule,
    pub store: Store,
    pub recovers: bool,
    pub door: Option<OpenDoor>,
    /// Whether the user wants a pacer, if they have said.
    pub paces: Option<bool>,
    pub pacer: Option<Pacer>,
    /// How long the polls have taken so far.
    pub polling: Duration,
    pub has_own_data: bool,
    pub restarts_epoch: bool,
    pub resets_residuals: bool,
    /// It shows whether Burn has loaded a checkpoint of a run that had residuals.
    pub mark: RecordMark,
    pub packings: Packings,
    pub position: Position,
    /// The optimizer's latest statistics, which the metrics' thread reads.
    pub stats: Arc<Mutex<Stats>>,
    pub error: Option<Error>,
    /// A failure of this rank, which the next poll tells the others.
    pub fault: Option<BoxError>,
    /// Only a poll sets this, since an interrupter can fire at any time, and on one rank alone.
    pub is_interrupted: bool,
    /// Whether the position is from before a rank was lost.
    pub has_recovered: bool,
    /// This rank's fingerprints of Burn's training loader, or why it has none.
    pub fingerprints: Option<Result<Vec<Fingerprint>, String>>,
}

/// Like `?`, for a function that must hand `$model` back with its error.
macro_rules! or_return {
    ($result:expr, $model:ident) => {
        match $result {
            Ok(value) => value,
            Err(error) => return Err($crate::StepError::new(error, $model)),
        }
    };
}
pub(super) use or_return;

impl Rank {
    pub fn new(optim: CompressedOptimizer, scheduler: ModuleLrScheduler) -> Self {
        Self {
            optim,
            schedule: Schedule::new(scheduler),
            store: Store::None,
            recovers: false,
            door: None,
            paces: None,
            pacer: None,
            polling: Duration::ZERO,
            has_own_data: false,
            restarts_epoch: false,
            resets_residuals: false,
            mark: RecordMark::default(),
            packings: Packings::default(),
            position: Position::default(),
            stats: Arc::default(),
            error: None,
            fault: None,
            is_interrupted: false,
            has_recovered: false,
            fingerprints: None,
        }
    }

    pub fn is_first(&self) -> bool {
        self.optim.worker().rank() == 0 && !self.optim.worker().is_joining()
    }

    pub fn failure(&self, cause: impl Into<BoxError>) -> Error {
        Error::rank_failed(self.optim.worker().rank(), cause)
    }
}
