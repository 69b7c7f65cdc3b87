//! Turns the weights of output channels into blocks of codes, and back.

use burn::tensor::{DType, Shape};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::rotated::{
    HIGH_HALF, QUADS, TINY, factors_of, int8_scale, int8_words, level_byte, means_of, normalise,
    restored, rotate, scale_of, widest_of,
};
use crate::kernels::cube::floats::{divide, nan};
use crate::kernels::cube::launch::{Grid, allocate, allocate_shaped, buffer};
use crate::kernels::cube::quads::{Quad, load, total};
use crate::layout::{BlockCodes, Blocks};

const LEN: usize = Blocks::LEN;
const NORM: f32 = Blocks::WEIGHT_NORM;
const LEVEL_DEVIATION: f32 = Blocks::LEVEL_DEVIATION;
const FIRST_TRIAL: f32 = Blocks::FIRST_TRIAL;
const TRIAL_STEP: f32 = Blocks::TRIAL_STEP;
const TRIALS: usize = Blocks::TRIALS;
const SMALLEST: f32 = f32::MIN_POSITIVE;

/// Takes a row of weights for each channel. Returns their rows of codes, and of scales.
pub(crate) fn encode(
    rows: CubeTensor,
    terms: CubeTensor,
    format: Blocks,
) -> (CubeTensor, CubeTensor) {
    let (channels, rows) = (rows.meta.shape()[0], into_contiguous(rows));
    let codes = allocate(&rows, channels * format.code_words(), DType::I32);
    let scales = allocate(&rows, channels * format.scale_words(), DType::I32);
    let Grid { count, dim } = Grid::covering(&rows, channels * format.scale_words());
    encode_pairs::launch(
        &rows.client,
        count,
        dim,
        buffer(&rows),
        buffer(&into_contiguous(terms)),
        buffer(&codes),
        buffer(&scales),
        format.codes,
    );
    (codes, scales)
}

/// A unit takes the two blocks whose scales share a word.
#[cube(launch)]
fn encode_pairs(
    rows: &[f32],
    terms: &[u32],
    words: &mut [Quad<u32>],
    scales: &mut [u32],
    #[comptime] codes: BlockCodes,
) {
    if ABSOLUTE_POS < scales.len() {
        let len = terms.len();
        let blocks = len.div_ceil(LEN);
        let channel = ABSOLUTE_POS / blocks.div_ceil(2);
        let first = ABSOLUTE_POS % blocks.div_ceil(2) * 2;
        let mut pair = 0u32;
        for block in first..min(first + 2, blocks) {
            let mut values = Array::<Quad<f32>>::new(QUADS);
            for index in 0..QUADS {
                let terms = load::<u32>(terms, 0usize, block * LEN + 4 * index, len);
                let weights = load::<f32>(rows, channel * len, block * LEN + 4 * index, len);
                values[index] = equalised(weights - means_of(terms), factors_of(terms));
            }
            rotate(&mut values);
            let widest = widest_of(&values, false);
            let size = normalise(&mut values, widest);
            let start = (channel * blocks + block) * comptime!(codes.block_words() / 4);
            let scale = if comptime!(codes == BlockCodes::Int8) {
                let scale = to_bf16(int8_scale(&values, size, NORM), 0xffffu32);
                for index in 0..4usize {
                    words[start + index] = int8_words(&values, index, scale);
                }
                scale
            } else {
                let scale = to_bf16(int4_scale(&values), 0x8000u32);
                for index in 0..2usize {
                    words[start + index] = int4_words(&values, index, scale);
                }
                scale
            };
            pair |= (restored(scale, widest) >> 16) << ((block % 2) as u32 * 16);
        }
        scales[ABSOLUTE_POS] = pair;
    }
}

/// Where a factor is zero, so is the weight, unless it is NaN.
#[cube]
fn equalised(weights: Quad<f32>, factors: Quad<f32>) -> Quad<f32> {
    let mut values = weights;
    #[unroll]
    for lane in 0..4usize {
        let (weight, factor) = (weights.extract(lane), factors.extract(lane));
        let size = select(factor.abs() >= SMALLEST, factor.abs(), 1.0f32);
        let signed = select(factor < 0.0f32, -weight, weight);
        values.insert(lane, divide::<f32>(signed, size) / comptime!(LEN as f32));
    }
    values
}

/// A `carry` of 0xffff rounds away from zero, and 0x8000 to nearest.
#[cube]
fn to_bf16(value: f32, carry: u32) -> f32 {
    f32::reinterpret((u32::reinterpret(value) + carry) & HIGH_HALF)
}

