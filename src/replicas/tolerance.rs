//! Tells the gap that rounding leaves between two replicas from a real difference.

use burn::tensor::{FloatDType, Slice, Tensor, Transaction};

use crate::Result;
use crate::model::{Flat, Parameter};
use crate::ops::device::download_all;

/// A sample has at least this many of a tensor's values, or all of them.
const SAMPLE_LEN: usize = 64;

/// Each step may round each weight by this many units in its last place.
const ROUNDINGS_PER_STEP: f64 = 8.0;
/// A resumed run may begin with a gap, so at least this many steps count.
const FEWEST_STEPS: u64 = 32;
/// The most that those roundings may add up to, as a share of the norm. Half precision reaches it.
const MOST_ROUNDING: f64 = 1.0 / 16.0;
/// The share of their way by which replicas may part. Muon's products in TF32 can differ from those
/// in f32 by a hundredth, and another optimizer goes quite another way.
const SHARE_OF_MOVEMENT: f64 = 1.0 / 16.0;

/// A gap of this share of the norm is worth the bytes of an exact comparison.
const NOTABLE_GAP: f64 = 1.0 / 4096.0;

/// Evenly spaced values of one parameter.
#[derive(Clone)]
pub(super) struct Sample {
    /// How many exchanges there had been when it was taken.
    pub exchanges: u64,
    pub values: Vec<f64>,
}

impl Sample {
    /// It waits for the device once.
    pub fn of_each(weights: &Flat, exchanges: u64) -> Result<Vec<Option<Self>>> {
        if weights.iter().all(Option::is_none) {
            return Ok(vec![None; weights.len()]);
        }
        let thin = |weights: &Tensor<1>| {
            // An odd step does not stay in one column of the usual matrices.
            let step = (weights.dims()[0] / SAMPLE_LEN).saturating_sub(1) | 1;
            weights.clone().slice([Slice::new(0, None, step as isize)])
        };
        let samples = weights.iter().flatten().map(thin);
        let samples = download_all(samples.fold(Transaction::default(), Transaction::register))?;
        let mut samples = samples.iter().map(|data| Self {
            exchanges,
            values: data.iter().collect(),
        });
        let sample_of = |weights: &Option<_>| weights.as_ref().and_then(|_| samples.next());
        Ok(weights.iter().map(sample_of).collect())
    }
}

/// How far apart two lists of values are. Both figures are root mean squares, so that those of a
/// sample and of a whole tensor can be compared.
#[derive(Clone, Copy)]
pub(super) struct Gap {
    distance: f64,
    /// That of the larger values. A mask's infinities do not count.
    size: f64,
}

impl Gap {
    pub fn between(pairs: impl ExactSizeIterator<Item = (f64, f64)>) -> Self {
        let (count, mut distances, mut sizes) = (pairs.len().max(1) as f64, 0.0, 0.0);
        for (one, other) in pairs {
            if one.is_finite() && other.is_finite() {
                distances += (one - other).powi(2);
                sizes += one.abs().max(other.abs()).powi(2);
            } else if one != other && !(one.is_nan() && other.is_nan()) {
                distances = f64::INFINITY;
            }
        }
        Self {
            distance: (distances / count).sqrt(),
            size: (sizes / count).sqrt(),
        }
    }

    pub fn of_samples(one: &[f64], other: &[f64]) -> Self {
        Self::between(one.iter().copied().zip(other.iter().copied()))
    }

    pub fn is_notable(self, parameter: &Parameter) -> bool {
        let epsilon = FloatDType::from(parameter.dtype).finfo().epsilon;
        self.distance > NOTABLE_GAP.max(epsilon) * self.size
    }

    /// Whether rounding can explain it, for weights that were equal at `baseline` and are at `now`.
    pub fn is_rounding(
        self,
        parameter: &Parameter,
        baseline: Option<&Sample>,
        now: &Sample,
    ) -> bool {
        let float = FloatDType::from(parameter.dtype).finfo();
        let (movement, since) = baseline.map_or((self.size, 0), |then| {
            (
                Self::of_samples(&then.values, &now.values).distance,
                then.exchanges,
            )
        });
        let steps = now.exchanges.saturating_sub(since).max(FEWEST_STEPS) as f64;
        let rounding = (ROUNDINGS_PER_STEP * steps * float.epsilon).min(MOST_ROUNDING);
        // A GPU may flush the smallest floats to zero.
        let most =
            SHARE_OF_MOVEMENT * movement + rounding * (self.size + movement) + float.min_positive;
        self.distance.is_finite() && self.distance <= most
    }
}
