//! Maps values to codes and back, given a column's bounds.

use fearless_simd::prelude::*;

use super::prefetch::{PAGE_BYTES, prefetch};
use super::vector::{Floats, Real, Word, Words, load_partial, low_bits, mask_words, store_partial};
use crate::layout::{RecordFormat, Statistic, WriteMode};

/// Where the codes are, or go. `W` is a slice of words.
pub(super) enum Codes<W> {
    /// One to a word, with a spare vector at the end.
    Loose(W),
    /// In a record, which saves a pass. Only for columns that [`fit_vectors`].
    Packed { words: W, bits: u32 },
}

/// Whether a column's words are whole vectors, and its values fill every slot that they reach.
#[inline(always)]
pub(super) fn fit_vectors<S: Simd, T: Real>(len: usize, words: usize) -> bool {
    words.is_multiple_of(Floats::<T, S>::LEN) && len.is_multiple_of(words)
}

/// At full width there is one slot, and a shift by the whole word would overflow.
#[inline(always)]
fn slot_shift<T>(bits: u32) -> u32 {
    bits % (8 * size_of::<T>() as u32)
}

#[derive(Clone, Copy)]
pub(super) struct Levels<T> {
    format: RecordFormat,
    lower: T,
    upper: T,
    /// The width of a cell.
    cell: T,
}

impl<T: Real> Levels<T> {
    #[inline(always)]
    pub fn new(format: RecordFormat, (lower, upper): (T, T)) -> Self {
        let range = upper - lower;
        let cell = if range < T::of(RecordFormat::MIN_RANGE.into()) {
            T::zero()
        } else {
            range / T::of(format.cells() as f64)
        };
        Self {
            format,
            lower,
            upper,
            cell,
        }
    }

    #[inline(always)]
    fn value_of<S: Simd>(&self, code: Floats<T, S>) -> Floats<T, S> {
        (code + T::of(0.5)) * self.cell + self.lower
    }

    #[inline(always)]
    fn one_bit_values<S: Simd>(&self, simd: S) -> (Floats<T, S>, Floats<T, S>) {
        let low = self.value_of::<S>(Floats::<T, S>::splat(simd, T::zero()));
        (
            low,
            self.value_of::<S>(Floats::<T, S>::splat(simd, T::one())),
        )
    }

    /// Writes each value's code, and leaves in `values` what the code fails to carry.
    #[inline(always)]
    pub fn encode<S: Simd>(
        &self,
        simd: S,
        statistic: Statistic,
        values: &mut [T],
        codes: Codes<&mut [Word<T>]>,
    ) {
        let zeros = Floats::<T, S>::splat(simd, T::zero());
        if self.format.is_verbatim() {
            encode_each::<S, T>(
                simd,
                values,
                codes,
                #[inline(always)]
                |v| (v.to_bits(), zeros),
            );
        } else if self.format.bits == 1 {
            let threshold = match statistic {
                Statistic::SplitAtZero => T::zero(),
                _ => T::of(0.5) * (self.upper + self.lower),
            };
            let (low, high) = self.one_bit_values(simd);

            encode_each::<S, T>(
                simd,
                values,
                codes,
                #[inline(always)]
                |v| {
                    let is_high = v.simd_ge(threshold);
                    (
                        mask_words::<S, T>(is_high) & low_bits::<T>(1),
                        v - is_high.select(high, low),
                    )
                },
            );
        } else {
            let top = T::of(self.format.top_code() as f64);
            let per_cell = if self.cell == T::zero() {
                T::zero()
            } else {
                top / (self.upper - self.lower)
            };
            let (tops, mask) = (
                Floats::<T, S>::splat(simd, top),
                low_bits::<T>(self.format.bits),
            );
            encode_each::<S, T>(
                simd,
                values,
                codes,
                #[inline(always)]
                |v| {
                    // The `min` is for ranges so narrow that `per_cell` overflows.
                    let code = ((v - self.lower) * per_cell).min(tops);
                    let code = v.simd_ge(self.upper).select(tops, code);
                    let code = v.simd_gt(self.lower).select(code, zeros).floor();
                    (
                        (code + T::WHOLE).to_bits() & mask,
                        v - self.value_of::<S>(code),
                    )
                },
            );
        }
    }

