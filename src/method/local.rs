//! What the methods share in which each rank steps an optimizer of its own.

use burn::tensor::Tensor;

use super::Context;
use crate::collective::{Contribution, Policy};
use crate::model::Flat;
use crate::{Error, Result, Skip};

pub(crate) fn no_mean() -> Error {
    let reason =
        "each rank steps on its own gradients, which have no mean; change those, and call `step`";
    Error::setting("method", reason)
}

/// Drops the values of a step with no exchange if any is not finite, which concerns this rank alone.
/// Returns the index of the first such parameter.
pub(super) fn screen(own: &mut Contribution, context: &mut Context) -> Option<usize> {
    let policy = context.reducer.policy();
    let index = policy.first_non_finite(own, &policy.slots(context.parameters))?;
    let skip = Skip::NonFinite {
        ranks: vec![context.worker.rank()],
        path: context.parameters[index].path.clone(),
    };
    log::warn!("skipping a local step: {skip}");
    context.reducer.note_local_skip(Some(skip));
    own.withdraw();
    Some(index)
}

/// After a fault of the device, the others would wait for this rank at the next exchange.
pub(super) fn leave_on_fault(own: Result<Contribution>, context: &Context) -> Result<Contribution> {
    if let Err(error @ Error::Device(_)) = &own {
        context.worker.abort(error);
    }
    own
}

/// Tells the mask of `keep_zeros` of the zeros among weights that have replaced the shared ones.
pub(super) fn forget_zeros(means: &Flat, is_replaced: impl Fn(usize) -> bool, context: &Context) {
    if let Some(mask) = context.reducer.mask() {
        let replaced =
            |(index, mean): (usize, &Option<_>)| mean.clone().filter(|_| is_replaced(index));
        mask.forget_zeros(means.iter().enumerate().map(replaced).collect());
    }
}

/// Nesterov's momentum on the mean update, as in CNTK's block momentum and in DiLoCo.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Nesterov {
    pub momentum: f64,
    pub rate: f64,
}

impl Nesterov {
    /// Moves the weights by the mean itself.
    pub const PLAIN: Self = Self {
        momentum: 0.0,
        rate: 1.0,
    };

    /// A warm-up has neither the momentum nor the rate.
    pub fn under(self, policy: &Policy) -> Self {
        if policy.is_warming_up() {
            Self::PLAIN
        } else {
            self
        }
    }

    /// How far the weights move.
    pub fn step(self, mean: Tensor<1>, velocity: &mut Option<Tensor<1>>) -> Tensor<1> {
        let Self { momentum, rate } = self;
        let mut step = mean;
        if momentum > 0.0 {
            let next = velocity
                .take()
                .map_or_else(|| step.clone(), |old| old * momentum + step.clone());
            step = step + velocity.insert(next).clone() * momentum;
        }
        if rate == 1.0 { step } else { step * rate }
    }
}
