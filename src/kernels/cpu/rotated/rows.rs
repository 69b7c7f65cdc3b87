//! Rotates and rounds lines that lie in one piece, and decodes them.

use fearless_simd::{Level, dispatch, f32x16, prelude::*, u32x16};

use super::vectors::{
    Lanes, SIGNS, WHOLE, for_each_block, gain_of, int8_factor_and_scale, magnitudes, rotation_of,
};
use crate::kernels::cpu::hadamard::{mix_lanes, mix_vectors};
use crate::kernels::cpu::panels::{self, LANES, Panels, Step, flipped_bits};
use crate::kernels::cpu::prefetch::prefetch;
use crate::kernels::cpu::tasks::{self, TASK_LEN};
use crate::kernels::cpu::vector::load_partial;
use crate::layout::{WeightTerms, Width};

/// Rounded lines, as rows of words.
pub(crate) struct Rows {
    pub words: Vec<i32>,
    pub scales: Vec<f32>,
    /// Each row's product with the direction, if there was one.
    pub offsets: Vec<f32>,
}

/// Each row has a value for each of `factors`, and is multiplied by them.
pub(super) fn encode(
    level: Level,
    values: &[f32],
    factors: &[f32],
    direction: Option<&[f32]>,
) -> Rows {
    let (len, row_words) = (factors.len(), rotation_of(factors).row_words());
    let (count, group) = (values.len() / len, (TASK_LEN / 4).div_ceil(len));
    let mut rows = Rows {
        words: vec![0; count * row_words],
        scales: vec![0.0; count],
        offsets: vec![0.0; count],
    };
    let floats = (rows.scales.chunks_mut(group)).zip(rows.offsets.chunks_mut(group));
    let outputs = rows.words.chunks_mut(group * row_words).zip(floats);
    let parts = values.chunks(group * len).zip(outputs);
    tasks::run(values.len(), parts, |(values, (words, floats))| {
        encode_some(level, values, (factors, direction), words, floats);
    });
    rows
}

/// The same into panels, with no direction.
pub(super) fn pack(level: Level, values: &[f32], factors: &[f32]) -> (Panels, Vec<f32>) {
    let (len, row_words) = (factors.len(), rotation_of(factors).row_words());
    let (dims, cuts) = ([values.len() / len, row_words], (values.len(), LANES));
    let (packed, scales) = Panels::in_tasks(dims, Width::I8, cuts, |rows, panel| {
        let (mut words, mut scales) = (vec![0; rows.len() * row_words], vec![0.0; rows.len()]);
        let values = &values[rows.start * len..rows.end * len];
        let floats = (&mut scales[..], &mut [0.0; LANES][..]);
        encode_some(level, values, (factors, None), &mut words, floats);
        panels::fill_panel(&words, Width::I8, panel);
        scales
    });
    (packed, scales.concat())
}

fn encode_some(
    level: Level,
    values: &[f32],
    (factors, direction): (&[f32], Option<&[f32]>),
    words: &mut [i32],
    (scales, offsets): (&mut [f32], &mut [f32]),
) {
    let mut rotated = vec![Lanes::default(); factors.len().div_ceil(LANES)];
    // Without a direction the offsets mean nothing, and one kernel is quicker to build than two.
    let terms = [factors, direction.unwrap_or(factors)];
    let rows = values.chunks(factors.len());
    let outputs = (words.chunks_mut(4 * rotated.len())).zip(scales.iter_mut().zip(offsets));
    for (row, (words, (scale, offset))) in rows.zip(outputs) {
        (*scale, *offset) =
            dispatch!(level, simd => encode_row(simd, row, terms, &mut rotated, words));
    }
}

