//! Which parameters leave after which step, and when they land.

use crate::collective::share_out;
use crate::model::Parameter;

/// Each fragment costs an agreement, and on `char_lm` twelve trained no better than four.
const MOST_FRAGMENTS: u64 = 4;
/// By default a fragment travels for one step in this many of a round. A later mean trains worse.
const STEPS_PER_OVERLAP: u64 = 25;

/// Each fragment has one turn in a round, and the turns are evenly spaced.
#[derive(Clone, Copy)]
pub(crate) struct FragmentSchedule {
    pub local_steps: u64,
    overlap_steps: u64,
}

impl FragmentSchedule {
    /// An overlap of zero stands for the default.
    pub fn new(local_steps: u64, overlap_steps: u64) -> Self {
        let usual = local_steps.div_ceil(STEPS_PER_OVERLAP);
        Self {
            local_steps,
            overlap_steps: if overlap_steps == 0 {
                usual
            } else {
                overlap_steps
            },
        }
    }

    fn fragments(self, parameters: &[Parameter]) -> u64 {
        MOST_FRAGMENTS
            .min(self.local_steps)
            .min(parameters.len() as u64)
    }

    /// The step of each round after which a fragment leaves.
    fn turn_of(self, fragment: u64, count: u64) -> u64 {
        (fragment + 1) * self.local_steps / count % self.local_steps
    }

    /// Whether each parameter leaves after step number `age`, from 1, if any does.
    pub(super) fn departure(self, parameters: &[Parameter], age: u64) -> Option<Vec<bool>> {
        let count = self.fragments(parameters);
        let is_due = |fragment| self.turn_of(fragment, count) == age % self.local_steps;
        let due = (0..count).position(is_due)?;
        let size = |parameter: &Parameter| parameter.len() * usize::from(parameter.is_trained);
        let fragments = share_out(parameters.iter().map(size), count as usize);
        Some(fragments.into_iter().map(|own| own == due).collect())
    }

    /// Whether a fragment that is on its way lands after that step: once its overlap is over, or
    /// else before the next one leaves.
    pub(super) fn has_landing(self, parameters: &[Parameter], age: u64) -> bool {
        let (count, round) = (self.fragments(parameters), self.local_steps);
        let since = |fragment| (age % round + round - self.turn_of(fragment, count)) % round;
        let since_last = (0..count).map(since).min();
        since_last == Some(0) || since_last == Some(self.overlap_steps)
    }
}
