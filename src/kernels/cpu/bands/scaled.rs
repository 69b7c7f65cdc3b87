//! Encodes several bits. A row's scale is its mean magnitude, and a column's factor comes from its largest
//! value in units of those.

use fearless_simd::prelude::*;

use super::scales::{code_of_factor, code_of_scale, factor_of};
use super::tile::{MOST_VECTORS, TILE_WIDTH, Tile};
use crate::kernels::cpu::bf16::value_of;
use crate::kernels::cpu::vector::{Floats, Real, low_bits};
use crate::layout::BandFormat;

#[inline(always)]
pub(super) fn encode<S: Simd, T: Real>(simd: S, mut tile: Tile<T>) {
    let (bits, lanes) = (tile.format.bits, Floats::<T, S>::LEN);
    let zero = Floats::<T, S>::splat(simd, T::zero());
    let (mut scales, mut per_units) = (
        [T::zero(); BandFormat::GROUP_ROWS],
        [T::zero(); BandFormat::GROUP_ROWS],
    );
    for (row, sum) in scales[..tile.rows].iter_mut().enumerate() {
        let mut sums = zero;
        tile.load(
            simd,
            row,
            #[inline(always)]
            |_, values| sums += values.abs(),
        );
        *sum = sums.reduce_sum();
    }
    for ((scale, per_unit), code) in scales[..tile.rows]
        .iter_mut()
        .zip(&mut per_units)
        .zip(&mut *tile.scales)
    {
        let sum: f32 = scale.as_();
        *code = code_of_scale(sum / tile.columns as f32, bits);
        (*scale, *per_unit) = (value_of(*code), inverse(value_of(*code)));
    }

    let mut peaks = [zero; MOST_VECTORS];
    for (row, &per_unit) in per_units[..tile.rows].iter().enumerate() {
        for (peaks, values) in peaks.iter_mut().zip(tile.row(row).chunks_exact(lanes)) {
            *peaks = (Floats::<T, S>::from_slice(simd, values).abs() * per_unit).max(*peaks);
        }
    }
    let (mut factors, mut inverses) = ([T::zero(); TILE_WIDTH], [T::zero(); TILE_WIDTH]);
    for (peaks, factors) in peaks.iter().zip(factors.chunks_exact_mut(lanes)) {
        peaks.store_slice(factors);
    }
    let (reach, lean) = (
        BandFormat::reach(bits),
        T::of(BandFormat::lean(bits).into()),
    );
    for ((factor, own), code) in factors
        .iter_mut()
        .zip(&mut inverses)
        .zip(&mut *tile.factors)
    {
        *code = code_of_factor(factor.as_() / reach);
        *factor = factor_of(*code);
        *own = inverse(*factor) * lean;
    }

    // Adding this rounds a small number, and leaves it in the low bits in two's complement.
    let (whole, mask) = (T::WHOLE * T::of(1.5), low_bits::<T>(bits as u32));
    tile.round(
        simd,
        #[inline(always)]
        |_, row| (scales[row], per_units[row]),
        #[inline(always)]
        |(scale, per_unit), first, values| {
            let factors = Floats::<T, S>::from_slice(simd, &factors[first..][..lanes]);
            let inverses = Floats::<T, S>::from_slice(simd, &inverses[first..][..lanes]);
            // A factor is within a sixteenth of what it rounds, so no code is over the top one.
            let rounded = values * per_unit * inverses + whole;
            // The product is exact, so the bits are the same whether or not the CPU fuses it.
            let left = (rounded - whole).mul_add(factors * -scale, values);
            (left, rounded.to_bits() & mask)
        },
    );
}

/// Whatever has a size of zero gets a code of zero.
#[inline(always)]
fn inverse<T: Real>(size: T) -> T {
    if size > T::zero() {
        size.recip()
    } else {
        T::zero()
    }
}