/// Returns the row's scale and its offset.
#[inline(always)]
fn encode_row<S: Simd>(
    simd: S,
    row: &[f32],
    [factors, direction]: [&[f32]; 2],
    rotated: &mut [Lanes],
    words: &mut [i32],
) -> (f32, f32) {
    let (mut offsets, mut largest) = ([f32x16::splat(simd, 0.0); 2], u32x16::splat(simd, 0));
    for_each_block!(rotated.len(), |first, COUNT| {
        let [mut padded_row, mut padded_factors, mut padded_direction] = [None, None, None];
        let values = block_of::<COUNT>(row, first, &mut padded_row);
        let factors = block_of::<COUNT>(factors, first, &mut padded_factors);
        let direction = block_of::<COUNT>(direction, first, &mut padded_direction);
        let (signs, mut block) = (&SIGNS[first % 16..][..COUNT], [offsets[0]; COUNT]);
        for chunk in 0..COUNT {
            // The hardware's prefetcher starts afresh on each page.
            prefetch(
                row.as_ptr()
                    .wrapping_add(row.len() + (first + chunk) * LANES),
            );
            let values = f32x16::load_array_ref(simd, &values[chunk]);
            offsets[chunk % 2] += values * f32x16::load_array_ref(simd, &direction[chunk]);
            let factors = f32x16::load_array_ref(simd, &factors[chunk]) * signs[chunk].load(simd);
            block[chunk] = mix_lanes(values * factors);
        }
        mix_vectors(&mut block);
        let rotated = &mut rotated[first..][..COUNT];
        for chunk in 0..COUNT {
            let values = block[chunk] * gain_of(COUNT);
            largest = largest.max(magnitudes(values));
            values.store_array(&mut rotated[chunk].0);
        }
    });

    let (factor, scale) = int8_factor_and_scale(largest.reduce_max());
    if factor != 0.0 {
        let codes = bytemuck::cast_slice_mut::<_, [u8; LANES]>(words);
        for (codes, values) in codes.iter_mut().zip(rotated) {
            let rounded = (values.load(simd) * factor + WHOLE).to_bits().to_array();
            for lane in 0..LANES {
                codes[lane] = rounded[lane] as u8;
            }
        }
    }
    (scale, (offsets[0] + offsets[1]).reduce_sum())
}

/// The `COUNT` chunks of `line` from `first`. If the last is not whole, they are copied to `padded`.
#[inline(always)]
fn block_of<'a, const COUNT: usize>(
    line: &'a [f32],
    first: usize,
    padded: &'a mut Option<[[f32; LANES]; COUNT]>,
) -> &'a [[f32; LANES]; COUNT] {
    let rest = &line[first * LANES..];
    if let Some(whole) = rest.as_chunks().0.first_chunk() {
        return whole;
    }
    let padded = padded.insert([[0.0; LANES]; COUNT]);
    padded.as_flattened_mut()[..rest.len()].copy_from_slice(rest);
    padded
}

/// A row of weights for each of `channels`, which must all exist.
pub(crate) fn decode(
    level: Level,
    (panels, scales): (&[i32], &[f32]),
    terms: WeightTerms,
    channels: &[i32],
) -> Vec<f32> {
    let (len, row_words) = (terms.spreads.len(), rotation_of(terms.spreads).row_words());
    let (mut rows, group) = (vec![0.0; channels.len() * len], TASK_LEN.div_ceil(len));
    let parts = rows.chunks_mut(group * len).zip(channels.chunks(group));
    tasks::run(channels.len() * len, parts, |(rows, channels)| {
        for (row, &channel) in rows.chunks_mut(len).zip(channels) {
            let channel = channel as usize;
            let panel = &panels.as_chunks().0[channel / LANES * row_words..][..row_words];
            let own = (channel % LANES, scales[channel], terms.parts[channel]);
            dispatch!(level, simd => decode_row(simd, panel, own, terms, row));
        }
    });
    rows
}

#[inline(always)]
fn decode_row<S: Simd>(
    simd: S,
    panel: &[Step],
    (lane, scale, part): (usize, f32, f32),
    terms: WeightTerms,
    row: &mut [f32],
) {
    for_each_block!(panel.len() / 4, |first, COUNT| {
        let mut block = [f32x16::splat(simd, 0.0); COUNT];
        for (values, steps) in block.iter_mut().zip(panel[4 * first..].as_chunks::<4>().0) {
            let words = steps
                .each_ref()
                .map(|step| step[lane] ^ flipped_bits(Width::I8));
            let codes: [i8; LANES] = bytemuck::cast(words);
            *values = mix_lanes(f32x16::load_array(simd, codes.map(f32::from)));
        }
        mix_vectors(&mut block);
        for (chunk, values) in (first..).zip(block) {
            let place = chunk * LANES..row.len().min((chunk + 1) * LANES);
            let spreads: f32x16<S> = load_partial(simd, &terms.spreads[place.clone()]);
            let direction: f32x16<S> = load_partial(simd, &terms.direction[place.clone()]);
            let rest = values * SIGNS[chunk % 16].load(simd) * gain_of(COUNT) * spreads * scale;
            let weights = (rest + direction * part).to_array();
            row[place.clone()].copy_from_slice(&weights[..place.len()]);
        }
    });
}
