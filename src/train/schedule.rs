//! The learning rate at any place of a run. Burn's schedulers can only take their next step.

use burn::optim::lr_scheduler::LrSchedulerRecord;
use burn::optim::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};

use super::data::Deal;
use super::position::Position;
use crate::compat::scheduler_state;
use crate::{BoxError, Error, Result};

/// A search through a schedule gives up after so many moves.
const MOST_MOVES: u64 = 1 << 22;

type Build = dyn FnOnce(usize) -> Result<ModuleLrScheduler, BoxError> + Send + Sync;

pub(super) struct Schedule {
    /// Makes the scheduler from the run's number of steps, once that is known.
    pub build: Option<Box<Build>>,
    /// It is `None` if the user has not said.
    pub is_for_one_device: Option<bool>,
    /// The scheduler's state, if the run resumes from one of Burn's own checkpoints.
    pub burns_record: Option<LrSchedulerRecord>,
    /// The ranks at the launch set the pace, so that the schedule ends with the run after a lost rank too.
    pace: Option<Pace>,
    /// The scheduler as it was before its first move, for going back.
    fresh: ModuleLrScheduler,
    pub scheduler: ModuleLrScheduler,
    moves: u64,
    /// The rate that the last move gave.
    pub rate: ModuleLearningRate,
}

/// The schedule moves once for `stride` items, and counts so many `items` in an epoch, or zero for a stream.
#[derive(Clone, Copy)]
struct Pace {
    stride: usize,
    items: usize,
}

impl Pace {
    fn moves_in(self, epochs: usize) -> Option<u64> {
        let moves = self.items.div_ceil(self.stride) as u64;
        (moves > 0).then(|| moves.saturating_mul(epochs as u64))
    }
}

impl Schedule {
    pub fn new(fresh: ModuleLrScheduler) -> Self {
        Self {
            build: None,
            is_for_one_device: None,
            burns_record: None,
            pace: None,
            scheduler: fresh.clone(),
            fresh,
            moves: 0,
            rate: 0.0.into(),
        }
    }

    /// Sets the pace, once. A run that was saved at another goes to where an unbroken run on these ranks would be.
    pub fn lay_out(
        &mut self,
        deal: &Deal,
        (epochs, accumulation): (usize, usize),
        position: &mut Position,
    ) -> Result<()> {
        if self.pace.is_some() {
            return Ok(());
        }
        let pace = |size: usize, items| Pace {
            stride: size.saturating_mul(accumulation),
            items,
        };
        let mut sizes = deal.shards.iter().map(|shard| shard.batch_size);
        let alone = pace(sizes.find(|&size| size > 0).unwrap_or(1), deal.items());
        let together = pace(deal.joined(), deal.end());
        let pace = if self.is_for_one_device == Some(true) {
            alone
        } else {
            together
        };

        let (mut stride, mut record) = (position.stride, self.burns_record.take());
        stride = stride.max(position.pace.saturating_mul(alone.stride));
        if let Some(build) = self.build.take() {
            let steps = pace
                .moves_in(epochs)
                .ok_or("a stream has no number of steps".into());
            self.fresh = (steps.and_then(|steps| build(steps as usize)))
                .map_err(|error| Error::setting("schedule", error.to_string()))?;
            (self.scheduler, self.moves, stride, record) = (self.fresh.clone(), 0, 0, None);
        } else if self.is_for_one_device.is_none()
            && let Some(moves) = together.moves_in(epochs).zip(alone.moves_in(epochs))
        {
            self.refuse_if_for_one_device(moves, epochs)?;
        }
        if stride != pace.stride {
            let most = alone.moves_in(position.epochs.saturating_mul(2));
            let found = record.and_then(|record| self.moves_to(&record, most));
            let rescaled = position.steps.saturating_mul(stride as u64) / pace.stride as u64;
            position.steps = found.or(pace.moves_in(position.epochs)).unwrap_or(rescaled);
        }
        (position.stride, self.pace) = (pace.stride, Some(pace));
        Ok(())
    }

    /// The moves up to `place` of an epoch, rounded down and up.
    pub fn moves_until(&self, place: usize, deal: &Deal) -> (u64, u64) {
        let Pace { stride, items } = self.pace.expect("an epoch lays the schedule out first");
        let (items, end) = if items.min(deal.end()) > 0 {
            (items, deal.end())
        } else {
            (1, 1)
        };
        let (done, stride) = (place as u128 * items as u128, stride as u128 * end as u128);
        ((done / stride) as u64, done.div_ceil(stride) as u64)
    }

    /// Puts the scheduler where it is after so many moves.
    pub fn go_to(&mut self, moves: u64) {
        if moves < self.moves {
            (self.scheduler, self.moves) = (self.fresh.clone(), 0);
        }
        for _ in self.moves..moves {
            self.rate = self.scheduler.step();
        }
        self.moves = moves;
    }

    /// After how many moves the scheduler is in the state of `record`, if that takes no more than `most`.
    fn moves_to(&self, record: &LrSchedulerRecord, most: Option<u64>) -> Option<u64> {
        let (mut scheduler, wanted) = (self.fresh.clone(), scheduler_state(record));
        (0..=most.unwrap_or(MOST_MOVES).min(MOST_MOVES)).find(|_| {
            let is_there = scheduler_state(&scheduler.to_record()) == wanted;
            scheduler.step();
            is_there
        })
    }

    /// Refuses a decay that this run would cut short, and that ends about where one device's run would.
    fn refuse_if_for_one_device(&self, (here, alone): (u64, u64), epochs: usize) -> Result<()> {
        let mut scheduler = self.fresh.clone();
        let horizon = if here < alone && alone < MOST_MOVES {
            2 * alone
        } else {
            0
        };
        let rates: Vec<f64> = (0..horizon).map(|_| scheduler.step().base()).collect();
        let Some(peak) = rates.windows(2).position(|pair| pair[1] < pair[0]) else {
            return Ok(());
        };
        let end = (peak..rates.len()).min_by(|&a, &b| rates[a].total_cmp(&rates[b]));
        let end = end.unwrap_or(peak);
        let latest = (alone + alone / 10 + epochs as u64).min(horizon - 2);
        let is_cut_short = rates[here as usize] - rates[end] > (rates[peak] - rates[end]) / 100.0;
        if !(here.midpoint(alone) + 1..=latest).contains(&(end as u64))
            || !is_cut_short && peak as u64 <= here
        {
            return Ok(());
        }
        let reason = format!(
            "it ends after {end} steps, one device would take {alone}, and these ranks take {here}; \
             build it from the run's steps with `CompressedLearner::scheduled`, or say with \
             `with_schedule_for_one_device` whether it is laid out for one device"
        );
        Err(Error::setting("schedule", reason))
    }
}
