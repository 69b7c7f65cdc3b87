//! Encodes and decodes [`SignFormat`].
//!
//! The first pass over a band adds the input and sums each column. The second fits each row's scales
//! and takes its signs, while the band is in the cache. Both follow the rows, as the memory does. The
//! loops over a row have no branches and no carried state, so the compiler vectorises them.

use std::ops::Range;

use fearless_simd::{Level, dispatch, prelude::*};

use super::bf16::{round_to_bf16, value_of};
use super::range::Input;
use super::tasks::{self, decoding_groups, encoding_groups};
use super::vector::{Real, dot};
use crate::layout::{Columns, SignFormat};

const TILE_WIDTH: usize = SignFormat::TILE_WIDTH;
const GROUP_ROWS: usize = SignFormat::GROUP_ROWS;
/// The tiles that are encoded together, so that even a very wide band is taken in parts that the cache holds.
const STRIP_TILES: usize = 8;

/// Encodes `scale * values + addend`, leaves the error in `values` and returns the records.
pub(crate) fn encode<T: Real>(
    level: Level,
    values: &mut [T],
    input: Input<T>,
    bands: &Columns,
    format: SignFormat,
) -> Vec<u32> {
    let mut records = vec![0; format.words(bands)];
    let words = |len| format.record_words(len);
    let groups = encoding_groups(bands, words, input.addend, values, &mut records);
    tasks::run(bands.values(), groups, |(len, addend, values, records)| {
        let records = records.chunks_exact_mut(words(len));
        let group = values.chunks_exact_mut(len).zip(addend.chunks_exact(len));
        for ((values, addend), record) in group.zip(records) {
            let input = Input { addend, ..input };
            for first in (0..format.tiles()).step_by(STRIP_TILES) {
                let tiles = first..format.tiles().min(first + STRIP_TILES);
                dispatch!(level, simd => encode_strip(simd, values, input, record, tiles, format));
            }
        }
    });
    records
}

#[inline(always)]
fn columns_of(tile: usize, format: SignFormat) -> Range<usize> {
    tile * TILE_WIDTH..format.width.min((tile + 1) * TILE_WIDTH)
}

