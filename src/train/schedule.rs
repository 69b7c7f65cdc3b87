//! The learning rate at any move of a schedule. Burn's schedulers can only take their next step.

use burn::optim::lr_scheduler::LrSchedulerRecord;
use burn::optim::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};

use crate::compat::scheduler_state;

/// A search through a schedule gives up after so many moves.
const MOST_MOVES: u64 = 1 << 22;

pub(super) struct Schedule {
    /// The scheduler as it was before its first move, for going back.
    fresh: ModuleLrScheduler,
    pub scheduler: ModuleLrScheduler,
    moves: u64,
    /// The rate that the last move gave.
    pub rate: ModuleLearningRate,
}

impl Schedule {
    pub fn new(fresh: ModuleLrScheduler) -> Self {
        Self {
            scheduler: fresh.clone(),
            fresh,
            moves: 0,
            rate: 0.0.into(),
        }
    }

    /// Puts the scheduler where it is after so many moves.
    pub fn go_to(&mut self, moves: u64) {
        if moves < self.moves {
            *self = Self::new(self.fresh.clone());
        }
        for _ in self.moves..moves {
            self.rate = self.scheduler.step();
        }
        self.moves = moves;
    }

    /// After how many moves the scheduler is in the state of `record`, if that takes no more than `most`.
    pub fn moves_to(&self, record: &LrSchedulerRecord, most: Option<u64>) -> Option<u64> {
        let (mut scheduler, wanted) = (self.fresh.clone(), scheduler_state(record));
        (0..=most.unwrap_or(MOST_MOVES).min(MOST_MOVES)).find(|_| {
            let is_there = scheduler_state(&scheduler.to_record()) == wanted;
            scheduler.step();
            is_there
        })
    }

    /// Whether the rate falls to its lowest within `slack` of `moves`, and not before.
    pub fn ends_at(&self, moves: u64, slack: u64) -> bool {
        let mut scheduler = self.fresh.clone();
        let horizon = if moves < MOST_MOVES { 2 * moves } else { 0 };
        let rates: Vec<f64> = (0..horizon).map(|_| scheduler.step().base()).collect();
        let peak = rates.windows(2).position(|pair| pair[1] < pair[0]);
        let lowest = peak
            .and_then(|peak| (peak..rates.len()).min_by(|&a, &b| rates[a].total_cmp(&rates[b])));
        lowest.is_some_and(|lowest| moves.abs_diff(lowest as u64) <= slack)
    }
}
