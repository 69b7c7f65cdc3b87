//! What one rank remembers of its gathers, from one step to the next.
//!
//! A step weighs a rank's whole gradient by that rank's share. The part that came from another rank's
//! loss must count by the other's share, so a gather's backward pass needs the weights of a step that
//! is yet to come. It takes those that the user has announced, or else predicts them. The step checks.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use crate::{Error, Result};

/// A rank whose loss has given this one a gradient, and its assumed weight over this one's.
pub(crate) type WeightRatio = (usize, f64);

#[derive(Default)]
pub(crate) struct GatherLog {
    /// The steps since the ranks last met afresh.
    pub step: u64,
    /// The number of the last gather that this rank was in.
    pub clock: u64,
    /// The paths of the parameters that a broadcast or a load has seen, by id.
    pub paths: HashMap<u64, String>,
    /// How many synchronised norms this rank has made.
    pub norms: u32,
    was_last_step_unweighted: bool,
    pub in_step: StepGathers,
    /// What the last backward passes have assumed, and the optimizers that have stepped since.
    assumed: AssumedWeights,
    checked_by: HashSet<u32>,
}

/// What the next step must know of the gathers before it.
#[derive(Default)]
pub(crate) struct StepGathers {
    pub announced: Option<usize>,
    /// The Learner announces each batch and scales its gradient itself, so the step cannot check.
    pub is_trusted: bool,
    pub first_rows: Option<usize>,
    /// The depth of the last gather in Burn's graph.
    pub last_depth: Arc<AtomicUsize>,
    pub has_passed_back: bool,
    pub assumed: AssumedWeights,
    /// A forward or backward pass cannot return an error, so the step does.
    pub fault: Option<Error>,
}

#[derive(Clone, Default)]
pub(crate) struct AssumedWeights {
    pub ratios: Vec<WeightRatio>,
    /// With each ratio, the weight that this rank has given itself.
    pub weights: Vec<usize>,
}

impl GatherLog {
    /// The weight that this rank expects to have in the next step.
    pub fn weight(&self) -> usize {
        let rows = self
            .in_step
            .first_rows
            .filter(|_| !self.was_last_step_unweighted);
        self.in_step.announced.or(rows).unwrap_or(1)
    }

    /// Ends the gathers before a step of that `optimizer`, and says what the step must check.
    ///
    /// Which optimizer has their gradients is not known, so each checks a prediction once. An
    /// announcement may be for one of several optimizers alone, and is then trusted.
    pub fn close(
        &mut self,
        optimizer: u32,
        has_several: bool,
        is_weighted: bool,
    ) -> Result<AssumedWeights> {
        let gathers = std::mem::take(&mut self.in_step);
        if gathers.has_passed_back {
            let is_trusted = gathers.is_trusted || has_several && gathers.announced.is_some();
            self.assumed = if is_trusted {
                Default::default()
            } else {
                gathers.assumed
            };
            self.checked_by.clear();
        } else if has_several && !gathers.is_trusted {
            self.in_step.announced = gathers.announced;
        }
        if !self.checked_by.insert(optimizer) {
            self.assumed = Default::default();
        }
        self.was_last_step_unweighted = !is_weighted;
        gathers.fault.map_or(Ok(self.assumed.clone()), Err)
    }

    /// After a failure, the ranks may have counted different steps.
    pub(super) fn restart(&mut self) {
        (self.step, self.in_step, self.assumed) = Default::default();
    }
}

/// The refusal of a step whose weights are not those that its gathers assumed.
pub(crate) fn wrong_weights() -> Error {
    let reason = "a gather or a synchronised norm has passed gradients back for other weights than \
                  this step has; before the backward pass, call `worker.set_samples(n)` with this \
                  rank's samples in the step, or with 1 for a plain `step`. A rank whose rows are \
                  gathered needs at least 1";
    Error::setting("samples", reason)
}
