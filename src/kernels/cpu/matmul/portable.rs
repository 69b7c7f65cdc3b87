//! Integer kernels for every instruction set, on products of 16-bit pairs. Their sums are 64 bits
//! wide, so they take rows of any length.

use fearless_simd::{i16x32, i32x16, prelude::*};

use super::tile::{Dot, Sums};
use crate::kernels::cpu::panels::{Step, flipped_bits};
use crate::layout::Width;

/// A step of int8 weights, without the 128 that it is kept with.
#[inline(always)]
pub(crate) fn signed_bytes<S: Simd>(simd: S, step: &Step) -> i32x16<S> {
    i32x16::load_array_ref(simd, step) ^ flipped_bits(Width::I8)
}

/// The even and the odd bytes of each word, as 16-bit pairs.
#[inline(always)]
pub(crate) fn split_bytes<S: Simd>(words: i32x16<S>) -> [i16x32<S>; 2] {
    let pairs: i16x32<S> = words.bitcast();
    [(pairs << 8) >> 8, pairs >> 8]
}

#[derive(Clone, Copy)]
pub(super) struct Int8<S>(pub S);

impl<S: Simd> Dot for Int8<S> {
    type Word = i32;
    type Step = Step;
    type Sum = i64;
    type Weights = [i16x32<S>; 2];
    type Running = i32x16<S>;

    const SPAN: usize = Width::I32_ROW_WORDS;

    #[inline(always)]
    fn start(self, _: &Sums<i64>) -> i32x16<S> {
        i32x16::splat(self.0, 0)
    }

    #[inline(always)]
    fn load(self, step: &Step) -> Self::Weights {
        split_bytes(signed_bytes(self.0, step))
    }

    #[inline(always)]
    fn add(self, sums: i32x16<S>, &word: &i32, weights: Self::Weights) -> i32x16<S> {
        let [even, odd] = split_bytes(i32x16::splat(self.0, word));
        sums + even.pairwise_dot_product(weights[0]) + odd.pairwise_dot_product(weights[1])
    }

    #[inline(always)]
    fn finish(self, running: i32x16<S>, sums: &mut Sums<i64>) {
        for (sum, part) in sums.iter_mut().zip(running.to_array()) {
            *sum += i64::from(part);
        }
    }
}

/// One pair of products all but fills an i32. So this keeps the sum modulo 2^32, and beside it the
/// sum of the pairs' upper halves, from which the lost bits follow.
#[derive(Clone, Copy)]
pub(super) struct Int16<S>(pub S);

impl<S: Simd> Dot for Int16<S> {
    type Word = i32;
    type Step = Step;
    type Sum = i64;
    type Weights = i16x32<S>;
    type Running = [i32x16<S>; 2];

    /// Both the upper and the lower halves then add up within 32 bits.
    const SPAN: usize = 1 << 16;

    #[inline(always)]
    fn start(self, _: &Sums<i64>) -> Self::Running {
        [i32x16::splat(self.0, 0); 2]
    }

    #[inline(always)]
    fn load(self, step: &Step) -> i16x32<S> {
        i32x16::load_array_ref(self.0, step).bitcast()
    }

    #[inline(always)]
    fn add(
        self,
        [wrapped, upper]: Self::Running,
        &word: &i32,
        weights: i16x32<S>,
    ) -> Self::Running {
        let pair: i16x32<S> = i32x16::splat(self.0, word).bitcast();
        let products = pair.pairwise_dot_product(weights);
        [wrapped + products, upper + (products >> 16)]
    }

    #[inline(always)]
    fn finish(self, [wrapped, upper]: Self::Running, sums: &mut Sums<i64>) {
        let halves = upper.to_array().into_iter();
        let halves = halves.zip((wrapped - (upper << 16)).to_array());
        for (sum, (upper, lower)) in sums.iter_mut().zip(halves) {
            *sum += (i64::from(upper) << 16) + i64::from(lower as u32);
        }
    }
}
