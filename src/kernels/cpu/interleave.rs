//! Packs codes into words and back. With `n` words, code `i` is slot `i / n` of word `i % n`.
//!
//! Whole vectors go first, then narrow ones, since a short column has few words.

use fearless_simd::prelude::*;

use super::vector::{FewWords, Real, Word, Words, low_bits};

/// Packs `slots * words.len()` codes.
#[inline(always)]
pub(super) fn pack<S: Simd, T: Real>(
    simd: S,
    codes: &[Word<T>],
    bits: u32,
    slots: usize,
    words: &mut [Word<T>],
) {
    let done = pack_vectors::<S, Words<T, S>>(simd, codes, bits, slots, words, 0);
    let done = pack_vectors::<S, FewWords<T, S>>(simd, codes, bits, slots, words, done);
    for index in done..words.len() {
        let mut word = codes[index];
        for slot in 1..slots {
            word |= codes[slot * words.len() + index] << (slot * bits as usize);
        }
        words[index] = word;
    }
}

/// Packs as many vectors as fit from word `index` on, and returns the next word.
#[inline(always)]
fn pack_vectors<S: Simd, V: SimdInt<S>>(
    simd: S,
    codes: &[V::Element],
    bits: u32,
    slots: usize,
    words: &mut [V::Element],
    mut index: usize,
) -> usize {
    while index + V::LEN <= words.len() {
        let mut word = V::from_slice(simd, &codes[index..][..V::LEN]);
        for slot in 1..slots {
            let code = V::from_slice(simd, &codes[slot * words.len() + index..][..V::LEN]);
            word |= code << (slot as u32 * bits);
        }
        word.store_slice(&mut words[index..][..V::LEN]);
        index += V::LEN;
    }
    index
}

/// Unpacks the first `slots` slots of every word.
#[inline(always)]
pub(super) fn unpack<S: Simd, T: Real>(
    simd: S,
    words: &[Word<T>],
    bits: u32,
    slots: usize,
    codes: &mut [Word<T>],
) {
    let mask = low_bits::<T>(bits);
    let done = unpack_vectors::<S, Words<T, S>>(simd, words, (bits, mask), slots, codes, 0);
    let done = unpack_vectors::<S, FewWords<T, S>>(simd, words, (bits, mask), slots, codes, done);
    for index in done..words.len() {
        for slot in 0..slots {
            codes[slot * words.len() + index] = (words[index] >> (slot * bits as usize)) & mask;
        }
    }
}

#[inline(always)]
fn unpack_vectors<S: Simd, V: SimdInt<S>>(
    simd: S,
    words: &[V::Element],
    (bits, mask): (u32, V::Element),
    slots: usize,
    codes: &mut [V::Element],
    mut index: usize,
) -> usize {
    while index + V::LEN <= words.len() {
        let word = V::from_slice(simd, &words[index..][..V::LEN]);
        for slot in 0..slots {
            let code = (word >> (slot as u32 * bits)) & mask;
            code.store_slice(&mut codes[slot * words.len() + index..][..V::LEN]);
        }
        index += V::LEN;
    }
    index
}
