//! Turns rows of an input into blocks of codes.

use fearless_simd::{f32x16, i32x16, prelude::*, u32x16};

use super::rotated::{Normalised, load, rotate, split_terms, words_of};
use crate::layout::Blocks;

/// One block of one row.
#[derive(Clone, Copy, Default)]
pub(super) struct RowBlock {
    pub words: [i32; Blocks::STEPS],
    /// Where a sum must start, to take off the 128 that every weight carries.
    #[cfg_attr(
        not(any(target_arch = "x86_64", target_arch = "aarch64")),
        allow(unused)
    )]
    pub start: i32,
    /// The same for the two groups of words `j`, `j + 4`, `j + 8` and `j + 12`, modulo 2^16.
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused))]
    pub group_starts: [i32; 4],
    pub scale: f32,
}

pub(super) struct Rows {
    /// Every row's first block, then every row's second one, which is how the kernels read them.
    pub blocks: Vec<RowBlock>,
    /// Each row's product with the means, which is part of all its outputs.
    pub offsets: Vec<f32>,
}

impl Rows {
    #[inline(always)]
    pub fn encode<S: Simd>(simd: S, values: &[f32], terms: &[u32]) -> Self {
        let count = values.len() / terms.len();
        let mut blocks = vec![RowBlock::default(); count * terms.len().div_ceil(Blocks::LEN)];
        let mut offsets = Vec::with_capacity(count);
        for (row, values) in values.chunks(terms.len()).enumerate() {
            let mut offset = f32x16::splat(simd, 0.0);
            let parts = values.chunks(Blocks::LEN).zip(terms.chunks(Blocks::LEN));
            for (block, (values, terms)) in parts.enumerate() {
                let mut values: [f32x16<S>; 4] = load(simd, values);
                for (values, terms) in values.iter_mut().zip(load::<S, u32x16<S>>(simd, terms)) {
                    let [means, factors] = split_terms(terms);
                    offset += *values * means;
                    *values *= factors;
                }
                blocks[block * count + row] = encoded(Normalised::new::<true>(rotate(values)));
            }
            offsets.push(offset.reduce_sum());
        }
        Self { blocks, offsets }
    }
}

#[inline(always)]
fn encoded<S: Simd>(block: Normalised<S>) -> RowBlock {
    let scale = block.int8_scale(Blocks::INPUT_NORM);
    let codes = block.int8_codes(scale);
    let (first, second) = (starts(codes[0] + codes[1]), starts(codes[2] + codes[3]));
    RowBlock {
        words: words_of(codes).to_array(),
        start: (first + second).reduce_sum(),
        group_starts: (first & 0xffff | second << 16).to_array(),
        scale: scale * block.unit,
    }
}

#[inline(always)]
fn starts<S: Simd>(pairs: i32x16<S>) -> fearless_simd::i32x4<S> {
    let (low, high) = pairs.split();
    let (low, high) = (low + high).split();
    -((low + high) << 7)
}
