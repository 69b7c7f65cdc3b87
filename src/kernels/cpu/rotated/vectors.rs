//! What the kernels for rows and for columns share.

use bytemuck::{Pod, Zeroable};
use fearless_simd::{f32x16, prelude::*, u32x16};

use crate::kernels::cpu::panels::LANES;
use crate::kernels::cpu::symmetric::factor_and_scale;
use crate::layout::{Rotation, rotation_sign};

/// A vector in memory, on a cache line of its own.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Lanes(pub [f32; LANES]);

impl Lanes {
    #[inline(always)]
    pub fn load<S: Simd>(&self, simd: S) -> f32x16<S> {
        f32x16::load_array_ref(simd, &self.0)
    }
}

/// Evaluates `$body` for each block of a line of `$chunks` chunks. `$first` is the block's first chunk,
/// and the constant `$COUNT` its number of chunks.
macro_rules! for_each_block {
    ($chunks:expr, |$first:ident, $COUNT:ident| $body:expr) => {{
        let (chunks, mut $first) = ($chunks, 0);
        while chunks - $first >= 16 {
            const $COUNT: usize = 16;
            $body;
            $first += 16;
        }
        for_each_block!(@rest chunks, $first, $COUNT, $body, 8, 4, 2, 1);
        debug_assert_eq!($first, chunks);
    }};
    (@rest $chunks:ident, $first:ident, $COUNT:ident, $body:expr, $($count:literal),*) => {
        $(if $chunks & $count != 0 {
            const $COUNT: usize = $count;
            $body;
            $first += $count;
        })*
    };
}

pub(super) use for_each_block;

/// The rotation's signs, for each chunk of the largest block. They repeat after that.
pub(super) static SIGNS: [Lanes; 16] = {
    let (mut signs, mut index) = ([Lanes([0.0; LANES]); 16], 0);
    while index < Rotation::BLOCK {
        signs[index / LANES].0[index % LANES] = rotation_sign(index);
        index += 1;
    }
    signs
};

/// What makes the transform of a block of `chunks` chunks orthonormal.
#[inline(always)]
pub(super) fn gain_of(chunks: usize) -> f32 {
    ((chunks * LANES) as f32).sqrt().recip()
}

/// As bits, which order NaN above everything.
#[inline(always)]
pub(super) fn magnitudes<S: Simd>(values: f32x16<S>) -> u32x16<S> {
    values.to_bits() & (u32::MAX >> 1)
}

/// For a line whose largest magnitude has these bits. The factor is zero if the codes are to be.
#[inline(always)]
pub(super) fn int8_factor_and_scale(largest: u32) -> (f32, f32) {
    factor_and_scale(largest, 127.0)
}

/// The nearest whole number is in the low byte of the result, since floats of this size are spaced by one.
pub(super) const WHOLE: f32 = (3 << 22) as f32;

pub(super) fn rotation_of(factors: &[f32]) -> Rotation {
    Rotation { len: factors.len() }
}
