//! Summarises values, and turns a column's summary into its bounds.

use cubecl::prelude::*;

use super::cube_shape::{CubeShape, exchange};
use super::floats::{is_finite, magnitudes_of, nan};
use super::levels::{Codes, cells};
use super::tiles::{Role, Share, place_of};
use crate::layout::Statistic;

/// The bit patterns of two floats that a [`Statistic`] names, the count of values below the
/// threshold, and the largest magnitude.
pub(super) type Summary<W> = Vector<W, Const<SUMMARY_WORDS>>;
pub(super) const SUMMARY_WORDS: usize = 4;

#[cube]
fn summary_of<F: Float, W: Int>(first: F, second: F, lows: W, largest: W) -> Summary<W> {
    let mut summary = Vector::new(W::reinterpret(first));
    summary.insert(1usize, W::reinterpret(second));
    summary.insert(2usize, lows);
    summary.insert(3usize, largest);
    summary
}

#[cube]
fn floats_of<F: Float, W: Int>(summary: Summary<W>) -> (F, F) {
    (
        F::reinterpret(summary.extract(0usize)),
        F::reinterpret(summary.extract(1usize)),
    )
}

#[cube]
pub(super) fn empty_summary<F: Float, W: Int>(#[comptime] statistic: Statistic) -> Summary<W> {
    if comptime!(statistic == Statistic::Extremes) {
        summary_of::<F, W>(F::max_value(), F::min_value(), W::new(0), W::new(0))
    } else {
        Vector::new(W::new(0))
    }
}

/// The summary of a unit's own `values`.
#[cube]
pub(super) fn summarize<F: Float, W: Int, N: Size>(
    values: &Array<Vector<F, N>>,
    role: &Role,
    threshold: F,
    #[comptime] statistic: Statistic,
    #[comptime] share: Share,
) -> Summary<W> {
    let zero = Vector::<F, N>::new(F::new(0.0f32));
    let (first, second) = floats_of::<F, W>(empty_summary::<F, W>(statistic));
    let mut first = Vector::<F, N>::new(first);
    let mut second = Vector::<F, N>::new(second);
    let mut lows = Vector::<W, N>::new(W::new(0));
    let mut largest = Vector::<W, N>::new(W::new(0));
    #[unroll]
    for turn in 0..comptime!(share.vectors()) {
        // A vector that is not live repeats the column's first, which matters only to sums.
        let (value, is_live) = (values[turn], place_of(role, turn, share).is_live);
        let counted = select(is_live, value, zero);
        largest = max(largest, magnitudes_of::<F, W, N>(value));
        if comptime!(statistic == Statistic::Sum) {
            first += counted;
        } else if comptime!(statistic == Statistic::Squares) {
            first += counted * counted;
        } else if comptime!(statistic == Statistic::Extremes) {
            first = min(first, value);
            second = max(second, value);
        } else {
            let is_low = counted.less_than(&select(is_live, Vector::new(threshold), zero));
            first += select_many(is_low, counted, zero);
            second += select_many(is_low, zero, counted);
            lows += Vector::<W, N>::cast_from(is_low);
        }
    }

    let mut summary = empty_summary::<F, W>(statistic);
    #[unroll]
    for lane in 0..N::value() {
        let own = summary_of::<F, W>(
            first.extract(lane),
            second.extract(lane),
            lows.extract(lane),
            largest.extract(lane),
        );
        summary = merge::<F, W>(summary, own, statistic);
    }
    summary
}

#[cube]
pub(super) fn merge<F: Float, W: Int>(
    a: Summary<W>,
    b: Summary<W>,
    #[comptime] statistic: Statistic,
) -> Summary<W> {
    let (a_first, a_second) = floats_of::<F, W>(a);
    let (b_first, b_second) = floats_of::<F, W>(b);
    let lows = a.extract(2usize) + b.extract(2usize);
    let largest = max(a.extract(3usize), b.extract(3usize));
    if comptime!(statistic == Statistic::Extremes) {
        summary_of::<F, W>(
            min(a_first, b_first),
            max(a_second, b_second),
            lows,
            largest,
        )
    } else {
        summary_of::<F, W>(a_first + b_first, a_second + b_second, lows, largest)
    }
}

/// The summary of a team of `2^team_bits` units, for each of them. All units of the cube must
/// call it.
#[cube]
pub(super) fn merge_team<F: Float, W: Int>(
    own: Summary<W>,
    team_bits: usize,
    #[comptime] statistic: Statistic,
    #[comptime] shape: CubeShape,
) -> Summary<W> {
    let mut summary = own;
    for round in 0..team_bits {
        let other = exchange::<Summary<W>>(summary, 1usize << round, shape);
        summary = merge::<F, W>(summary, other, statistic);
    }
    summary
}

/// Of a summary for [`Statistic::Sum`].
#[cube]
pub(super) fn mean_of<F: Float, W: Int>(summary: Summary<W>, len: usize) -> F {
    F::reinterpret(summary.extract(0usize)) / F::cast_from(len)
}

/// The bit patterns of a column's bounds, which are NaN if any value is not finite.
#[cube]
pub(super) fn bounds<F: Float, W: Int>(
    summary: Summary<W>,
    len: usize,
    mean: F,
    #[comptime] statistic: Statistic,
    #[comptime] codes: Codes,
) -> (W, W) {
    let (lower, upper) = finite_bounds::<F, W>(summary, len, mean, statistic, codes);
    let is_finite = is_finite::<F, W>(summary.extract(3usize));
    (
        select(is_finite, W::reinterpret(lower), nan::<W>()),
        select(is_finite, W::reinterpret(upper), nan::<W>()),
    )
}

/// The same formulas as on the CPU, in CNTK's order of operations.
#[cube]
fn finite_bounds<F: Float, W: Int>(
    summary: Summary<W>,
    len: usize,
    mean: F,
    #[comptime] statistic: Statistic,
    #[comptime] codes: Codes,
) -> (F, F) {
    let (half, one, two) = (F::new(0.5f32), F::new(1.0f32), F::new(2.0f32));
    let (first, second) = floats_of::<F, W>(summary);
    let lows = F::cast_from(summary.extract(2usize));
    let highs = F::cast_from(W::cast_from(len) - summary.extract(2usize));
    let len = F::cast_from(len);
    if comptime!(statistic == Statistic::SplitAtZero) {
        let (low, high) = (first / max(lows, one), second / max(highs, one));
        let centre = half * (low + high);
        let reach = two * (high - centre);
        (centre - reach, centre + reach)
    } else if comptime!(statistic == Statistic::SplitAtMean) {
        let deviation = (lows * mean - first) + (second - highs * mean);
        let reach = two * (deviation / len);
        (mean - reach, mean + reach)
    } else if comptime!(statistic == Statistic::Squares) {
        let reach = F::new(4.0f32) * (first / len).sqrt();
        (F::new(0.0f32) - reach, reach)
    } else {
        let shift = half * ((second - first) / cells::<F>(codes));
        (first - shift, second - shift)
    }
}
