//! Rotates and rounds lines that lie in one piece, and decodes them.

use fearless_simd::{Level, dispatch, f32x16, prelude::*, u32x16};

use super::vectors::{
    Lanes, SIGNS, WHOLE, for_each_block, gain_of, int8_factor_and_scale, magnitudes, rotation_of,
};
use crate::kernels::cpu::hadamard::{mix_lanes_of, mix_vectors};
use crate::kernels::cpu::matmul::Codes;
use crate::kernels::cpu::panels::{self, LANES, Panels, Step, flipped_bits};
use crate::kernels::cpu::prefetch::prefetch;
use crate::kernels::cpu::tasks::{self, TASK_LEN};
use crate::kernels::cpu::vector::{chunk_of, store_chunk};
use crate::layout::{WeightTerms, Width};

/// So many rows are rotated before any is rounded, so that none waits for the division by its scale.
const TOGETHER: usize = 8;

/// What a row is multiplied by, in whole vectors that lie on cache lines.
pub(super) struct Terms {
    len: usize,
    /// The factors times the rotation's signs and gains, and the direction.
    chunks: Vec<[Lanes; 2]>,
    /// All bits are set in the lanes of the last chunk that belong to the row.
    last_lanes: [u32; LANES],
}

impl Terms {
    pub fn new(level: Level, factors: &[f32], direction: Option<&[f32]>) -> Self {
        let mut chunks = Vec::with_capacity(factors.len().div_ceil(LANES));
        // Without a direction the offsets mean nothing, and one kernel is quicker to build than two.
        let direction = direction.unwrap_or(factors);
        dispatch!(level, simd => for_each_block!(factors.len().div_ceil(LANES), |first, COUNT| {
            for chunk in first..first + COUNT {
                let signed = chunk_of(simd, factors, chunk) * (SIGNS[chunk % 16].load(simd) * gain_of(COUNT));
                chunks.push([Lanes(signed.to_array()), Lanes(chunk_of(simd, direction, chunk).to_array())]);
            }
        }));
        Self {
            len: factors.len(),
            chunks,
            last_lanes: std::array::from_fn(|lane| {
                u32::from(lane <= (factors.len() - 1) % LANES).wrapping_neg()
            }),
        }
    }
}

/// Rounded lines, as rows of words.
pub(crate) struct Rows {
    pub words: Vec<i32>,
    pub scales: Vec<f32>,
    /// Each row's product with the direction, if there was one.
    pub offsets: Vec<f32>,
    /// Of each row's codes.
    sums: Vec<i32>,
}

impl Rows {
    fn zeros(count: usize, terms: &Terms) -> Self {
        Self {
            words: vec![0; count * terms.chunks.len() * LANES / Width::I8.per_word()],
            scales: vec![0.0; count],
            offsets: vec![0.0; count],
            sums: vec![0; count],
        }
    }

    pub(super) fn codes(&self) -> Codes<'_, f32> {
        Codes {
            words: &self.words,
            scales: &self.scales,
            offsets: &self.offsets,
            sums: &self.sums,
        }
    }
}

/// Like [`encode`], on this thread.
pub(super) fn encode_here(level: Level, values: &[f32], terms: &Terms) -> Rows {
    let mut rows = Rows::zeros(values.len() / terms.len, terms);
    let floats = (&mut rows.scales[..], &mut rows.offsets[..]);
    encode_some(
        level,
        values,
        terms,
        (&mut rows.words, &mut rows.sums),
        floats,
    );
    rows
}

/// Each row has a value for each of `factors`, and is multiplied by them.
pub(super) fn encode(
    level: Level,
    values: &[f32],
    factors: &[f32],
    direction: Option<&[f32]>,
) -> Rows {
    let (len, row_words) = (factors.len(), rotation_of(factors).row_words());
    let (count, group) = (
        values.len() / len,
        (TASK_LEN / 8).div_ceil(len).next_multiple_of(TOGETHER),
    );
    let terms = &Terms::new(level, factors, direction);
    let mut rows = Rows::zeros(count, terms);
    let floats = (rows.scales.chunks_mut(group)).zip(rows.offsets.chunks_mut(group));
    let outputs = (rows.words.chunks_mut(group * row_words))
        .zip(rows.sums.chunks_mut(group))
        .zip(floats);
    let parts = values.chunks(group * len).zip(outputs);
    tasks::run(
        tasks::in_a_model(values.len() / 2),
        parts,
        |(values, (codes, floats))| {
            encode_some(level, values, terms, codes, floats);
        },
    );
    rows
}

/// The same into panels, with no direction.
pub(super) fn pack(level: Level, values: &[f32], factors: &[f32]) -> (Panels, Vec<f32>) {
    let (len, row_words) = (factors.len(), rotation_of(factors).row_words());
    let (dims, cuts) = ([values.len() / len, row_words], (values.len(), LANES));
    let terms = &Terms::new(level, factors, None);
    let (packed, scales) = Panels::in_tasks(dims, Width::I8, cuts, |rows, panel| {
        let (mut words, mut scales) = (vec![0; rows.len() * row_words], vec![0.0; rows.len()]);
        let values = &values[rows.start * len..rows.end * len];
        let floats = (&mut scales[..], &mut [0.0; LANES][..]);
        encode_some(level, values, terms, (&mut words, &mut [0; LANES]), floats);
        panels::fill_panel(&words, Width::I8, panel);
        scales
    });
    (packed, scales.concat())
}

