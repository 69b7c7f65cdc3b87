//! The many-rows int8 kernel for every instruction set.
//!
//! Winograd's identity, `x0*w0 + x1*w1 = (x0 + w1)*(x1 + w0) - x0*x1 - w0*w1`, trades half of the
//! multiplies for additions, which more of a core's ports can do. The last two terms are worked
//! out once per row and once per channel. Sums may wrap on the way, and end up exact.

use fearless_simd::{i16x32, i32x16, prelude::*};

use super::portable::{signed_bytes, split_bytes};
use super::tile::{Dot, Lines, Sums, sweep};
use crate::kernels::cpu::panels::{LANES, Step};
use crate::kernels::cpu::prefetch::prefetch;

/// Widened, this many steps fill half of a 32 KiB L1 cache.
const WINDOW: usize = 128;

/// Rows with each word split into its even and its odd bytes.
pub(super) struct SplitRows {
    words: Vec<[i32; 2]>,
    len: usize,
    /// Each row's `-sum(x0 * x1)`, at which its sums start.
    pub starts: Vec<i32>,
}

impl SplitRows {
    #[inline(always)]
    pub fn new(rows: Lines<i32>) -> Self {
        let mut words = vec![[0; 2]; rows.count * rows.len];
        let mut starts = Vec::with_capacity(rows.count);
        for (row, words) in words.chunks_mut(rows.len).enumerate() {
            let mut start = 0i32;
            for (split, &word) in words.iter_mut().zip(rows.line(row)) {
                let [a, b, c, d] = [
                    word << 24 >> 24,
                    word << 16 >> 24,
                    word << 8 >> 24,
                    word >> 24,
                ];
                *split = [a & 0xffff | c << 16, b & 0xffff | d << 16];
                start -= a * b + c * d;
            }
            starts.push(start);
        }
        let len = rows.len;
        Self { words, len, starts }
    }

    #[inline(always)]
    pub fn add_products<S: Simd>(&self, simd: S, panels: Lines<Step>, sums: &mut [Sums<i32>]) {
        let rows = Lines::new(&self.words, self.len);
        let mut widened = [[i16x32::splat(simd, 0); 2]; WINDOW];
        for (panel, sums) in sums.chunks_mut(rows.count).enumerate() {
            for (window, steps) in panels.line(panel).chunks(WINDOW).enumerate() {
                let mut channel_terms = i32x16::splat(simd, 0);
                for (split, step) in widened.iter_mut().zip(steps) {
                    prefetch(std::ptr::from_ref(step).wrapping_add(WINDOW));
                    *split = split_bytes(signed_bytes(simd, step));
                    channel_terms += split[0].pairwise_dot_product(split[1]);
                }
                let rows = rows.window(window * WINDOW, WINDOW);
                let panel = Lines::new(&widened[..steps.len()], steps.len());
                // With AVX2, four rows take 8 registers, the weights 4, and a product the rest.
                sweep::<_, 4, 1, 1>(Winograd(channel_terms), rows, panel, sums);
            }
        }
    }
}

/// Holds each channel's `sum(w0 * w1)`.
#[derive(Clone, Copy)]
struct Winograd<S: Simd>(i32x16<S>);

impl<S: Simd> Dot for Winograd<S> {
    type Word = [i32; 2];
    type Step = [i16x32<S>; 2];
    type Sum = i32;
    type Weights = [i16x32<S>; 2];
    type Running = i32x16<S>;

    #[inline(always)]
    fn start(self, sums: &[i32; LANES]) -> i32x16<S> {
        i32x16::load_array_ref(self.0.simd, sums) - self.0
    }

    #[inline(always)]
    fn load(self, step: &Self::Step) -> Self::Weights {
        *step
    }

    #[inline(always)]
    fn add(self, sums: i32x16<S>, word: &[i32; 2], weights: Self::Weights) -> i32x16<S> {
        let even: i16x32<S> = i32x16::splat(self.0.simd, word[0]).bitcast();
        let odd: i16x32<S> = i32x16::splat(self.0.simd, word[1]).bitcast();
        sums + (even + weights[1]).pairwise_dot_product(odd + weights[0])
    }

    #[inline(always)]
    fn finish(self, running: i32x16<S>, sums: &mut Sums<i32>) {
        running.store_array(sums);
    }
}
