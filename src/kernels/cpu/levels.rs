//! Maps values to codes and back, given a column's bounds.

use fearless_simd::prelude::*;

use super::vector::{Floats, Real, Word, Words, load_partial, low_bits, store_partial};
use crate::layout::{RecordFormat, Statistic, WriteMode};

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
        let cell = match range < T::of(RecordFormat::MIN_RANGE.into()) {
            true => T::zero(),
            false => range / T::of(format.cells() as f64),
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
    /// `codes` needs a spare vector at its end.
    #[inline(always)]
    pub fn encode<S: Simd>(
        &self,
        simd: S,
        statistic: Statistic,
        values: &mut [T],
        codes: &mut [Word<T>],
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
            let ones = Floats::<T, S>::from_bits(Words::<T, S>::splat(simd, low_bits::<T>(1)));
            encode_each::<S, T>(
                simd,
                values,
                codes,
                #[inline(always)]
                |v| {
                    let is_high = v.simd_ge(threshold);
                    (
                        is_high.select(ones, zeros).to_bits(),
                        v - is_high.select(high, low),
                    )
                },
            );
        } else {
            let top = T::of(self.format.top_code() as f64);
            let per_cell = match self.cell == T::zero() {
                true => T::zero(),
                false => top / (self.upper - self.lower),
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

    /// Decodes one code per value. `codes` needs a spare vector at its end.
    #[inline(always)]
    pub fn decode<S: Simd>(&self, simd: S, codes: &[Word<T>], values: &mut [T], mode: WriteMode) {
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
    codes: &mut [Word<T>],
    encode: impl Fn(Floats<T, S>) -> (Words<T, S>, Floats<T, S>),
) {
    let lanes = Floats::<T, S>::LEN;
    let whole = values.len() / lanes * lanes;
    let (body, tail) = values.split_at_mut(whole);
    for (values, codes) in body
        .chunks_exact_mut(lanes)
        .zip(codes.chunks_exact_mut(lanes))
    {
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
    codes: &[Word<T>],
    values: &mut [T],
    mode: WriteMode,
    decode: impl Fn(Words<T, S>) -> Floats<T, S>,
) {
    let lanes = Floats::<T, S>::LEN;
    let whole = values.len() / lanes * lanes;
    let (body, tail) = values.split_at_mut(whole);
    for (values, codes) in body.chunks_exact_mut(lanes).zip(codes.chunks_exact(lanes)) {
        let mut decoded = decode(Words::<T, S>::from_slice(simd, codes));
        if mode == WriteMode::Add {
            decoded += Floats::<T, S>::from_slice(simd, values);
        }
        decoded.store_slice(values);
    }
    if !tail.is_empty() {
        let mut decoded = decode(Words::<T, S>::from_slice(simd, &codes[whole..][..lanes]));
        if mode == WriteMode::Add {
            decoded += load_partial::<S, Floats<T, S>>(simd, tail);
        }
        store_partial(decoded, tail);
    }
}
