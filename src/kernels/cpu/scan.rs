//! One read-only pass for a tensor's largest magnitude and a checksum.

use fearless_simd::{Level, dispatch, prelude::*};
use num_traits::WrappingAdd;

use super::prefetch::{PAGE_BYTES, prefetch};
use super::tasks;
use super::vector::{Real, Word, Words, load_partial, low_bits};
use crate::layout::scan_parts;

/// For each part, the largest bit pattern without its sign and the wrapping sum of all patterns.
pub(crate) fn scan<T: Real>(level: Level, values: &[T]) -> Vec<Word<T>> {
    let parts = scan_parts(values.len());
    let words: &[Word<T>] = bytemuck::cast_slice(values);
    let edge = |part: usize| (part * words.len().div_ceil(parts)).min(words.len());
    let parts = (0..parts).map(|part| &words[edge(part)..edge(part + 1)]);
    let scan = |part| dispatch!(level, simd => scan_part::<_, T>(simd, part));
    tasks::run(words.len(), parts, scan).into_flattened()
}

#[inline(always)]
fn scan_part<S: Simd, T: Real>(simd: S, words: &[Word<T>]) -> [Word<T>; 2] {
    let magnitude = low_bits::<T>(8 * size_of::<T>() as u32 - 1);
    let vectors = words.chunks_exact(Words::<T, S>::LEN);
    let mut sum: Words<T, S> = load_partial(simd, vectors.remainder());
    let mut largest = sum & magnitude;
    for words in vectors {
        prefetch(words.as_ptr().wrapping_byte_add(PAGE_BYTES));
        let words = Words::<T, S>::from_slice(simd, words);
        largest = largest.max(words & magnitude);
        sum += words;
    }
    let lanes = sum.as_slice().iter();
    let sum = lanes.fold(Word::<T>::default(), |sum, lane| sum.wrapping_add(lane));
    [largest.reduce_max(), sum]
}
