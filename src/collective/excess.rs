//! Keeps out of the residuals what clipping is about to take from the mean.
//!
//! A codec's error grows with its input, and arrives in later steps, where no clipping tells it
//! from a gradient. So gradients that are far too large are scaled down before they are encoded.
//! All ranks use one factor, which leaves the direction of the mean as it is.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Summation;

/// Gradients of one rank whose norm is over a limit.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Excess {
    /// `None` for all of them together.
    pub parameter: Option<usize>,
    /// The norm, as a multiple of the limit.
    pub ratio: f64,
}

/// `shares` has each rank's weight in the mean, and its excesses.
pub(super) fn scale_down<'a>(
    summation: &mut Summation,
    shares: impl Iterator<Item = (f64, &'a [Excess])>,
) {
    // The norm that the mean would have if the ranks' gradients were at right angles. They agree
    // more than that as a rule, so the mean still reaches the limit, and is clipped as it would be.
    let mut norms = BTreeMap::<_, f64>::new();
    for (share, excesses) in shares {
        for excess in excesses {
            let norm = norms.entry(excess.parameter).or_default();
            *norm = norm.hypot(share * excess.ratio);
        }
    }
    for (parameter, norm) in norms.into_iter().filter(|&(_, norm)| norm > 1.0) {
        for (index, values) in summation.values.iter_mut().enumerate() {
            if parameter.is_none_or(|parameter| parameter == index) {
                *values = values.take().map(|values| values / norm);
            }
        }
        summation.was_sent_early = false;
        if parameter.is_none() {
            summation.news.divisor = Some(norm);
        }
    }
}
