//! What one rank keeps while it trains. The loops in the other files are its methods.

use std::sync::{Arc, Mutex};

use burn::optim::lr_scheduler::LrSchedulerRecord;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;

use super::packing::Packings;
use super::position::Position;
use super::schedule::Schedule;
use crate::optim::Store;
use crate::{BoxError, CompressedOptimizer, Error, Stats};

pub(super) struct Rank {
    pub optim: CompressedOptimizer,
    pub schedule: Schedule,
    /// For how many ranks' batches the schedule moves once. A lost rank does not change the pace.
    pub pace: usize,
    /// The scheduler's state, if the run resumes from one of Burn's own checkpoints.
    pub burns_schedule: Option<LrSchedulerRecord>,
    pub store: Store,
    pub recovers: bool,
    pub has_own_data: bool,
    pub packings: Packings,
    pub position: Position,
    /// The optimizer's latest statistics, which the metrics' thread reads.
    pub stats: Arc<Mutex<Stats>>,
    pub error: Option<Error>,
    /// A failure of this rank, which the next poll tells the others.
    pub fault: Option<BoxError>,
    /// Only a poll sets this, since an interrupter can fire at any time, and on one rank alone.
    pub is_interrupted: bool,
    has_warned: bool,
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
            pace: optim.worker().size(),
            optim,
            schedule: Schedule::new(scheduler),
            burns_schedule: None,
            store: Store::None,
            recovers: false,
            has_own_data: false,
            packings: Packings::default(),
            position: Position::default(),
            stats: Arc::default(),
            error: None,
            fault: None,
            is_interrupted: false,
            has_warned: false,
        }
    }

    pub fn is_first(&self) -> bool {
        self.optim.worker().rank() == 0
    }

    pub fn failure(&self, cause: impl Into<BoxError>) -> Error {
        Error::rank_failed(self.optim.worker().rank(), cause)
    }

    /// `reasons` says for each rank why its outputs do not reach rank 0.
    pub fn warn_of_metrics<'a>(&mut self, reasons: impl Iterator<Item = &'a Option<String>>) {
        let found = reasons
            .enumerate()
            .find_map(|(rank, reason)| Some((rank, reason.as_ref()?)));
        if let Some((rank, reason)) = found.filter(|_| self.is_first() && !self.has_warned) {
            self.has_warned = true;
            log::warn!(
                "the metrics leave out the batches of rank {rank}, as {reason}, and rank 0 \
                 validates alone; use `with_output` to send what they need"
            );
        }
    }
}
