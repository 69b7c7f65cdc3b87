//! Decodes a band row by row.

use fearless_simd::{Level, dispatch};

use super::scales::factor_of;
use super::tile::TILE_WIDTH;
use crate::kernels::cpu::bf16::value_of;
use crate::kernels::cpu::tasks::{self, decoding_groups};
use crate::kernels::cpu::vector::Real;
use crate::layout::{BandFormat, Columns};

/// Writes over `values` the sum of the payloads in `records`, added in order.
pub(crate) fn decode<T: Real>(
    level: Level,
    records: &[u32],
    values: &mut [T],
    bands: &Columns,
    format: BandFormat,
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
fn decode_band<T: Real>(record: &[u32], band: &mut [T], is_first: bool, format: BandFormat) {
    let (BandFormat { width, bits, .. }, rows) = (format, format.rows(band.len()));
    let codes: &[u8] = bytemuck::cast_slice(&record[format.factors_at(rows)..]);
    let mut factors = vec![T::zero(); width];
    for (factor, &code) in factors.iter_mut().zip(codes) {
        *factor = factor_of(code);
    }
    for (row, values) in band.chunks_mut(width).enumerate() {
        let (words, shift) = (&record[row * bits / 32 * width..], row * bits % 32);
        for (tile, values) in values.chunks_mut(TILE_WIDTH).enumerate() {
            let scales: &[u16] = bytemuck::cast_slice(&record[format.scales_at(rows, tile)..]);
            let (scale, first) = (value_of::<T>(scales[row]), tile * TILE_WIDTH);
            let (factors, words) = (&factors[first..], &words[first..]);
            // The code is in the high bits, from where a shift extends its sign.
            let signed = |high: u32| T::of(((high as i32 >> (32 - bits)) as f32).into());
            if bits == 1 {
                let sign = |&word: &u32| {
                    if word >> shift & 1 == 1 {
                        -T::one()
                    } else {
                        T::one()
                    }
                };
                add(values, is_first, scale, factors, words.iter().map(sign));
            } else if shift + bits <= 32 {
                let code = |&word: &u32| signed(word << (32 - bits - shift));
                add(values, is_first, scale, factors, words.iter().map(code));
            } else {
                let spilt = shift + bits - 32;
                let code =
                    |(&low, &high): (&u32, &u32)| signed(low >> spilt | high << (32 - spilt));
                add(
                    values,
                    is_first,
                    scale,
                    factors,
                    words.iter().zip(&words[width..]).map(code),
                );
            }
        }
    }
}

#[inline(always)]
fn add<T: Real>(
    values: &mut [T],
    is_first: bool,
    scale: T,
    factors: &[T],
    codes: impl Iterator<Item = T>,
) {
    for ((value, &factor), code) in values.iter_mut().zip(factors).zip(codes) {
        *value = if is_first { T::zero() } else { *value } + code * (scale * factor);
    }
}
