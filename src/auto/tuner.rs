//! Times the steps of a method, and picks their codec while the compression is `auto`.

use std::time::{Duration, Instant};

use super::forecast::Costs;
use super::selector::{CodecSelector, Pace};
use crate::collective::{Contribution, Reducer};
use crate::comm::{Call, Description};
use crate::method::{Algorithm, Context, Standing, State, Stepped};
use crate::model::edits::Edit;
use crate::model::{Flat, Parameter, parameters};
use crate::{Compression, Result, Worker};

/// Enough for a median that the slow first step does not decide.
const STEPS_TO_FIRST_PICK: u64 = 5;
/// A review pays one latency of the link, and the steps before it pay 48.
const STEPS_PER_REVIEW: u64 = 16;

pub(crate) struct Auto<A> {
    method: A,
    is_delayed: bool,
    /// `None` under any other compression.
    tuner: Option<Tuner>,
}

struct Tuner {
    selector: CodecSelector,
    /// By the count of steps, which all ranks share even after an error.
    next_review: u64,
    /// When the last exchange ended.
    left_at: Option<Instant>,
    computes: Vec<Duration>,
    exchanges: Vec<Duration>,
    /// The candidates' costs, and the model that they are for.
    costs: Option<(Costs, Description)>,
}

impl<A> Auto<A> {
    pub fn new(method: A, is_delayed: bool) -> Self {
        Self {
            method,
            is_delayed,
            tuner: None,
        }
    }
}

impl Tuner {
    fn new(reducer: &Reducer, is_delayed: bool) -> Self {
        let wait = match reducer.policy().current().pick() {
            Some(_) => STEPS_PER_REVIEW,
            None => STEPS_TO_FIRST_PICK,
        };
        Self {
            selector: CodecSelector::new(is_delayed),
            next_review: reducer.counts().steps + wait,
            left_at: None,
            computes: Vec::new(),
            exchanges: Vec::new(),
            costs: None,
        }
    }

    /// Collective.
    fn review(&mut self, context: &mut Context) -> Result<()> {
        let model = parameters::describe(context.parameters);
        let has_costs = self.costs.as_ref().is_some_and(|(_, own)| *own == model);
        let own = (
            median(&mut self.computes),
            median(&mut self.exchanges),
            has_costs,
        );
        let all = context.worker.all_gather(Call::Forecast, Ok(own))?;
        // The slowest rank sets the step, and it is the one that waits least for the others.
        let pace = Pace {
            compute: all.iter().map(|rank| rank.0).max().unwrap_or_default(),
            exchange: all.iter().map(|rank| rank.1).min().unwrap_or_default(),
        };
        let (reducer, worker) = (&mut *context.reducer, context.worker);
        let old = reducer.policy().current().pick();
        if self.selector.review(old, pace) {
            let costs = match self.costs.take().filter(|_| all.iter().all(|rank| rank.2)) {
                Some((costs, _)) => costs,
                None => Costs::measure(
                    &Compression::candidates(),
                    reducer,
                    context.parameters,
                    worker,
                )?,
            };
            let (pick, reason) = self
                .selector
                .choose(old, costs.forecast(worker)?, pace.compute);
            if worker.rank() == 0 {
                let level = if old == Some(pick) {
                    log::Level::Debug
                } else {
                    log::Level::Info
                };
                log::log!(level, "{reason}");
            }
            reducer.set_compression(Compression::picking(pick));
            self.costs = Some((costs, model));
        }
        self.next_review = reducer.counts().steps + STEPS_PER_REVIEW;
        self.computes.clear();
        self.exchanges.clear();
        Ok(())
    }
}

/// The lower median, so that a pause to evaluate or to save does not count as compute.
fn median(times: &mut [Duration]) -> Duration {
    times.sort();
    let middle = times.len().saturating_sub(1) / 2;
    times.get(middle).copied().unwrap_or_default()
}

impl<A: Algorithm> Algorithm for Auto<A> {
    fn mean(&mut self, own: Result<Contribution>, context: &mut Context) -> Result<Stepped> {
        if !context.reducer.policy().current().is_auto() || context.worker.size() == 1 {
            self.tuner = None;
            return self.method.mean(own, context);
        }
        let tuner =
            (self.tuner).get_or_insert_with(|| Tuner::new(context.reducer, self.is_delayed));
        // The scan of the gradients has waited for the device, so the backward pass is in this time.
        tuner
            .computes
            .extend(tuner.left_at.map(|left| left.elapsed()));
        if context.reducer.counts().steps >= tuner.next_review {
            tuner.review(context)?;
        }
        let start = Instant::now();
        let means = self.method.mean(own, context);
        tuner.exchanges.push(start.elapsed());
        tuner.left_at = Some(Instant::now());
        means
    }

    fn standing(&self) -> Standing {
        self.method.standing()
    }

    fn finish_sum(&mut self, reducer: &mut Reducer, worker: &Worker) -> Result<()> {
        self.method.finish_sum(reducer, worker)
    }

    fn note_edits(
        &mut self,
        edits: Vec<Edit>,
        reducer: &mut Reducer,
        worker: &Worker,
    ) -> Result<()> {
        self.method.note_edits(edits, reducer, worker)
    }

    fn take_delayed(&mut self) -> Option<Flat> {
        self.method.take_delayed()
    }

    fn save(&self, parameters: &[Parameter]) -> State {
        self.method.save(parameters)
    }

    fn load(&mut self, state: State, parameters: &[Parameter]) {
        self.tuner = None;
        self.method.load(state, parameters);
    }
}