    /// Decodes one code per value.
    #[inline(always)]
    pub fn decode<S: Simd>(
        &self,
        simd: S,
        codes: Codes<&[Word<T>]>,
        values: &mut [T],
        mode: WriteMode,
    ) {
        if self.format.is_verbatim() {
            decode_each::<S, T>(
                simd,
                codes,
                values,
                mode,
                #[inline(always)]
                |code| Floats::<T, S>::from_bits(code),
            );
        } else if self.format.bits == 1 {
            let (low, high) = self.one_bit_values(simd);
            decode_each::<S, T>(
                simd,
                codes,
                values,
                mode,
                #[inline(always)]
                |code| code.simd_eq(Word::<T>::default()).select(low, high),
            );
        } else {
            let whole = Floats::<T, S>::splat(simd, T::WHOLE);
            decode_each::<S, T>(
                simd,
                codes,
                values,
                mode,
                #[inline(always)]
                |code| {
                    self.value_of::<S>(Floats::<T, S>::from_bits(code | whole.to_bits()) - whole)
                },
            );
        }
    }
}

#[inline(always)]
fn encode_each<S: Simd, T: Real>(
    simd: S,
    values: &mut [T],
    codes: Codes<&mut [Word<T>]>,
    encode: impl Fn(Floats<T, S>) -> (Words<T, S>, Floats<T, S>),
) {
    let (len, lanes) = (values.len(), Floats::<T, S>::LEN);
    let codes = match codes {
        Codes::Loose(codes) => codes,
        Codes::Packed { words, bits } => {
            let (count, shift) = (words.len(), slot_shift::<T>(bits));
            let mut ahead = values.as_ptr_range().end;
            for (index, words) in words.chunks_exact_mut(lanes).enumerate() {
                let mut word = Words::<T, S>::splat(simd, Default::default());
                for slot in values.chunks_exact_mut(count).rev() {
                    let values = &mut slot[index * lanes..][..lanes];
                    // In address order, which memory serves faster than the order of this loop.
                    prefetch(ahead);
                    ahead = ahead.wrapping_add(lanes);
                    let (code, left_over) = encode(Floats::<T, S>::from_slice(simd, values));
                    left_over.store_slice(values);
                    word = (word << shift) | code;
                }
                word.store_slice(words);
            }
            return;
        }
    };
    let whole = len / lanes * lanes;
    let (body, tail) = values.split_at_mut(whole);
    for (values, codes) in body
        .chunks_exact_mut(lanes)
        .zip(codes.chunks_exact_mut(lanes))
    {
        prefetch(values.as_ptr().wrapping_add(len));
        let (code, left_over) = encode(Floats::<T, S>::from_slice(simd, values));
        code.store_slice(codes);
        left_over.store_slice(values);
    }
    if !tail.is_empty() {
        let (code, left_over) = encode(load_partial(simd, tail));
        code.store_slice(&mut codes[whole..][..lanes]);
        store_partial(left_over, tail);
    }
}

#[inline(always)]
fn decode_each<S: Simd, T: Real>(
    simd: S,
    codes: Codes<&[Word<T>]>,
    values: &mut [T],
    mode: WriteMode,
    decode: impl Fn(Words<T, S>) -> Floats<T, S>,
) {
    let lanes = Floats::<T, S>::LEN;
    let distance = size_of_val(values).max(PAGE_BYTES);
    let mut ahead = values.as_ptr().wrapping_byte_add(distance);
    let mut write = {
        #[inline(always)]
        |code, values: &mut [T]| {
            prefetch(ahead);
            ahead = ahead.wrapping_add(lanes);
            let mut decoded = decode(code);
            if mode == WriteMode::Add {
                decoded += Floats::<T, S>::from_slice(simd, values);
            }
            decoded.store_slice(values);
        }
    };
    let codes = match codes {
        Codes::Loose(codes) => codes,
        Codes::Packed { words, bits } => {
            let (mask, shift) = (low_bits::<T>(bits), slot_shift::<T>(bits));
            for (index, word) in words.chunks_exact(lanes).enumerate() {
                let mut word = Words::<T, S>::from_slice(simd, word);
                for slot in values.chunks_exact_mut(words.len()) {
                    write(word & mask, &mut slot[index * lanes..][..lanes]);
                    word >>= shift;
                }
            }
            return;
        }
    };
    let whole = values.len() / lanes * lanes;
    let (body, tail) = values.split_at_mut(whole);
    for (values, codes) in body.chunks_exact_mut(lanes).zip(codes.chunks_exact(lanes)) {
        write(Words::<T, S>::from_slice(simd, codes), values);
    }
    if !tail.is_empty() {
        let mut decoded = decode(Words::<T, S>::from_slice(simd, &codes[whole..][..lanes]));
        if mode == WriteMode::Add {
            decoded += load_partial::<S, Floats<T, S>>(simd, tail);
        }
        store_partial(decoded, tail);
    }
}
