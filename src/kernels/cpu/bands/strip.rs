//! What the encoders share: the tiles that they take together, and the codes of scales and factors.

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::kernels::cpu::bf16::round_to_bf16;
use crate::kernels::cpu::prefetch::prefetch;
use crate::kernels::cpu::vector::{Floats, MAX_LANES, Real, Words, load_partial, store_partial};
use crate::layout::BandFormat;

pub(super) const TILE_WIDTH: usize = BandFormat::TILE_WIDTH;
/// The tiles of a strip, so that even a very wide band is taken in parts that the cache holds.
pub(super) const MOST_TILES: usize = 8;

pub(super) struct Strip {
    pub format: BandFormat,
    pub rows: usize,
    pub first_tile: usize,
    pub columns: Range<usize>,
    /// How far the next strip's values lie from these.
    ahead: usize,
}

impl Strip {
    /// Those of a band of `len` values.
    pub fn all(format: BandFormat, len: usize) -> impl Iterator<Item = Self> {
        let (rows, width) = (format.rows(len), format.width);
        let step = TILE_WIDTH * MOST_TILES;
        (0..width).step_by(step).map(move |first| Self {
            format,
            rows,
            first_tile: first / TILE_WIDTH,
            columns: first..width.min(first + step),
            ahead: if first + step < width {
                step
            } else {
                len - first.min(len)
            },
        })
    }

    /// Where its part of a row lies in a band of `len` values.
    #[inline(always)]
    pub fn place_of(&self, row: usize, len: usize) -> Range<usize> {
        let start = row * self.format.width;
        len.min(start + self.columns.start)..len.min(start + self.columns.end)
    }

    /// Rounds a row's `values` in one tile, and adds their codes to `words`. `round` takes a vector of values
    /// with those of `columns`, and returns what the codes lack, and the codes at their place in a word.
    #[inline(always)]
    pub fn round_row<S: Simd, T: Real>(
        &self,
        simd: S,
        (values, addend): (&mut [T], &[T]),
        columns: [&[T]; 2],
        words: &mut [u32],
        round: impl Fn(Floats<T, S>, [Floats<T, S>; 2]) -> (Floats<T, S>, Words<T, S>),
    ) {
        let (lanes, next) = (
            Floats::<T, S>::LEN,
            addend.as_ptr().wrapping_add(self.ahead),
        );
        let whole = values.len() / lanes * lanes;
        let ((body, tail), (words, last_words)) =
            (values.split_at_mut(whole), words.split_at_mut(whole));
        let outputs = body
            .chunks_exact_mut(lanes)
            .zip(words.chunks_exact_mut(lanes));
        let inputs = columns[0]
            .chunks_exact(lanes)
            .zip(columns[1].chunks_exact(lanes));
        for (index, ((values, words), (first, second))) in outputs.zip(inputs).enumerate() {
            // This pass reads no memory, so it asks for the next strip.
            prefetch(values.as_ptr().wrapping_add(self.ahead));
            prefetch(next.wrapping_add(index * lanes));
            let columns = [
                Floats::<T, S>::from_slice(simd, first),
                Floats::<T, S>::from_slice(simd, second),
            ];
            let (left, codes) = round(Floats::<T, S>::from_slice(simd, values), columns);
            left.store_slice(values);
            add_codes::<S, T>(words, codes);
        }
        if !tail.is_empty() {
            let rest = whole..whole + tail.len();
            let columns = [
                load_partial(simd, &columns[0][rest.clone()]),
                load_partial(simd, &columns[1][rest]),
            ];
            let (left, codes) = round(load_partial(simd, tail), columns);
            store_partial(left, tail);
            add_codes::<S, T>(&mut last_words[..tail.len()], codes);
        }
    }

    /// The parts of a band's record.
    #[inline(always)]
    pub fn split<'a>(&self, record: &'a mut [u32]) -> Record<'a> {
        let (codes, rest) = record.split_at_mut(self.format.factors_at(self.rows));
        let (factors, scales) = rest.split_at_mut(self.format.width.div_ceil(4));
        let stride = self.rows.next_multiple_of(2);
        Record {
            codes,
            factors: &mut bytemuck::cast_slice_mut(factors)[self.columns.clone()],
            scales: &mut bytemuck::cast_slice_mut(scales)[self.first_tile * stride..],
            stride,
        }
    }
}

pub(super) struct Record<'a> {
    /// Those of the whole band.
    pub codes: &'a mut [u32],
    /// Those of the strip.
    pub factors: &'a mut [u8],
    /// From the strip's first tile on, and `stride` apart from tile to tile.
    pub scales: &'a mut [u16],
    pub stride: usize,
}

#[inline(always)]
fn add_codes<S: Simd, T: Real>(words: &mut [u32], codes: Words<T, S>) {
    for (word, code) in words.iter_mut().zip(codes.as_slice()) {
        *word |= bytemuck::cast_slice::<_, u32>(std::slice::from_ref(code))[0];
    }
}

/// Zeros that start on a cache line, since a vector that lies in two takes twice as long.
pub(super) fn aligned_zeros<T: Real>(buffer: &mut Vec<T>, len: usize) -> &mut [T] {
    buffer.resize(len + MAX_LANES, T::zero());
    let skipped = buffer.as_ptr().align_offset(64).min(MAX_LANES);
    &mut buffer[skipped..][..len]
}

#[inline(always)]
pub(super) fn code_of_factor(factor: f32) -> u8 {
    let half_step = 1 << (BandFormat::FACTOR_SHIFT - 1);
    let top = factor.to_bits().wrapping_add(half_step) >> BandFormat::FACTOR_SHIFT;
    top.saturating_sub(BandFormat::FACTOR_BIAS).min(0xff) as u8
}

#[inline(always)]
pub(super) fn factor_of<T: Real>(code: u8) -> T {
    let bits = (u32::from(code) + BandFormat::FACTOR_BIAS) << BandFormat::FACTOR_SHIFT;
    T::of(f32::from_bits(if code == 0 { 0 } else { bits }).into())
}

#[inline(always)]
pub(super) fn code_of_scale(scale: f32, bits: usize) -> u16 {
    if scale >= BandFormat::MIN_SCALE {
        round_to_bf16(scale.min(BandFormat::max_scale(bits)))
    } else {
        0
    }
}
