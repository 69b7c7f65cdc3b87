//! One read-only pass for a tensor's sketch and its squares.

use fearless_simd::{Level, dispatch};

use super::tasks;
use super::vector::Real;
use crate::layout::{SIGN_MIXERS, SKETCH_LEN, sketch_parts};

/// For each part, the buckets' signed sums and then their squares, of the values times `scale`.
pub(crate) fn sketch<T: Real>(level: Level, values: &[T], scale: T, seed: u32) -> Vec<T> {
    let parts = sketch_parts(values.len());
    let part_len = values.len().div_ceil(parts).next_multiple_of(SKETCH_LEN);
    let edge = |part: usize| (part * part_len).min(values.len());
    let sums = tasks::run(values.len(), 0..parts, |part| {
        let (values, first) = (
            &values[edge(part)..edge(part + 1)],
            seed.wrapping_add(edge(part) as u32),
        );
        dispatch!(level, _simd => add_rows(values, scale, first))
    });
    sums.into_flattened().into_flattened()
}

/// The compiler vectorises it for the instruction set that `dispatch!` selects.
#[inline(always)]
fn add_rows<T: Real>(values: &[T], scale: T, mut first: u32) -> [[T; SKETCH_LEN]; 2] {
    let [mut sums, mut squares] = [[T::zero(); SKETCH_LEN]; 2];
    for row in values.chunks(SKETCH_LEN) {
        for (bucket, &value) in row.iter().enumerate().take(SKETCH_LEN) {
            let hash = first
                .wrapping_add(bucket as u32)
                .wrapping_mul(SIGN_MIXERS[0]);
            let hash = (hash ^ hash >> 16).wrapping_mul(SIGN_MIXERS[1]);
            let hash = (hash ^ hash >> 16).wrapping_mul(SIGN_MIXERS[2]);
            let value = value * scale;
            sums[bucket] += if hash >> 31 == 1 { -value } else { value };
            squares[bucket] += value * value;
        }
        first = first.wrapping_add(SKETCH_LEN as u32);
    }
    [sums, squares]
}
