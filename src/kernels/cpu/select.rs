//! Finds a column's k largest magnitudes, exactly and in linear time.
//!
//! One pass keeps the largest magnitude in each of about 2k groups. At least k values reach the
//! k-th largest of those, and usually few more, so a second pass gathers them as candidates.
//! Magnitudes are compared as bit patterns, called keys, which puts NaN above infinity.

use fearless_simd::prelude::*;

use super::prefetch::prefetch;
use super::range::Input;
use super::vector::{Floats, Real, Word, Words, load_partial, low_bits, mask_words, store_partial};

/// Up to this many keys, comparing all pairs beats a selection with its branches.
const FEW_KEYS: usize = 48;
/// The masks of 64 values that are made before any is read.
const STRETCH: usize = 8;
/// A mask with more bits than this is likely to be full of ties.
const FEW_BITS: u32 = 8;

#[inline(always)]
fn magnitude_bits<T: Real>() -> Word<T> {
    low_bits::<T>(8 * size_of::<T>() as u32 - 1)
}

/// Adds `input` to `values`, and appends to `maxima` the largest key in each of `groups` or more
/// groups. Groups are strided, so that sorted input gives a tight bound too.
#[inline(always)]
pub(super) fn add_and_group<S: Simd, T: Real>(
    simd: S,
    input: Input<T>,
    values: &mut [T],
    groups: usize,
    maxima: &mut Vec<Word<T>>,
) {
    let (len, lanes, start) = (values.len(), Floats::<T, S>::LEN, maxima.len());
    let stride = groups.clamp(1, len).next_multiple_of(lanes);
    maxima.resize(start + stride, Default::default());

    let whole = len / lanes * lanes;
    let (body, tail) = values.split_at_mut(whole);
    let (mut group, mut lone) = (0, Words::<T, S>::splat(simd, Default::default()));
    for (sums, added) in body
        .chunks_exact_mut(lanes)
        .zip(input.addend.chunks_exact(lanes))
    {
        prefetch(added.as_ptr().wrapping_add(len));
        let sum = Floats::<T, S>::from_slice(simd, added)
            + Floats::<T, S>::from_slice(simd, sums) * input.scale;
        sum.store_slice(sums);
        if stride == lanes {
            // Through memory, each vector would wait for the last one's store.
            lone = lone.max(sum.to_bits() & magnitude_bits::<T>());
            continue;
        }
        raise::<S, T>(simd, &mut maxima[start + group..][..lanes], sum);
        group = if group + lanes == stride {
            0
        } else {
            group + lanes
        };
    }
    raise::<S, T>(simd, &mut maxima[start..][..lanes], lone.bitcast());
    if !tail.is_empty() {
        let added: Floats<T, S> = load_partial(simd, &input.addend[whole..]);
        let sum = added + load_partial::<S, Floats<T, S>>(simd, tail) * input.scale;
        store_partial(sum, tail);
        raise::<S, T>(simd, &mut maxima[start + group..][..lanes], sum);
    }
}

#[inline(always)]
fn raise<S: Simd, T: Real>(simd: S, maxima: &mut [Word<T>], values: Floats<T, S>) {
    let keys = values.to_bits() & magnitude_bits::<T>();
    keys.max(Words::<T, S>::from_slice(simd, maxima))
        .store_slice(maxima);
}

/// The k-th largest of `keys`, counting from 1, or zero if there are fewer. It may reorder them.
#[inline(always)]
pub(super) fn kth_largest<S: Simd, T: Real>(simd: S, keys: &mut Vec<Word<T>>, k: usize) -> Word<T> {
    let len = keys.len();
    if len < k {
        return Default::default();
    }
    if len > FEW_KEYS {
        return *keys.select_nth_unstable(len - k).1;
    }
    let lanes = Words::<T, S>::LEN;
    keys.resize(len.next_multiple_of(lanes), Default::default());
    let zeros = Words::<T, S>::splat(simd, Default::default());
    let k: Word<T> = num_traits::cast(k).unwrap_or_default();
    let mut lowest = !zeros;
    for vector in keys.chunks_exact(lanes) {
        let vector = Words::<T, S>::from_slice(simd, vector);
        let mut above = zeros;
        for &key in &keys[..len] {
            // A set lane is minus one.
            above -= mask_words::<S, T>(vector.simd_lt(key));
        }
        lowest = lowest.min(vector | mask_words::<S, T>(above.simd_ge(k)));
    }
    lowest.reduce_min()
}