#[inline(always)]
fn encode_strip<S: Simd, T: Real>(
    simd: S,
    band: &mut [T],
    input: Input<T>,
    record: &mut [u32],
    tiles: Range<usize>,
    format: SignFormat,
) {
    let (width, rows) = (format.width, band.len() / format.width);
    let columns = tiles.start * TILE_WIDTH..width.min(tiles.end * TILE_WIDTH);
    let mut factors = vec![T::zero(); columns.len()];
    for (row, addend) in band.chunks_exact_mut(width).zip(input.addend.chunks(width)) {
        let (row, addend) = (&mut row[columns.clone()], &addend[columns.clone()]);
        add_and_sum(row, input.scale, addend, &mut factors);
    }

    let codes: &mut [u8] = bytemuck::cast_slice_mut(&mut record[format.factors_at(rows)..]);
    let mut gains = [T::zero(); STRIP_TILES];
    let by_tile = factors
        .chunks_mut(TILE_WIDTH)
        .zip(codes[columns.clone()].chunks_mut(TILE_WIDTH));
    for ((factors, codes), gain) in by_tile.zip(&mut gains) {
        turn_sums_into_factors(simd, factors, codes);
        // The least-squares fit, times the gain. Factors that are not all zero have a mean of about 1.
        *gain = T::of(SignFormat::GAIN.into()) / weigh(simd, factors, factors).max(T::one());
    }

    let (signs, scales) = record.split_at_mut(format.scales_at(rows, tiles.start));
    let scales = bytemuck::cast_slice_mut::<u32, u16>(scales);
    for (index, row) in band.chunks_exact_mut(width).enumerate() {
        let row = &mut row[columns.clone()];
        let words = &mut signs[index / GROUP_ROWS * width..][columns.clone()];
        let mut row_scales = [T::zero(); STRIP_TILES];
        for (tile, (row, factors)) in row
            .chunks(TILE_WIDTH)
            .zip(factors.chunks(TILE_WIDTH))
            .enumerate()
        {
            let code = code_of_scale((weigh(simd, row, factors) * gains[tile]).as_());
            scales[tile * rows.next_multiple_of(2) + index] = code;
            row_scales[tile] = value_of(code);
        }
        let parts = row.chunks_mut(TILE_WIDTH).zip(words.chunks_mut(TILE_WIDTH));
        for (((row, words), factors), scale) in
            parts.zip(factors.chunks(TILE_WIDTH)).zip(row_scales)
        {
            take_signs(row, scale, factors, words, 1 << (index % GROUP_ROWS));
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
    let per_sum = T::of(sums.len() as f64) / total.max(T::of(SignFormat::MIN_SCALE.into()));
    for (sum, code) in sums.iter_mut().zip(codes) {
        let bits = f32::to_bits((*sum * per_sum).as_());
        let rounded = bits.wrapping_add(1 << (SignFormat::FACTOR_SHIFT - 1));
        let top = rounded >> SignFormat::FACTOR_SHIFT;
        *code = top.saturating_sub(SignFormat::FACTOR_BIAS).min(0xff) as u8;
        *sum = factor_of(*code);
    }
}

#[inline(always)]
fn factor_of<T: Real>(code: u8) -> T {
    let bits = (u32::from(code) + SignFormat::FACTOR_BIAS) << SignFormat::FACTOR_SHIFT;
    T::of(f32::from_bits(if code == 0 { 0 } else { bits }).into())
}

#[inline(always)]
fn code_of_scale(scale: f32) -> u16 {
    if scale >= SignFormat::MIN_SCALE {
        round_to_bf16(scale.min(SignFormat::MAX_SCALE))
    } else {
        0
    }
}

/// The sum of the magnitudes of `values`, each times its weight.
#[inline(always)]
fn weigh<S: Simd, T: Real>(simd: S, values: &[T], weights: &[T]) -> T {
    dot::<S, T, true>(simd, values, weights)
}

#[inline(always)]
fn take_signs<T: Real>(row: &mut [T], scale: T, factors: &[T], words: &mut [u32], bit: u32) {
    for ((value, &factor), word) in row.iter_mut().zip(factors).zip(words) {
        let (size, is_negative) = (scale * factor, *value < T::zero());
        *value -= if is_negative { -size } else { size };
        *word |= if is_negative { bit } else { 0 };
    }
}

/// Writes over `values` the sum of the payloads in `records`, added in order.
pub(crate) fn decode<T: Real>(
    level: Level,
    records: &[u32],
    values: &mut [T],
    bands: &Columns,
    format: SignFormat,
) {
    let words = |len| format.record_words(len);
    for (index, payload) in records.chunks_exact(format.words(bands)).enumerate() {
        let groups = decoding_groups(bands, words, payload, values);
        tasks::run(bands.values(), groups, |(len, records, values)| {
            let records = records.chunks_exact(words(len));
            for (record, band) in records.zip(values.chunks_exact_mut(len)) {
                dispatch!(level, _simd => decode_band(record, band, index == 0, format));
            }
        });
    }
}

#[inline(always)]
fn decode_band<T: Real>(record: &[u32], band: &mut [T], is_first: bool, format: SignFormat) {
    let (width, rows) = (format.width, band.len() / format.width);
    let codes: &[u8] = bytemuck::cast_slice(&record[format.factors_at(rows)..]);
    let mut factors = vec![T::zero(); width];
    for (factor, &code) in factors.iter_mut().zip(codes) {
        *factor = factor_of(code);
    }
    for (index, row) in band.chunks_exact_mut(width).enumerate() {
        let words = &record[index / GROUP_ROWS * width..][..width];
        let bit = 1 << (index % GROUP_ROWS);
        for tile in 0..format.tiles() {
            let scales: &[u16] = bytemuck::cast_slice(&record[format.scales_at(rows, tile)..]);
            let (columns, scale) = (columns_of(tile, format), value_of::<T>(scales[index]));
            let sizes = factors[columns.clone()].iter().zip(&words[columns.clone()]);
            for (value, (&factor, &word)) in row[columns].iter_mut().zip(sizes) {
                let (size, sum) = (scale * factor, if is_first { T::zero() } else { *value });
                *value = sum + if word & bit != 0 { -size } else { size };
            }
        }
    }
}
