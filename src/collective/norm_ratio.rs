//! Keeps out of the residuals what clipping is about to take from the mean.
//!
//! A codec's error grows with its input, and arrives in later steps, where no clipping tells it
//! from a gradient. So gradients that are far too large are scaled down before they are encoded.
//! All ranks use one factor, which leaves the direction of the mean as it is.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::Flat;

/// Gradients of one rank whose norm is over a limit.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct NormRatio {
    /// `None` for all of them together.
    pub parameter: Option<usize>,
    /// The norm, as a multiple of the limit.
    pub ratio: f64,
}

/// What the values must be divided by. `shares` has each rank's weight in the mean, and its ratios.
pub(super) fn divisors<'a>(shares: impl Iterator<Item = (f64, &'a [NormRatio])>) -> Divisors {
    // The mean's norm is estimated as if the ranks' gradients were orthogonal. As a rule they agree
    // more than that, so the mean still reaches the limit, and is clipped as it would be.
    let mut norms = BTreeMap::<_, f64>::new();
    for (share, norm_ratios) in shares {
        for one in norm_ratios {
            let norm = norms.entry(one.parameter).or_default();
            *norm = norm.hypot(share * one.ratio);
        }
    }
    norms.retain(|_, norm| *norm > 1.0);
    norms
}

/// By parameter, where `None` stands for all of them.
pub(super) type Divisors = BTreeMap<Option<usize>, f64>;

pub(super) fn scale_down(values: &mut Flat, divisors: &Divisors) {
    for (index, values) in values.iter_mut().enumerate() {
        for divisor in [None, Some(index)]
            .iter()
            .filter_map(|key| divisors.get(key))
        {
            *values = values.take().map(|values| values / *divisor);
        }
    }
}
