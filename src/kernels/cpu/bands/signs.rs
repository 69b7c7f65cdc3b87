//! Encodes signs. The first pass sums each column, and the second fits each row's scales.

use fearless_simd::prelude::*;

use super::scales::{code_of_factor, code_of_scale, factor_of};
use super::tile::{MOST_VECTORS, TILE_WIDTH, Tile};
use crate::kernels::cpu::bf16::value_of;
use crate::kernels::cpu::vector::{Floats, Real, dot, low_bits, mask_words};
use crate::layout::BandFormat;

#[inline(always)]
pub(super) fn encode<S: Simd, T: Real>(simd: S, mut tile: Tile<T>) {
    let (columns, lanes) = (tile.columns, Floats::<T, S>::LEN);
    let mut sums = [Floats::<T, S>::splat(simd, T::zero()); MOST_VECTORS];
    for row in 0..tile.rows {
        tile.load(
            simd,
            row,
            #[inline(always)]
            |index, values| sums[index] += values.abs(),
        );
    }
    let mut factors = [T::zero(); TILE_WIDTH];
    for (sums, factors) in sums.iter().zip(factors.chunks_exact_mut(lanes)) {
        sums.store_slice(factors);
    }
    turn_sums_into_factors(simd, &mut factors[..columns], tile.factors);
    // The least-squares fit, times the gain. Factors that are not all zero have a mean of about 1.
    let weights = &factors[..columns];
    let gain = T::of(BandFormat::GAIN.into()) / weigh(simd, weights, weights).max(T::one());

    tile.round(
        simd,
        #[inline(always)]
        |tile, row| {
            let fit = weigh(simd, &tile.row(row)[..columns], weights);
            tile.scales[row] = code_of_scale((fit * gain).as_(), 1);
            value_of::<T>(tile.scales[row])
        },
        #[inline(always)]
        |scale, first, values| {
            let sizes = Floats::<T, S>::from_slice(simd, &factors[first..][..lanes]) * scale;
            let is_negative = values.simd_lt(T::zero());
            (
                values - is_negative.select(-sizes, sizes),
                mask_words::<S, T>(is_negative) & low_bits::<T>(1),
            )
        },
    );
}

/// A column's factor is its sum over the mean sum, as its code rounds that.
#[inline(always)]
fn turn_sums_into_factors<S: Simd, T: Real>(simd: S, sums: &mut [T], codes: &mut [u8]) {
    let total = weigh(simd, sums, &[T::one(); TILE_WIDTH][..sums.len()]);
    let per_sum = T::of(sums.len() as f64) / total.max(T::of(BandFormat::MIN_SCALE.into()));
    for (sum, code) in sums.iter_mut().zip(codes) {
        *code = code_of_factor((*sum * per_sum).as_());
        *sum = factor_of(*code);
    }
}

/// The sum of the magnitudes of `values`, each times its weight.
#[inline(always)]
fn weigh<S: Simd, T: Real>(simd: S, values: &[T], weights: &[T]) -> T {
    dot::<S, T, true>(simd, values, weights)
}
