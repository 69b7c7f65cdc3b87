//! Keeps out of the residuals what clipping is about to take from the mean.
//!
//! A codec's error grows with its input, and arrives in later steps, where no clipping tells it
//! from a gradient. So gradients that are far too large are scaled down before they are encoded.
//! All ranks use one factor, which leaves the direction of the mean as it is.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Summation;
use crate::model::Flat;

/// Gradients of one rank whose norm is over a limit.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct NormRatio {
    /// `None` for all of them together.
    pub parameter: Option<usize>,
    /// The norm, as a multiple of the limit.
    pub ratio: f64,
}

/// Tells the sum what to divide its values by. `shares` has each rank's weight in the mean, and its
/// norm_ratios.
pub(super) fn find_divisors<'a>(
    summation: &mut Summation,
    shares: impl Iterator<Item = (f64, &'a [NormRatio])>,
) {
    // The norm that the mean would have if the ranks' gradients were at right angles. They agree
    // more than that as a rule, so the mean still reaches the limit, and is clipped as it would be.
    let mut norms = BTreeMap::<_, f64>::new();
    for (share, norm_ratios) in shares {
        for excess in norm_ratios {
            let norm = norms.entry(excess.parameter).or_default();
            *norm = norm.hypot(share * excess.ratio);
        }
    }
    norms.retain(|_, norm| *norm > 1.0);
    summation.was_sent_early &= norms.is_empty();
    summation.news.divisor = norms.get(&None).copied();
    summation.divisors = norms;
}

/// By parameter, where `None` stands for all of them.
pub(crate) type Divisors = BTreeMap<Option<usize>, f64>;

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