fn encode_some(
    level: Level,
    values: &[f32],
    terms: &Terms,
    (words, sums): (&mut [i32], &mut [i32]),
    (scales, offsets): (&mut [f32], &mut [f32]),
) {
    let (len, chunks) = (terms.len, terms.chunks.len());
    // Long rows would leave the cache before they are rounded.
    let together = (256 / chunks).clamp(1, TOGETHER).min(scales.len());
    let mut rotated = vec![Lanes::default(); together * chunks];
    let codes = bytemuck::cast_slice_mut::<_, [u8; LANES]>(words);
    dispatch!(level, simd => for first in (0..scales.len()).step_by(together) {
        let (count, mut factors) = (together.min(scales.len() - first), [0.0; TOGETHER]);
        let mut found = [(u32x16::splat(simd, 0), f32x16::splat(simd, 0.0)); TOGETHER];
        for (own, row) in (first..first + count).enumerate() {
            found[own] = rotate_row(simd, &values[row * len..], terms, &mut rotated[own * chunks..][..chunks]);
        }
        for (own, row) in (first..first + count).enumerate() {
            (factors[own], scales[row]) = int8_factor_and_scale(found[own].0.reduce_max());
            offsets[row] = found[own].1.reduce_sum();
        }
        for own in (0..count).filter(|&own| factors[own] != 0.0) {
            let codes = &mut codes[(first + own) * chunks..][..chunks];
            let mut sum = u32x16::splat(simd, 0);
            for (codes, values) in codes.iter_mut().zip(&rotated[own * chunks..]) {
                let rounded = (values.load(simd) * factors[own] + WHOLE).to_bits();
                sum += rounded;
                let rounded = rounded.to_array();
                for lane in 0..LANES {
                    codes[lane] = rounded[lane] as u8;
                }
            }
            let wholes = WHOLE.to_bits().wrapping_mul((chunks * LANES) as u32);
            sums[first + own] = sum.reduce_sum().wrapping_sub(wholes) as i32;
        }
    });
}

/// Rotates the first of `rows`. For each lane, returns the bits of the largest magnitude in the result, and
/// a part of the row's offset.
#[inline(always)]
fn rotate_row<S: Simd>(
    simd: S,
    rows: &[f32],
    terms: &Terms,
    rotated: &mut [Lanes],
) -> (u32x16<S>, f32x16<S>) {
    let (mut offsets, mut largest) = ([f32x16::splat(simd, 0.0); 2], u32x16::splat(simd, 0));
    for_each_block!(rotated.len(), |first, COUNT| {
        let mut padded = None;
        let values = block_of::<COUNT>(rows, first, &mut padded);
        let (own, mut block) = (&terms.chunks[first..][..COUNT], [offsets[0]; COUNT]);
        for chunk in 0..COUNT {
            // The hardware's prefetcher starts afresh on each page.
            prefetch(
                rows.as_ptr()
                    .wrapping_add(terms.len + (first + chunk) * LANES),
            );
            block[chunk] = f32x16::load_array_ref(simd, &values[chunk]);
        }
        // Reading into the next row is quicker than a padded copy.
        if first + COUNT == rotated.len() {
            let lanes = u32x16::load_array_ref(simd, &terms.last_lanes);
            block[COUNT - 1] = (block[COUNT - 1].to_bits() & lanes).bitcast();
        }
        for chunk in 0..COUNT {
            // The two sums take turns, with no index that would keep them in memory.
            offsets = [
                offsets[1],
                offsets[0] + block[chunk] * own[chunk][1].load(simd),
            ];
            block[chunk] *= own[chunk][0].load(simd);
        }
        mix_lanes_of(&mut block);
        mix_vectors(&mut block);
        let rotated = &mut rotated[first..][..COUNT];
        for chunk in 0..COUNT {
            largest = largest.max(magnitudes(block[chunk]));
            block[chunk].store_array(&mut rotated[chunk].0);
        }
    });
    (largest, offsets[0] + offsets[1])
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
    is_rotated: bool,
) -> Vec<f32> {
    let (len, row_words) = (terms.spreads.len(), rotation_of(terms.spreads).row_words());
    let (mut rows, group) = (vec![0.0; channels.len() * len], TASK_LEN.div_ceil(len));
    let parts = rows.chunks_mut(group * len).zip(channels.chunks(group));
    tasks::run(channels.len() * len, parts, |(rows, channels)| {
        for (row, &channel) in rows.chunks_mut(len).zip(channels) {
            let channel = channel as usize;
            let panel = &panels.as_chunks().0[channel / LANES * row_words..][..row_words];
            let own = (channel % LANES, scales[channel], terms.parts[channel]);
            dispatch!(level, simd => decode_row(simd, (panel, is_rotated), own, terms, row));
        }
    });
    rows
}

#[inline(always)]
fn decode_row<S: Simd>(
    simd: S,
    (panel, is_rotated): (&[Step], bool),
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
            *values = f32x16::load_array(simd, codes.map(f32::from));
        }
        if is_rotated {
            mix_lanes_of(&mut block);
            mix_vectors(&mut block);
            for (chunk, values) in (first..).zip(&mut block) {
                *values = *values * SIGNS[chunk % 16].load(simd) * gain_of(COUNT);
            }
        }
        for (chunk, values) in (first..).zip(block) {
            let (spreads, direction) = (
                chunk_of(simd, terms.spreads, chunk),
                chunk_of(simd, terms.direction, chunk),
            );
            let rest = values * spreads * scale;
            store_chunk(rest + direction * part, &mut row[chunk * LANES..]);
        }
    });
}
