//! Encodes signs. The first pass sums each column, and the second fits each row's scales.

use fearless_simd::prelude::*;

use super::strip::{
    MOST_TILES, Strip, TILE_WIDTH, aligned_zeros, code_of_factor, code_of_scale, factor_of,
};
use crate::kernels::cpu::bf16::value_of;
use crate::kernels::cpu::range::Input;
use crate::kernels::cpu::vector::{Floats, Real, Word, dot, mask_words};
use crate::layout::BandFormat;

#[inline(always)]
pub(super) fn encode<S: Simd, T: Real>(
    simd: S,
    strip: &Strip,
    band: &mut [T],
    input: Input<T>,
    record: &mut [u32],
) {
    let (record, buffer) = (strip.split(record), &mut Vec::new());
    let factors = aligned_zeros(buffer, strip.columns.len());
    for row in 0..strip.rows {
        let place = strip.place_of(row, band.len());
        let addend = &input.addend[place.clone()];
        add_and_sum(&mut band[place], input.scale, addend, factors);
    }

    let mut gains = [T::zero(); MOST_TILES];
    let by_tile = (factors.chunks_mut(TILE_WIDTH)).zip(record.factors.chunks_mut(TILE_WIDTH));
    for ((factors, codes), gain) in by_tile.zip(&mut gains) {
        turn_sums_into_factors(simd, factors, codes);
        // The least-squares fit, times the gain. Factors that are not all zero have a mean of about 1.
        *gain = T::of(BandFormat::GAIN.into()) / weigh(simd, factors, factors).max(T::one());
    }

    for row in 0..strip.rows {
        let (place, mut scales) = (strip.place_of(row, band.len()), [T::zero(); MOST_TILES]);
        let (addend, values) = (&input.addend[place.clone()], &mut band[place]);
        for (tile, (values, factors)) in values
            .chunks(TILE_WIDTH)
            .zip(factors.chunks(TILE_WIDTH))
            .enumerate()
        {
            let code = code_of_scale((weigh(simd, values, factors) * gains[tile]).as_(), 1);
            (record.scales[tile * record.stride + row], scales[tile]) = (code, value_of(code));
        }
        let words = &mut record.codes[row / 32 * strip.format.width + strip.columns.start..];
        let bit: Word<T> = (1u32 << (row % 32)).into();
        for (tile, (values, scale)) in values.chunks_mut(TILE_WIDTH).zip(scales).enumerate() {
            let first = tile * TILE_WIDTH;
            strip.round_row(
                simd,
                (values, &addend[first..]),
                [&factors[first..]; 2],
                &mut words[first..],
                #[inline(always)]
                |values: Floats<T, S>, [factors, _]| {
                    let (sizes, is_negative) = (factors * scale, values.simd_lt(T::zero()));
                    (
                        values - is_negative.select(-sizes, sizes),
                        mask_words::<S, T>(is_negative) & bit,
                    )
                },
            );
        }
    }
}

#[inline(always)]
fn add_and_sum<T: Real>(row: &mut [T], scale: T, addend: &[T], sums: &mut [T]) {
    for ((value, &added), sum) in row.iter_mut().zip(addend).zip(sums) {
        *value = *value * scale + added;
        *sum += value.abs();
    }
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
