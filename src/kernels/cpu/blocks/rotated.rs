//! A block's values after the Hadamard transform, and their int8 codes.

use fearless_simd::{f32x16, i32x16, prelude::*, u32x16};

use crate::kernels::cpu::hadamard::mix_lanes;
use crate::layout::Blocks;

/// Lane `j` of the four vectors holds the values of word `j`.
pub(super) type Values<S> = [f32x16<S>; 4];

const EXPONENT: u32 = 0xff << 23;

/// Fewer than 64 elements are filled up with zeros.
#[inline(always)]
pub(super) fn load<S: Simd, V: SimdBase<S>>(simd: S, elements: &[V::Element]) -> [V; 4] {
    let mut padded;
    let elements: &[_; Blocks::LEN] = match elements.try_into() {
        Ok(whole) => whole,
        Err(_) => {
            padded = [Default::default(); Blocks::LEN];
            padded[..elements.len()].copy_from_slice(elements);
            &padded
        }
    };
    [
        V::from_slice(simd, &elements[..16]),
        V::from_slice(simd, &elements[16..32]),
        V::from_slice(simd, &elements[32..48]),
        V::from_slice(simd, &elements[48..]),
    ]
}

/// The means and the factors.
#[inline(always)]
pub(super) fn split_terms<S: Simd>(terms: u32x16<S>) -> [f32x16<S>; 2] {
    [(terms << 16).bitcast(), (terms & 0xffff_0000).bitcast()]
}

/// The Hadamard transform, with no division. Twice gives 64 times the values.
#[inline(always)]
pub(super) fn rotate<S: Simd>([a, b, c, d]: Values<S>) -> Values<S> {
    let (a, b, c, d) = (a + b, a - b, c + d, c - d);
    [
        mix_lanes(a + c),
        mix_lanes(b + d),
        mix_lanes(a - c),
        mix_lanes(b - d),
    ]
}

/// A block, scaled by a power of two so that squares neither overflow nor vanish.
#[derive(Clone, Copy)]
pub(super) struct Normalised<S: Simd> {
    pub values: Values<S>,
    /// Between 1 and 4, unless the block is tiny.
    widest: f32,
    /// What a value of one stands for, or NaN if the block is not finite.
    pub unit: f32,
}

impl<S: Simd> Normalised<S> {
    /// With `BOUNDS_PAIRS`, the sum of each half of a word counts as a value.
    #[inline(always)]
    pub fn new<const BOUNDS_PAIRS: bool>([a, b, c, d]: Values<S>) -> Self {
        // As bits, NaN is the largest magnitude on every CPU.
        let mut widest = a.abs().to_bits().max(b.abs().to_bits());
        widest = widest.max(c.abs().to_bits()).max(d.abs().to_bits());
        if BOUNDS_PAIRS {
            widest = widest.max((a + b).abs().to_bits().max((c + d).abs().to_bits()));
        }
        let widest = widest.reduce_max();
        let exponent = (widest & EXPONENT).clamp(1 << 23, 253 << 23);
        let factor = f32::from_bits((254 << 23) - exponent);
        Self {
            values: [a * factor, b * factor, c * factor, d * factor],
            widest: f32::from_bits(widest) * factor,
            unit: match widest {
                ..EXPONENT => f32::from_bits(exponent),
                _ => f32::NAN,
            },
        }
    }

    /// The smallest scale under which the codes keep to `Blocks::TOP` and `norm`. It is positive.
    #[inline(always)]
    pub fn int8_scale(&self, norm: f32) -> f32 {
        let [a, b, c, d] = self.values;
        let (first, second) = ((a * a + b * b).split(), (c * c + d * d).split());
        let (first, second) = ((first.0 + first.1).split(), (second.0 + second.1).split());
        let squares = (first.0 + first.1).max(second.0 + second.1).reduce_max();
        let scale = (squares.sqrt() * norm.recip()).max(self.widest * Blocks::TOP.recip());
        scale.max(f32::EPSILON)
    }

    #[inline(always)]
    pub fn int8_codes(&self, scale: f32) -> [i32x16<S>; 4] {
        let ([a, b, c, d], factor) = (self.values, scale.recip());
        [
            rounded(a * factor),
            rounded(b * factor),
            rounded(c * factor),
            rounded(d * factor),
        ]
    }
}

/// To nearest, for small values: floats of this size are spaced by one.
#[inline(always)]
fn rounded<S: Simd>(values: f32x16<S>) -> i32x16<S> {
    const WHOLE: f32 = (3 << 22) as f32;
    (values + WHOLE).bitcast::<i32x16<S>>() - WHOLE.to_bits() as i32
}

/// The low byte of each, side by side.
#[inline(always)]
pub(super) fn words_of<S: Simd>([a, b, c, d]: [i32x16<S>; 4]) -> i32x16<S> {
    a & 0xff | (b & 0xff) << 8 | (c & 0xff) << 16 | d << 24
}
