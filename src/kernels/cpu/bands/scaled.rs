//! Encodes several bits. The first pass finds each row's mean magnitude, and each column's largest value
//! in units of those. The second rounds.

use fearless_simd::prelude::*;

use super::strip::{
    MOST_TILES, Strip, TILE_WIDTH, aligned_zeros, code_of_factor, code_of_scale, factor_of,
};
use crate::kernels::cpu::bf16::value_of;
use crate::kernels::cpu::range::Input;
use crate::kernels::cpu::vector::{Floats, MAX_LANES, Real, load_partial, low_bits, store_partial};
use crate::layout::BandFormat;

#[inline(always)]
pub(super) fn encode<S: Simd, T: Real>(
    simd: S,
    strip: &Strip,
    band: &mut [T],
    input: Input<T>,
    record: &mut [u32],
) {
    let (record, BandFormat { width, bits, .. }) = (strip.split(record), strip.format);
    let (len, buffer) = (strip.columns.len(), &mut Vec::new());
    let padded = len.next_multiple_of(MAX_LANES);
    let (factors, inverses) = aligned_zeros(buffer, 2 * padded).split_at_mut(padded);
    let mut scales = [[[T::zero(); 2]; MOST_TILES]; BandFormat::GROUP_ROWS];
    for (row, scales) in scales[..strip.rows].iter_mut().enumerate() {
        let place = strip.place_of(row, band.len());
        let (addend, values) = (&input.addend[place.clone()], &mut band[place]);
        for (tile, (values, addend)) in values
            .chunks_mut(TILE_WIDTH)
            .zip(addend.chunks(TILE_WIDTH))
            .enumerate()
        {
            let sum: f32 = add_and_sum(simd, values, input.scale, addend).as_();
            let code = code_of_scale(sum / TILE_WIDTH.min(len - tile * TILE_WIDTH) as f32, bits);
            record.scales[tile * record.stride + row] = code;
            scales[tile] = [value_of(code), inverse(value_of(code))];
        }
        // In a loop of its own, this does not wait for the sums.
        let tiles = values
            .chunks(TILE_WIDTH)
            .zip(factors.chunks_mut(TILE_WIDTH));
        for ((values, peaks), [_, per_unit]) in tiles.zip(scales) {
            raise(simd, peaks, values, *per_unit);
        }
    }

    let (reach, lean) = (
        BandFormat::reach(bits),
        T::of(BandFormat::lean(bits).into()),
    );
    for ((factor, own), code) in factors.iter_mut().zip(&mut *inverses).zip(record.factors) {
        *code = code_of_factor(factor.as_() / reach);
        *factor = factor_of(*code);
        *own = inverse(*factor) * lean;
    }

    // Adding this rounds a small number, and leaves it in the low bits in two's complement.
    let (whole, mask) = (T::WHOLE * T::of(1.5), low_bits::<T>(bits as u32));
    for (row, scales) in scales[..strip.rows].iter().enumerate() {
        let (place, shift) = (strip.place_of(row, band.len()), row * bits % 32);
        let (addend, values) = (&input.addend[place.clone()], &mut band[place]);
        let words = &mut record.codes[row * bits / 32 * width + strip.columns.start..];
        // Now and then three bits lie in two words. They then start in the second, which is still empty.
        let (spills, count) = (shift + bits > 32, values.len());
        let (own, own_shift) = if spills {
            (&mut words[width..], 0)
        } else {
            (&mut *words, shift as u32)
        };
        for (tile, (values, &[scale, per_unit])) in
            values.chunks_mut(TILE_WIDTH).zip(scales).enumerate()
        {
            let first = tile * TILE_WIDTH;
            let columns = [&factors[first..], &inverses[first..]];
            strip.round_row(
                simd,
                (values, &addend[first..]),
                columns,
                &mut own[first..],
                #[inline(always)]
                |values: Floats<T, S>, [factors, inverses]| {
                    // A factor is within a sixteenth of what it rounds, so no code is over the top one.
                    let rounded = values * per_unit * inverses + whole;
                    // The product is exact, so the bits are the same whether or not the CPU fuses it.
                    let left = (rounded - whole).mul_add(factors * -scale, values);
                    (left, (rounded.to_bits() & mask) << own_shift)
                },
            );
        }
        if spills {
            let (low, high) = words.split_at_mut(width);
            for (low, high) in low.iter_mut().zip(&mut high[..count]) {
                (*low, *high) = (*low | *high << shift, *high >> (32 - shift));
            }
        }
    }
}

/// Returns the sum of the new magnitudes.
#[inline(always)]
fn add_and_sum<S: Simd, T: Real>(simd: S, values: &mut [T], scale: T, addend: &[T]) -> T {
    let lanes = Floats::<T, S>::LEN;
    let (body, tail) = values.split_at_mut(values.len() / lanes * lanes);
    let mut sums = Floats::<T, S>::splat(simd, T::zero());
    for (values, added) in body.chunks_exact_mut(lanes).zip(addend.chunks_exact(lanes)) {
        let new = Floats::<T, S>::from_slice(simd, values) * scale
            + Floats::<T, S>::from_slice(simd, added);
        new.store_slice(values);
        sums += new.abs();
    }
    if !tail.is_empty() {
        let added: Floats<T, S> = load_partial(simd, &addend[body.len()..]);
        let new = load_partial::<S, Floats<T, S>>(simd, tail) * scale + added;
        store_partial(new, tail);
        sums += new.abs();
    }
    sums.reduce_sum()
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

/// `peaks` is padded to whole vectors.
#[inline(always)]
fn raise<S: Simd, T: Real>(simd: S, peaks: &mut [T], values: &[T], per_unit: T) {
    let lanes = Floats::<T, S>::LEN;
    let (vectors, (peaks, last)) = (
        values.chunks_exact(lanes),
        peaks.split_at_mut(values.len() / lanes * lanes),
    );
    if !vectors.remainder().is_empty() {
        let sizes = load_partial::<S, Floats<T, S>>(simd, vectors.remainder()).abs() * per_unit;
        sizes
            .max(Floats::<T, S>::from_slice(simd, &last[..lanes]))
            .store_slice(&mut last[..lanes]);
    }
    for (peaks, values) in peaks.chunks_exact_mut(lanes).zip(vectors) {
        let sizes = Floats::<T, S>::from_slice(simd, values).abs() * per_unit;
        sizes
            .max(Floats::<T, S>::from_slice(simd, peaks))
            .store_slice(peaks);
    }
}
