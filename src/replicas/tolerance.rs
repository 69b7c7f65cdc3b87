//! Tells the gap that rounding leaves between two replicas from a real difference.

use burn::tensor::{FloatDType, Slice, Tensor, Transaction};

use crate::Result;
use crate::compat::device::download_all;
use crate::model::{Flat, Parameter};

/// A sample has at most this many of a tensor's values.
const SAMPLE_LEN: usize = 64;

/// The share of a tensor's norm by which replicas may differ. Muon's steps in TF32 can differ from
/// those in f32 by a hundredth.
const SHARE_OF_NORM: f64 = 1.0 / 32.0;
/// The same in half precision, whose last bit is already a hundredth.
const SHARE_OF_HALF_NORM: f64 = 1.0 / 8.0;
/// The share of the largest value by which any one may differ. Under Lion, a last bit can turn the
/// step of a single value round.
const SHARE_OF_LARGEST: f64 = 1.0 / 4.0;

/// For so many exchanges, the gap is also held against how far the weights have come. Different
/// optimizers show there, however low the rate is.
const EARLY_EXCHANGES: u64 = 64;
/// The share of that way by which replicas may part.
const SHARE_OF_MOVEMENT: f64 = 1.0 / 8.0;
/// The units in the last place by which each step may round a weight.
const ROUNDINGS_PER_STEP: f64 = 8.0;

/// A gap of this share of the norm is worth the bytes of an exact comparison.
const NOTABLE_GAP: f64 = 1.0 / 4096.0;

/// Evenly spaced values of one parameter.
pub(super) type Sample = Vec<f64>;

/// An odd step does not stay in one column of a matrix of even width.
fn sample_step(len: usize) -> usize {
    len.div_ceil(SAMPLE_LEN) | 1
}

/// It waits for the device once.
pub(super) fn samples(weights: &Flat) -> Result<Vec<Option<Sample>>> {
    if weights.iter().all(Option::is_none) {
        return Ok(vec![None; weights.len()]);
    }
    let thin = |weights: &Tensor<1>| {
        let step = sample_step(weights.dims()[0]) as isize;
        weights.clone().slice([Slice::new(0, None, step)])
    };
    let samples = weights.iter().flatten().map(thin);
    let samples = download_all(samples.fold(Transaction::default(), Transaction::register))?;
    let mut samples = samples.iter().map(|data| data.iter().collect());
    let sample_of = |weights: &Option<_>| weights.as_ref().and_then(|_| samples.next());
    Ok(weights.iter().map(sample_of).collect())
}

/// The size of a list of values.
#[derive(Default)]
struct Size {
    squares: f64,
    count: f64,
    largest: f64,
}

impl Size {
    fn add(&mut self, magnitude: f64) {
        self.squares += magnitude * magnitude;
        self.count += 1.0;
        self.largest = self.largest.max(magnitude);
    }

    /// The root mean square, which is alike for a tensor and for its sample.
    fn typical(&self) -> f64 {
        (self.squares / self.count.max(1.0)).sqrt()
    }
}

/// The sizes of the differences in `pairs`, and of their larger values. A mask's infinities count
/// only where they differ.
fn compare(pairs: impl Iterator<Item = (f64, f64)>) -> (Size, Size) {
    let (mut gap, mut size) = (Size::default(), Size::default());
    for (one, other) in pairs {
        if one.is_finite() && other.is_finite() {
            gap.add((one - other).abs());
            size.add(one.abs().max(other.abs()));
        } else if one != other && !(one.is_nan() && other.is_nan()) {
            gap.add(f64::INFINITY);
        }
    }
    (gap, size)
}

/// Whether two samples of `parameter` are so far apart that the whole tensors should be compared.
pub(super) fn is_notable(parameter: &Parameter, samples: [&[f32]; 2]) -> bool {
    let [one, other] = samples.map(|sample| sample.iter().copied().map(f64::from));
    let (gap, size) = compare(one.zip(other));
    let epsilon = FloatDType::from(parameter.dtype).finfo().epsilon;
    gap.typical() > NOTABLE_GAP.max(epsilon) * size.typical()
}

/// Whether rounding can explain the gap between this rank's bytes of `parameter` and another's, after
/// so many `exchanges` from `start`.
pub(super) fn is_rounding(
    parameter: &Parameter,
    [own, other]: [&[u8]; 2],
    start: Option<&Sample>,
    exchanges: u64,
) -> bool {
    let (precision, float) = (
        parameter.precision(),
        FloatDType::from(parameter.dtype).finfo(),
    );
    // A GPU may flush the smallest floats to zero.
    let is_within = |gap: f64, most: f64| gap <= most + float.min_positive;
    let sample = |bytes| {
        precision
            .values(bytes)
            .step_by(sample_step(parameter.len()))
    };

    // A tensor that starts at zero is no larger than its first few steps, so those count too.
    let mut movement = 0.0;
    if let Some(start) = start.filter(|_| exchanges <= EARLY_EXCHANGES) {
        movement = compare(sample(own).zip(start.iter().copied())).0.typical();
        let (gap, size) = compare(sample(own).zip(sample(other)));
        let rounding = ROUNDINGS_PER_STEP * EARLY_EXCHANGES as f64 * float.epsilon;
        if !is_within(
            gap.typical(),
            SHARE_OF_MOVEMENT * movement + rounding * size.typical(),
        ) {
            return false;
        }
    }
    let (gap, size) = compare(precision.values(own).zip(precision.values(other)));
    let share = match parameter.dtype.size() {
        2 => SHARE_OF_HALF_NORM,
        _ => SHARE_OF_NORM,
    };
    gap.largest.is_finite()
        && is_within(
            gap.typical(),
            share * size.typical() + SHARE_OF_MOVEMENT * movement,
        )
        && is_within(
            gap.largest,
            SHARE_OF_LARGEST * size.largest + 2.0 * movement,
        )
}
