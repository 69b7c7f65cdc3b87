//! Turns the weights of output channels into blocks of codes, and back.

use fearless_simd::{Level, dispatch, f32x16, i32x16, prelude::*, u32x16};

use super::portable::levels_of;
use super::rotated::{Normalised, Values, load, rotate, split_terms, words_of};
use super::tile::{Weights, scale_of};
use crate::kernels::cpu::panels::{LANES, flipped_bits};
use crate::kernels::cpu::tasks::{self, TASK_LEN};
use crate::layout::{BlockCodes, Blocks, Width};

/// Takes a row of weights for each channel. Returns their rows of codes, and of scales.
pub(crate) fn encode(level: Level, rows: &[f32], terms: &[u32], format: Blocks) -> [Vec<i32>; 2] {
    let (channels, group) = (rows.len() / format.len, TASK_LEN.div_ceil(format.len));
    let mut codes = vec![0; channels * format.code_words()];
    let mut scales = vec![0; channels * format.scale_words()];
    let outputs = codes
        .chunks_mut(group * format.code_words())
        .zip(scales.chunks_mut(group * format.scale_words()));
    let parts = rows.chunks(group * format.len).zip(outputs);
    tasks::run(rows.len(), parts, |(rows, (codes, scales))| {
        let outputs = codes
            .chunks_mut(format.code_words())
            .zip(scales.chunks_mut(format.scale_words()));
        for (row, outputs) in rows.chunks(format.len).zip(outputs) {
            dispatch!(level, simd => encode_row(simd, row, terms, format.codes, outputs));
        }
    });
    [codes, scales]
}

#[inline(always)]
fn encode_row<S: Simd>(
    simd: S,
    row: &[f32],
    terms: &[u32],
    codes: BlockCodes,
    (words, scales): (&mut [i32], &mut [i32]),
) {
    let parts = row.chunks(Blocks::LEN).zip(terms.chunks(Blocks::LEN));
    let outputs = words.chunks_mut(codes.block_words()).enumerate();
    for ((values, terms), (index, words)) in parts.zip(outputs) {
        let mut values: Values<S> = load(simd, values);
        for (values, terms) in values.iter_mut().zip(load::<S, u32x16<S>>(simd, terms)) {
            let [means, factors] = split_terms(terms);
            let is_normal = factors.abs().simd_ge(f32::MIN_POSITIVE);
            let divided = (*values - means) / factors;
            // Where the factor is zero, so is the value, unless it is NaN.
            *values = is_normal.select(divided, *values * 0.0) * (Blocks::LEN as f32).recip();
        }
        let block = Normalised::new::<false>(rotate(values));
        let scale = match codes {
            BlockCodes::Int8 => {
                let scale = to_bf16(block.int8_scale(Blocks::WEIGHT_NORM), 0xffff);
                words_of(block.int8_codes(scale)).store_slice(words);
                scale
            }
            BlockCodes::Int4 => {
                let scale = to_bf16(int4_scale(block.values), 0x8000);
                let (low, high) = words_of(int4_codes(block.values, scale)).split();
                (low | high << 4).store_slice(words);
                scale
            }
        };
        scales[index / 2] |= ((scale * block.unit).to_bits() >> 16 << (index % 2 * 16)) as i32;
    }
}

/// A `carry` of 0xffff rounds away from zero, and 0x8000 to nearest.
#[inline(always)]
fn to_bf16(value: f32, carry: u32) -> f32 {
    f32::from_bits(value.to_bits().wrapping_add(carry) & 0xffff_0000)
}

