//! Finds how far the mean of the ranks' gradients is over each limit, before they are summed.
//!
//! The decoded mean cannot tell, since a codec's error grows with each rank's own gradient.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::layout::SKETCH_LEN;
use crate::ops::sketch::Sketch;

/// A parameter's index, or `None` for all parameters together.
pub(crate) type Scope = Option<usize>;

/// The limits that the mean will meet.
#[derive(Clone, Default)]
pub(crate) struct Limits {
    pub norms: BTreeMap<Scope, f64>,
    /// On each value of a parameter, by its index.
    pub values: BTreeMap<usize, f64>,
}

impl Limits {
    pub fn is_empty(&self) -> bool {
        self.norms.is_empty() && self.values.is_empty()
    }
}

/// What one rank tells the others of its gradients in one scope.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct SentSketch {
    scope: Scope,
    norm: f64,
    /// In units of the norm.
    buckets: Vec<f32>,
}

impl SentSketch {
    pub fn new((scope, sketch): (Scope, Sketch)) -> Self {
        let unit = sketch.norm.max(f64::MIN_POSITIVE);
        Self {
            scope,
            norm: sketch.norm,
            buckets: sketch
                .buckets
                .iter()
                .map(|bucket| (bucket / unit) as f32)
                .collect(),
        }
    }
}

/// The mean of the gradients that were sketched.
#[derive(Clone, Copy, Default)]
pub(super) struct Estimate {
    pub norm: f64,
    /// The weight in the mean of the ranks that have sent a sketch.
    pub share: f64,
}

/// `offers` has each rank's weight in the mean, and its sketches.
pub(super) fn estimates<'a>(
    offers: impl Iterator<Item = (f64, &'a [SentSketch])>,
) -> BTreeMap<Scope, Estimate> {
    let mut by_scope = BTreeMap::<Scope, Vec<_>>::new();
    for (share, sketches) in offers {
        for sketch in sketches.iter().filter(|sketch| sketch.norm.is_finite()) {
            by_scope
                .entry(sketch.scope)
                .or_default()
                .push((share, sketch));
        }
    }
    by_scope
        .into_iter()
        .map(|(scope, all)| (scope, estimate(&all)))
        .collect()
}

fn estimate(all: &[(f64, &SentSketch)]) -> Estimate {
    let (mut mean, mut sketched, mut exact, mut most) = ([0.0; SKETCH_LEN], 0.0f64, 0.0f64, 0.0);
    for (share, sketch) in all {
        let (size, mut squares) = (share * sketch.norm, 0.0);
        for (mean, bucket) in mean
            .iter_mut()
            .zip(sketch.buckets.iter().copied().map(f64::from))
        {
            *mean += size * bucket;
            squares += bucket * bucket;
        }
        (sketched, exact, most) = (
            norm_of(&[sketched, size * squares.sqrt()]),
            norm_of(&[exact, size]),
            most + size,
        );
    }
    // The ranks' exact norms take out the error that their sketches share.
    let norm = norm_of(&mean) * (exact / sketched);
    Estimate {
        norm: norm.min(most),
        share: all.iter().map(|(share, _)| share).sum(),
    }
}

/// Unlike `hypot`, it has the same bits on every platform.
pub(super) fn norm_of(values: &[f64]) -> f64 {
    let unit = values
        .iter()
        .fold(f64::MIN_POSITIVE, |unit, value| unit.max(value.abs()));
    values
        .iter()
        .map(|value| (value / unit) * (value / unit))
        .sum::<f64>()
        .sqrt()
        * unit
}
