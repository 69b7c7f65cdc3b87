//! Under the outer method, lets a slow rank sit out steps, so that the others need not wait for it.

use std::time::{Duration, Instant};

use crate::comm::{Call, FULL_PACE};
use crate::{CompressedOptimizer, Method, Result, Worker};

/// A rank asks for new paces once it has waited for this share of the time, and for at least so long.
const IDLE_SHARE: f64 = 0.05;
const LEAST_WAIT: Duration = Duration::from_millis(50);
/// A rank keeps its full pace unless its steps take this many times as long as the usual rank's.
const SLOW: f64 = 1.2;
/// So many steps show what one costs, and a slow rank need not hold up a whole round first.
const FEWEST_STEPS: u64 = 8;
/// A link that is too slow makes ranks wait too, so each vain pause doubles the steps before the next, up to so many rounds.
const MOST_ROUNDS: u64 = 32;

pub(crate) struct Pacer {
    round_steps: u64,
    /// How many steps must pass between two pauses.
    patience: u64,
    /// The end of the last step, and how long this rank had waited for exchanges by then.
    last: Option<(Instant, Duration)>,
    window: Window,
}

/// The steps since the last pause.
#[derive(Default)]
struct Window {
    steps: u64,
    time: Duration,
    waited: Duration,
    /// The seconds of work in each step that had a batch.
    costs: Vec<f64>,
}

impl CompressedOptimizer {
    /// Only the outer method lets a rank count by its samples over a whole round.
    pub(crate) fn pacer(&self, is_wanted: bool) -> Option<Pacer> {
        (is_wanted && self.settings.method == Method::Outer)
            .then(|| Pacer::new(self.settings.local_steps))
    }

    /// A [`pause`](Self::pause) after a step of so many `samples`. `idle` is how long the loop has waited
    /// outside its steps so far. Returns whether the paces have changed.
    pub(crate) fn pause_for_paces(
        &mut self,
        pacer: Option<&mut Pacer>,
        samples: Option<usize>,
        idle: Duration,
    ) -> Result<bool> {
        let Some(pacer) = pacer else {
            return self.pause(false).map(|_| false);
        };
        let waited = self.reducer.waited() + idle;
        let wants_pause = samples.is_some_and(|samples| pacer.note_step(samples > 0, waited));
        Ok(self.pause(wants_pause)? && pacer.agree(&self.worker.metered())?)
    }
}

impl Pacer {
    fn new(round_steps: u64) -> Self {
        Self {
            round_steps,
            patience: round_steps.min(FEWEST_STEPS),
            last: None,
            window: Window::default(),
        }
    }

    pub fn restart(&mut self) {
        *self = Self::new(self.round_steps);
    }

    /// Notes a step, with the time that this rank has `waited` in all. Returns whether it wants a pause.
    fn note_step(&mut self, has_batch: bool, waited: Duration) -> bool {
        let (now, window) = (Instant::now(), &mut self.window);
        if let Some((then, before)) = self.last.replace((now, waited)) {
            let (time, waited) = (now - then, waited.saturating_sub(before));
            (window.time, window.waited) = (window.time + time, window.waited + waited);
            window
                .costs
                .extend(has_batch.then(|| time.saturating_sub(waited).as_secs_f64()));
        }
        window.steps += 1;
        let is_idle = window.waited > LEAST_WAIT.max(window.time.mul_f64(IDLE_SHARE));
        let wants_pause = is_idle && window.steps >= self.patience;
        // A long past without waits must not hide a rank that has slowed down since.
        if !is_idle && window.steps >= self.patience.max(4 * self.round_steps) {
            *window = Window {
                costs: window.costs.split_off(window.costs.len() / 2),
                ..Window::default()
            };
        }
        wants_pause
    }

    /// Collective. Returns whether the paces have changed.
    fn agree(&mut self, worker: &Worker) -> Result<bool> {
        let mut costs = std::mem::take(&mut self.window).costs;
        costs.sort_by(f64::total_cmp);
        // Saves and evaluations come between steps too.
        costs.truncate(costs.len() - costs.len() / 8);
        let own = (!costs.is_empty()).then(|| costs.iter().sum::<f64>() / costs.len() as f64);
        let (old, all) = (worker.paces(), worker.all_gather(Call::Pause, Ok(own))?);
        let new = Option::<Vec<f64>>::from_iter(all).map(|costs| paces_for(&costs));
        // One step more for a slow rank is not worth a change.
        let new = new.filter(|new| {
            new.iter()
                .zip(&old)
                .any(|(&new, &old)| new < old || new > old + 1)
        });
        self.last = None;
        let Some(new) = new else {
            self.patience = (2 * self.patience).min(MOST_ROUNDS * self.round_steps);
            return Ok(false);
        };
        if worker.rank() == 0 {
            log::info!("of {FULL_PACE} steps, the ranks now take {new:?}");
        }
        worker.set_paces(new);
        self.patience = self.round_steps;
        Ok(true)
    }
}

/// At least half of the ranks keep their full pace, so no batch grows to over twice its size.
fn paces_for(costs: &[f64]) -> Vec<usize> {
    let mut sorted = costs.to_vec();
    sorted.sort_by(f64::total_cmp);
    let usual = sorted[(sorted.len() - 1) / 2];
    let pace = |&cost: &f64| match cost > SLOW * usual {
        true => ((FULL_PACE as f64 * usual / cost) as usize).clamp(1, FULL_PACE),
        false => FULL_PACE,
    };
    costs.iter().map(pace).collect()
}

#[test]
fn a_slow_rank_takes_as_many_steps_as_fit() {
    assert_eq!(paces_for(&[1.0, 2.0, 1.1, 0.7]), [16, 8, 16, 16]);
    assert_eq!(paces_for(&[3.0, 1.0]), [5, 16]);
    assert_eq!(paces_for(&[1.0, 1e6, 0.0]), [16, 1, 16]);
}