/// The scale with the least squared error: each trial picks the levels, and least squares the scale.
#[cube]
fn int4_scale(values: &Array<Quad<f32>>) -> f32 {
    let mut all_squares = Quad::<f32>::new(0.0f32);
    for index in 0..QUADS {
        all_squares += values[index] * values[index];
    }
    let deviation = max((total(all_squares) / comptime!(LEN as f32)).sqrt(), TINY);
    let mut best_gain = 0.0f32;
    let mut best_scale = 0.0f32;
    for trial in 0..2 * TRIALS {
        let size = FIRST_TRIAL + TRIAL_STEP * f32::cast_from(trial / 2);
        let size = deviation * select(trial.is_multiple_of(2), size, -size);
        let factor = Quad::<f32>::new(LEVEL_DEVIATION / size);
        let (mut products, mut squares) = (Quad::<f32>::new(0.0f32), Quad::<f32>::new(0.0f32));
        for index in 0..QUADS {
            let levels = nearest(values[index] * factor, true);
            products += levels * values[index];
            squares += levels * levels;
        }
        let product = total(products);
        let scale = product / total(squares);
        if product * scale > best_gain {
            best_gain = product * scale;
            best_scale = scale;
        }
    }
    best_scale
}

/// Quad `index` of the block's words.
#[cube]
fn int4_words(values: &Array<Quad<f32>>, index: usize, scale: f32) -> Quad<u32> {
    let factor = Quad::<f32>::new(1.0f32 / select(scale == 0.0f32, 1.0f32, scale));
    let mut words = Quad::<u32>::new(0u32);
    for nibble in 0..8usize {
        let codes = Quad::<u32>::cast_from(nearest(values[2 * nibble + index] * factor, false));
        words |= codes << Vector::new(4 * nibble as u32);
    }
    words
}

/// Each value's nearest level, or its index.
#[cube]
fn nearest(values: Quad<f32>, #[comptime] is_level: bool) -> Quad<f32> {
    let mut entries = Quad::<f32>::new(comptime!(entry_of(0, is_level)));
    #[unroll]
    for index in 1..16usize {
        let is_above = values.greater_than(&Vector::new(comptime!(Blocks::threshold(index))));
        entries = select_many(
            is_above,
            Vector::new(comptime!(entry_of(index, is_level))),
            entries,
        );
    }
    entries
}

fn entry_of(index: usize, is_level: bool) -> f32 {
    match is_level {
        true => Blocks::LEVELS[index].into(),
        false => index as f32,
    }
}

/// A row of weights for each of `wanted`. That of a channel which does not exist is NaN.
pub(crate) fn decode(wanted: CubeTensor, weights: [CubeTensor; 3], format: Blocks) -> CubeTensor {
    let (wanted, [codes, scales, terms]) = (into_contiguous(wanted), weights.map(into_contiguous));
    let count = wanted.meta.num_elements();
    let rows = allocate_shaped(&codes, Shape::new([count, format.len]), DType::F32);
    let Grid { count, dim } = Grid::covering(&rows, count * format.count());
    decode_blocks::launch(
        &rows.client,
        count,
        dim,
        buffer(&wanted),
        buffer(&codes),
        buffer(&scales),
        buffer(&terms),
        buffer(&rows),
        format.codes,
    );
    rows
}

#[cube(launch)]
fn decode_blocks(
    wanted: &[u32],
    words: &[u32],
    scales: &[u32],
    terms: &[u32],
    rows: &mut [u32],
    #[comptime] codes: BlockCodes,
) {
    let len = terms.len();
    let blocks = len.div_ceil(LEN);
    let (row, block, pairs) = (
        ABSOLUTE_POS / blocks,
        ABSOLUTE_POS % blocks,
        blocks.div_ceil(2),
    );
    if row < wanted.len() {
        let exists = (wanted[row] as usize) < scales.len() / pairs;
        let channel = select(exists, wanted[row] as usize, 0usize);
        let start = (channel * blocks + block) * comptime!(codes.block_words());
        let mut values = Array::<Quad<f32>>::new(QUADS);
        for index in 0..QUADS {
            let mut quad = Quad::<f32>::new(0.0f32);
            #[unroll]
            for lane in 0..4usize {
                let byte = if comptime!(codes == BlockCodes::Int8) {
                    words[start + index % 4 * 4 + lane] >> ((index / 4) as u32 * 8)
                } else {
                    level_byte(words[start + index % 2 * 4 + lane] >> ((index / 2) as u32 * 4))
                };
                quad.insert(lane, f32::cast_from(i32::reinterpret(byte << 24) >> 24));
            }
            values[index] = quad;
        }
        rotate(&mut values);
        let scale = Quad::<f32>::new(scale_of(scales[channel * pairs + block / 2], block));
        for index in 0..QUADS {
            let first = block * LEN + 4 * index;
            let terms = load::<u32>(terms, 0usize, first, len);
            let weights = values[index] * scale * factors_of(terms) + means_of(terms);
            #[unroll]
            for lane in 0..4usize {
                if first + lane < len {
                    let bits = u32::reinterpret(weights.extract(lane));
                    rows[row * len + first + lane] = select(exists, bits, nan::<u32>());
                }
            }
        }
    }
}
