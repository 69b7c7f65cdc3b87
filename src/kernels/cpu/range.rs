//! Finds a column's bounds. The order of operations is CNTK's, which fixes the low bits.

use fearless_simd::prelude::*;

use super::prefetch::prefetch;
use super::vector::{Floats, Real, load_partial, mask_words, store_partial};
use crate::layout::{RecordFormat, Statistic};

/// The numbers that a [`Statistic`] names. Counts are floats, exact within one tile.
pub(super) type Summary<T> = [T; 4];

/// The first pass over a column turns each value into `scale * value + addend`.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a, T> {
    pub addend: &'a [T],
    pub scale: T,
}

impl<T: Real> Input<'_, T> {
    #[inline(always)]
    pub fn part(self, start: usize, len: usize) -> Self {
        let addend = &self.addend[start..][..len];
        Self { addend, ..self }
    }
}

/// Applies `input` to `values` and summarises the sums. The split statistics divide at `threshold`.
#[inline(always)]
pub(super) fn summarize<S: Simd, T: Real>(
    simd: S,
    input: Option<Input<T>>,
    values: &mut [T],
    statistic: Statistic,
    threshold: T,
) -> Summary<T> {
    let zero = T::zero();
    let is_one_bit = !matches!(statistic, Statistic::Extremes | Statistic::Squares);
    match statistic {
        Statistic::Sum => {
            let [sum] = fold(
                simd,
                input,
                values,
                is_one_bit,
                [zero],
                #[inline(always)]
                |[sum], v| [sum + v],
            );
            [sum.reduce_sum(), zero, zero, zero]
        }
        Statistic::Squares => {
            let [sum] = fold(
                simd,
                input,
                values,
                is_one_bit,
                [zero],
                #[inline(always)]
                |[sum], v| [sum + v * v],
            );
            [sum.reduce_sum(), zero, zero, zero]
        }
        Statistic::SplitAtZero | Statistic::SplitAtMean => {
            let ones = Floats::<T, S>::splat(simd, T::one());
            let [low, high, lows] = fold(
                simd,
                input,
                values,
                is_one_bit,
                [zero; 3],
                #[inline(always)]
                |[low, high, lows], v| {
                    let is_low = mask_words::<S, T>(v.simd_lt(threshold));
                    [
                        low + Floats::<T, S>::from_bits(is_low & v.to_bits()),
                        high + Floats::<T, S>::from_bits(!is_low & v.to_bits()),
                        lows + Floats::<T, S>::from_bits(is_low & ones.to_bits()),
                    ]
                },
            );
            let lows = lows.reduce_sum();
            let highs = T::of(values.len() as f64) - lows;
            [low.reduce_sum(), high.reduce_sum(), lows, highs]
        }
        Statistic::Extremes => {
            let start = [T::infinity(), T::neg_infinity(), zero];
            let [min, max, poison] = fold(
                simd,
                input,
                values,
                is_one_bit,
                start,
                #[inline(always)]
                |[min, max, poison], v| [min.min(v), max.max(v), poison + v * zero],
            );
            [
                min.reduce_min(),
                max.reduce_max(),
                poison.reduce_sum(),
                zero,
            ]
        }
    }
}

#[inline(always)]
fn fold<S: Simd, T: Real, const N: usize>(
    simd: S,
    input: Option<Input<T>>,
    values: &mut [T],
    fetches_residual: bool,
    start: [T; N],
    step: impl Fn([Floats<T, S>; N], Floats<T, S>) -> [Floats<T, S>; N],
) -> [Floats<T, S>; N] {
    let lanes = Floats::<T, S>::LEN;
    let mut state = [Floats::<T, S>::splat(simd, T::zero()); N];
    for index in 0..N {
        state[index] = Floats::<T, S>::splat(simd, start[index]);
    }

    let whole = values.len() / lanes * lanes;
    let (body, tail) = values.split_at_mut(whole);
    if let Some(Input { addend, scale }) = input {
        for (sums, added) in body.chunks_exact_mut(lanes).zip(addend.chunks_exact(lanes)) {
            prefetch(added.as_ptr().wrapping_add(addend.len()));
            if fetches_residual {
                prefetch(sums.as_ptr().wrapping_add(addend.len()));
            }
            let scaled = Floats::<T, S>::from_slice(simd, sums) * scale;
            let sum = Floats::<T, S>::from_slice(simd, added) + scaled;
            sum.store_slice(sums);
            state = step(state, sum);
        }
    } else {
        for values in body.chunks_exact(lanes) {
            state = step(state, Floats::<T, S>::from_slice(simd, values));
        }
    }

    if !tail.is_empty() {
        let mut last: Floats<T, S> = load_partial(simd, tail);
        if let Some(Input { addend, scale }) = input {
            last = last * scale + load_partial::<S, Floats<T, S>>(simd, &addend[whole..]);
            store_partial(last, tail);
        }
        let live = <Floats<T, S> as SimdBase<S>>::Mask::from_bitmask(simd, (1 << tail.len()) - 1);
        let stepped = step(state, last);
        for index in 0..N {
            state[index] = live.select(stepped[index], state[index]);
        }
    }
    state
}

/// The summary of two stretches together.
pub(super) fn merge<T: Real>(statistic: Statistic, a: Summary<T>, b: Summary<T>) -> Summary<T> {
    match statistic {
        Statistic::Extremes => [a[0].min(b[0]), a[1].max(b[1]), a[2] + b[2], a[3]],
        _ => std::array::from_fn(|index| a[index] + b[index]),
    }
}

/// The lower and upper bound of a column of `len` values.
///
/// `pass(is_first, statistic, threshold)` summarises the whole column.
#[inline(always)]
pub(super) fn bounds<T: Real>(
    len: usize,
    statistic: Statistic,
    format: RecordFormat,
    mut pass: impl FnMut(bool, Statistic, T) -> Summary<T>,
) -> (T, T) {
    let (len, zero, half, two) = (T::of(len as f64), T::zero(), T::of(0.5), T::of(2.0));
    match statistic {
        Statistic::SplitAtZero => {
            let [low, high, lows, highs] = pass(true, Statistic::SplitAtZero, zero);
            let (low, high) = (low / lows.max(T::one()), high / highs.max(T::one()));
            let centre = half * (low + high);
            let reach = two * (high - centre);
            (centre - reach, centre + reach)
        }
        Statistic::Sum | Statistic::SplitAtMean => {
            let mean = pass(true, Statistic::Sum, zero)[0] / len;
            let [low, high, lows, highs] = pass(false, Statistic::SplitAtMean, mean);
            let reach = two * (((lows * mean - low) + (high - highs * mean)) / len);
            (mean - reach, mean + reach)
        }
        Statistic::Squares => {
            let reach = T::of(4.0) * (pass(true, Statistic::Squares, zero)[0] / len).sqrt();
            (zero - reach, reach)
        }
        Statistic::Extremes => {
            // Levels are cell centres, so half a cell down puts the outer two on the extremes.
            let [min, max, poison, _] = pass(true, Statistic::Extremes, zero);
            let shift = half * ((max - min) / T::of(format.cells() as f64)) + poison;
            // Adding zero turns -0 to +0; instruction sets disagree on which is the minimum.
            (min - shift + zero, max - shift + zero)
        }
    }
}
