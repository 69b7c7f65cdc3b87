//! One read-only pass for a tensor's largest magnitude, and its checksum or the sum of its squares.

use fearless_simd::{Level, dispatch, prelude::*};
use num_traits::WrappingAdd;

use super::prefetch::{PAGE_BYTES, prefetch};
use super::tasks;
use super::vector::{Floats, Real, Word, Words, load_partial, low_bits};
use crate::layout::{ScanSum, scan_parts};

/// For each part, the largest bit pattern without its sign, and the bits of its `sum`.
pub(crate) fn scan<T: Real>(level: Level, values: &[T], sum: ScanSum) -> Vec<Word<T>> {
    let parts = scan_parts(values.len());
    let words: &[Word<T>] = bytemuck::cast_slice(values);
    let edge = |part: usize| (part * words.len().div_ceil(parts)).min(words.len());
    let scan = |part: usize| {
        let (start, words) = (edge(part), &words[edge(part)..edge(part + 1)]);
        dispatch!(level, simd => match sum {
            ScanSum::Nothing => [pass::<_, T>(simd, words, #[inline(always)] |_| {}).0, 0.into()],
            ScanSum::Checksum => checksum::<_, T>(simd, words, start as u32),
            ScanSum::Squares => squares::<_, T>(simd, words),
        })
    };
    tasks::run(words.len(), 0..parts, scan).into_flattened()
}

/// Shows `visit` each whole vector. Returns the largest magnitude, and the words that are left
/// over, filled up with zeros.
#[inline(always)]
fn pass<S: Simd, T: Real>(
    simd: S,
    words: &[Word<T>],
    mut visit: impl FnMut(Words<T, S>),
) -> (Word<T>, Words<T, S>) {
    let magnitude = low_bits::<T>(8 * size_of::<T>() as u32 - 1);
    let vectors = words.chunks_exact(Words::<T, S>::LEN);
    let rest: Words<T, S> = load_partial(simd, vectors.remainder());
    let mut largest = rest & magnitude;
    for words in vectors {
        prefetch(words.as_ptr().wrapping_byte_add(PAGE_BYTES));
        let words = Words::<T, S>::from_slice(simd, words);
        largest = largest.max(words & magnitude);
        visit(words);
    }
    (largest.reduce_max(), rest)
}

#[inline(always)]
fn squares<S: Simd, T: Real>(simd: S, words: &[Word<T>]) -> [Word<T>; 2] {
    let mut sums = Floats::<T, S>::splat(simd, T::zero());
    let (largest, rest) = pass::<S, T>(
        simd,
        words,
        #[inline(always)]
        |words| {
            let values: Floats<T, S> = words.bitcast();
            sums += values * values;
        },
    );
    let rest: Floats<T, S> = rest.bitcast();
    [largest, bytemuck::cast((sums + rest * rest).reduce_sum())]
}

/// `start` is the index of the first word in its tensor.
#[inline(always)]
fn checksum<S: Simd, T: Real>(simd: S, words: &[Word<T>], start: u32) -> [Word<T>; 2] {
    let lanes = Words::<T, S>::LEN;
    let factor = Word::<T>::from(ScanSum::INDEX_FACTOR);
    let index_of = |lane: usize| start.wrapping_add(lane as u32).into();
    let mut keys = Words::<T, S>::from_fn(simd, index_of) * factor;
    let stride = Words::<T, S>::splat(simd, (lanes as u32).into()) * factor;
    let mut sums = Words::<T, S>::splat(simd, 0.into());
    let (largest, rest) = pass::<S, T>(
        simd,
        words,
        #[inline(always)]
        |words| {
            sums += mixed::<S, T>(words + keys);
            keys += stride;
        },
    );
    let rest = mixed::<S, T>(rest + keys);
    let hashes = (sums.as_slice().iter()).chain(&rest.as_slice()[..words.len() % lanes]);
    let sum = hashes.fold(Word::<T>::default(), |sum, hash| sum.wrapping_add(hash));
    [largest, sum]
}

#[inline(always)]
fn mixed<S: Simd, T: Real>(mut words: Words<T, S>) -> Words<T, S> {
    let half = 4 * size_of::<T>() as u32;
    for mixer in ScanSum::MIXERS {
        words = (words ^ (words >> half)) * Word::<T>::from(mixer);
    }
    words ^ (words >> half)
}