/// The scale with the least squared error: each trial picks the levels, and least squares the scale.
#[inline(always)]
fn int4_scale<S: Simd>(values: Values<S>) -> f32 {
    let [a, b, c, d] = values;
    let squares = (a * a + b * b + c * c + d * d).reduce_sum();
    let deviation = (squares / Blocks::LEN as f32).sqrt().max(f32::EPSILON);
    let (mut best_gain, mut best_scale) = (0.0, 0.0);
    for trial in 0..2 * Blocks::TRIALS {
        let size = Blocks::FIRST_TRIAL + Blocks::TRIAL_STEP * (trial / 2) as f32;
        let factor = Blocks::LEVEL_DEVIATION / (deviation * [size, -size][trial % 2]);
        let [mut products, mut squares] = [f32x16::splat(a.simd, 0.0); 2];
        for values in values {
            let levels = nearest(values * factor, &Blocks::LEVELS);
            products += levels * values;
            squares += levels * levels;
        }
        let product = products.reduce_sum();
        let scale = product / squares.reduce_sum();
        if product * scale > best_gain {
            (best_gain, best_scale) = (product * scale, scale);
        }
    }
    best_scale
}

#[inline(always)]
fn int4_codes<S: Simd>([a, b, c, d]: Values<S>, scale: f32) -> [i32x16<S>; 4] {
    const INDICES: [i8; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
    let factor = scale.recip();
    [
        nearest(a * factor, &INDICES).to_int(),
        nearest(b * factor, &INDICES).to_int(),
        nearest(c * factor, &INDICES).to_int(),
        nearest(d * factor, &INDICES).to_int(),
    ]
}

/// The entry of `table` that belongs to each value's nearest level.
#[inline(always)]
fn nearest<S: Simd>(values: f32x16<S>, table: &[i8; 16]) -> f32x16<S> {
    let mut entries = f32x16::splat(values.simd, table[0].into());
    for (index, &entry) in table.iter().enumerate().skip(1) {
        let entry = f32x16::splat(values.simd, entry.into());
        entries = values
            .simd_gt(Blocks::threshold(index))
            .select(entry, entries);
    }
    entries
}

/// A row of weights for each of `channels`, which must all exist.
pub(crate) fn decode(level: Level, weights: &Weights, channels: &[i32]) -> Vec<f32> {
    let len = weights.format.len;
    let (mut rows, group) = (vec![0.0; channels.len() * len], TASK_LEN.div_ceil(len));
    let parts = rows.chunks_mut(group * len).zip(channels.chunks(group));
    tasks::run(channels.len() * len, parts, |(rows, channels)| {
        for (row, &channel) in rows.chunks_mut(len).zip(channels) {
            dispatch!(level, simd => decode_row(simd, weights, channel as usize, row));
        }
    });
    rows
}

#[inline(always)]
fn decode_row<S: Simd>(simd: S, weights: &Weights, channel: usize, row: &mut [f32]) {
    let (panel, lane, codes) = (channel / LANES, channel % LANES, weights.format.codes);
    let blocks = weights.panel(panel).chunks(codes.block_words());
    let parts = row
        .chunks_mut(Blocks::LEN)
        .zip(weights.terms.chunks(Blocks::LEN));
    for (index, (steps, (row, terms))) in blocks.zip(parts).enumerate() {
        let mut words = i32x16::from_fn(simd, |step| steps[step % steps.len()][lane]);
        if codes == BlockCodes::Int4 {
            let (low, high) = words.split();
            words = levels_of(low.combine(high >> 4));
        }
        let words = words ^ flipped_bits(Width::I8);
        let values = rotate([
            (words << 24 >> 24u32).to_float(),
            (words << 16 >> 24u32).to_float(),
            (words << 8 >> 24u32).to_float(),
            (words >> 24u32).to_float(),
        ]);
        let scale = scale_of(weights.panel_scales(panel)[index / 2][lane], index);
        let terms: [u32x16<S>; 4] = load(simd, terms);
        for ((part, values), terms) in row.chunks_mut(LANES).zip(values).zip(terms) {
            let [means, factors] = split_terms(terms);
            let values = values * scale * factors + means;
            part.copy_from_slice(&values.as_slice()[..part.len()]);
        }
    }
}
