//! A block's values after the Hadamard transform, and their codes. One unit holds a whole block.

use cubecl::prelude::*;

use crate::kernels::cube::floats::{largest_lane, magnitudes_of};
use crate::kernels::cube::quads::{Quad, mix_quad};
use crate::layout::Blocks;

/// Quads of values in a block. The codes of quads `t`, `t + 4`, `t + 8` and `t + 12` make quad `t`
/// of the block's words.
pub(super) const QUADS: usize = Blocks::LEN / 4;
pub(super) const HIGH_HALF: u32 = 0xffff_0000;

const EXPONENT: u32 = 0xff << 23;
const NAN: u32 = 0x7fc0_0000;
const TOP: f32 = Blocks::TOP;
pub(super) const TINY: f32 = f32::EPSILON;

#[cube]
pub(super) fn means_of(terms: Quad<u32>) -> Quad<f32> {
    Quad::<f32>::reinterpret(terms << Vector::new(16u32))
}

#[cube]
pub(super) fn factors_of(terms: Quad<u32>) -> Quad<f32> {
    Quad::<f32>::reinterpret(terms & Vector::new(HIGH_HALF))
}

#[cube]
pub(super) fn scale_of(pair: u32, block: usize) -> f32 {
    f32::reinterpret(select(
        block.is_multiple_of(2),
        pair << 16,
        pair & HIGH_HALF,
    ))
}

/// The Hadamard transform, with no division.
#[cube]
pub(super) fn rotate(values: &mut Array<Quad<f32>>) {
    #[unroll]
    for stage in 0..4usize {
        #[unroll]
        for pair in 0..8usize {
            let gap = comptime!(1usize << stage);
            let first = comptime!(pair / gap * 2 * gap + pair % gap);
            let (a, b) = (values[first], values[first + gap]);
            values[first] = a + b;
            values[first + gap] = a - b;
        }
    }
    #[unroll]
    for index in 0..QUADS {
        values[index] = mix_quad(values[index]);
    }
}

/// The bits of the largest magnitude. With `bounds_pairs`, each half of a word counts as a value.
#[cube]
pub(super) fn widest_of(values: &Array<Quad<f32>>, #[comptime] bounds_pairs: bool) -> u32 {
    let mut widest = Quad::<u32>::new(0u32);
    #[unroll]
    for index in 0..QUADS {
        widest = max(widest, magnitudes_of::<f32, u32, Const<4>>(values[index]));
        if comptime!(bounds_pairs && index % 8 < 4) {
            let pair = values[index] + values[index + 4];
            widest = max(widest, magnitudes_of::<f32, u32, Const<4>>(pair));
        }
    }
    largest_lane::<u32, Const<4>>(widest)
}

#[cube]
fn exponent_of(widest: u32) -> u32 {
    clamp(widest & EXPONENT, 1u32 << 23, 253u32 << 23)
}

/// Scales by a power of two, so that squares neither overflow nor vanish. Returns `widest` likewise.
#[cube]
pub(super) fn normalise(values: &mut Array<Quad<f32>>, widest: u32) -> f32 {
    let factor = f32::reinterpret((254u32 << 23) - exponent_of(widest));
    #[unroll]
    for index in 0..QUADS {
        values[index] *= Vector::new(factor);
    }
    f32::reinterpret(widest) * factor
}

/// The bits of a normalised block's `scale` in the block's own units, or NaN if it is not finite.
#[cube]
pub(super) fn restored(scale: f32, widest: u32) -> u32 {
    let bits = u32::reinterpret(scale * f32::reinterpret(exponent_of(widest)));
    select(widest < EXPONENT, bits, NAN)
}

/// The smallest scale under which the codes keep to `Blocks::TOP` and `norm`. It is positive.
#[cube]
pub(super) fn int8_scale(values: &Array<Quad<f32>>, widest: f32, norm: f32) -> f32 {
    let (mut first, mut second) = (Quad::<f32>::new(0.0f32), Quad::<f32>::new(0.0f32));
    #[unroll]
    for index in 0..8usize {
        first += values[index] * values[index];
        second += values[index + 8] * values[index + 8];
    }
    let squares = Quad::<u32>::reinterpret(max(first, second));
    let squares = f32::reinterpret(largest_lane::<u32, Const<4>>(squares));
    max(max(squares.sqrt() / norm, widest / TOP), TINY)
}

/// Quad `index` of the block's words.
#[cube]
pub(super) fn int8_words(values: &Array<Quad<f32>>, index: usize, scale: f32) -> Quad<u32> {
    let (mut words, factor) = (Quad::<u32>::new(0u32), Quad::<f32>::new(1.0f32 / scale));
    #[unroll]
    for byte in 0..4usize {
        let codes = Quad::<i32>::cast_from((values[4 * byte + index] * factor).round());
        let codes = Quad::<u32>::reinterpret(codes) & Vector::new(0xffu32);
        words |= codes << Vector::new(comptime!(8 * byte as u32));
    }
    words
}

/// The byte of level `index`, of which only the low four bits count.
#[cube]
pub(super) fn level_byte(index: u32) -> u32 {
    let mut word = 0u32;
    #[unroll]
    for part in 0..4usize {
        let levels = comptime!(bytemuck::cast::<[i8; 16], [u32; 4]>(Blocks::LEVELS)[part]);
        word = select((index >> 2) & 3 == comptime!(part as u32), levels, word);
    }
    (word >> ((index & 3) * 8)) & 0xff
}