#[inline(always)]
pub(super) fn key_of<T: Real>(value: T) -> Word<T> {
    bytemuck::cast::<T, Word<T>>(value) & magnitude_bits::<T>()
}

/// Appends `first` plus the index of each value whose key reaches `bound`.
///
/// Once `k` are in, the later ones that only equal the bound cannot win, and crowds of them are left out. That
/// keeps constant input cheap.
#[inline(always)]
pub(super) fn gather<S: Simd, T: Real>(
    simd: S,
    values: &[T],
    first: usize,
    (bound, k): (Word<T>, usize),
    candidates: &mut Vec<u32>,
) {
    let (enough, raised) = (candidates.len() + k, bound + low_bits::<T>(1));
    let words = bytemuck::cast_slice::<T, Word<T>>(values);
    for start in (0..words.len()).step_by(64 * STRETCH) {
        // A branch on each mask would be a guess, so those that are not empty are listed first.
        let (mut masks, mut count) = ([(0, 0); STRETCH], 0);
        for place in (start..words.len()).step_by(64).take(STRETCH) {
            masks[count] = (place, reaching::<S, T>(simd, &words[place..], bound));
            count += usize::from(masks[count].1 != 0);
        }
        for &(place, mut reached) in &masks[..count] {
            if reached.count_ones() > FEW_BITS && candidates.len() >= enough {
                reached = reaching::<S, T>(simd, &words[place..], raised);
            }
            while reached != 0 {
                candidates.push((first + place) as u32 + reached.trailing_zeros());
                reached &= reached - 1;
            }
        }
    }
}

/// A bit for each of the first 64 words, which is set if its key reaches `bound`.
#[inline(always)]
fn reaching<S: Simd, T: Real>(simd: S, words: &[Word<T>], bound: Word<T>) -> u64 {
    let (lanes, mut reached, mut padded) = (Words::<T, S>::LEN, 0, None);
    let whole = words.first_chunk().unwrap_or_else(|| {
        let padded = padded.insert([Default::default(); 64]);
        padded[..words.len()].copy_from_slice(words);
        padded
    });
    for (vector, words) in whole.chunks_exact(lanes).enumerate() {
        // The first pass asks only for the next addend.
        prefetch(words.as_ptr().wrapping_add(64 * STRETCH));
        let keys = Words::<T, S>::from_slice(simd, words) & magnitude_bits::<T>();
        reached |= keys.simd_ge(bound).to_bitmask() << (vector * lanes);
    }
    reached & u64::MAX >> (64 - words.len().min(64))
}

/// Keeps the `k` candidates of largest magnitude, in order. Ties go to the lower index.
#[inline(always)]
pub(super) fn keep_largest<S: Simd, T: Real>(
    simd: S,
    values: &[T],
    k: usize,
    candidates: &mut Vec<u32>,
    keys: &mut Vec<Word<T>>,
) {
    if candidates.len() == k {
        return;
    }
    let key = |index: u32| key_of(values[index as usize]);
    keys.clear();
    keys.extend(candidates.iter().map(|&index| key(index)));
    let threshold = kth_largest::<S, T>(simd, keys, k);
    let mut ties_left = k - keys.iter().filter(|&&key| key > threshold).count();

    let mut kept = 0;
    for position in 0..candidates.len() {
        let index = candidates[position];
        let wins_tie = (key(index) == threshold) & (ties_left > 0);
        ties_left -= usize::from(wins_tie);
        candidates[kept] = index;
        kept += usize::from((key(index) > threshold) | wins_tie);
    }
    candidates.truncate(kept);
}
