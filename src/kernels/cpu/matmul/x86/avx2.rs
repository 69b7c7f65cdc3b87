//! Exact int8 at full range on AVX2, whose `maddubs` adds a pair of products in 16 bits.
//!
//! The usual kernel widens each such sum with a second multiplication. This one first adds those
//! of two steps, which saves a quarter of the multiplications. [`SafeRows`] rules out overflow.

use std::arch::x86_64::*;

use super::spill::SafeRows;
use crate::kernels::cpu::matmul::tile::{Dot, Lines, Sums, sweep};
use crate::kernels::cpu::panels::Step;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx2").then_some(Self(()))
    }

    pub fn add_products(self, rows: &SafeRows, panels: Lines<Step>, sums: &mut [Sums<i32>]) {
        // SAFETY: `self` shows that the CPU has AVX2.
        unsafe { self.add_with_avx2(rows, panels, sums) }
    }

    #[target_feature(enable = "avx2")]
    fn add_with_avx2(self, rows: &SafeRows, panels: Lines<Step>, sums: &mut [Sums<i32>]) {
        let words = rows.words();
        if rows.are_doubled {
            sweep::<_, 4, 1, 2>(TwoSteps(self), words.in_twos(), panels.in_twos(), sums);
        } else {
            // Four rows take 8 of the 16 registers, which leaves room for products in flight.
            sweep::<_, 4, 1, 4>(self, words, panels, sums);
        }
        let mut panel = 0;
        while panel < panels.count {
            let (rest, sums) = (
                panels.select(panel..panels.count),
                &mut sums[panel * words.count..],
            );
            panel += match rest.count {
                2.. => self.add_spills::<2>(rows, rest, sums),
                _ => self.add_spills::<1>(rows, rest, sums),
            };
        }
    }

    /// Serves the first `PANELS` panels, and returns that number.
    #[allow(clippy::needless_range_loop, reason = "these loops unroll")]
    #[inline(always)]
    fn add_spills<const PANELS: usize>(
        self,
        rows: &SafeRows,
        all_panels: Lines<Step>,
        sums: &mut [Sums<i32>],
    ) -> usize {
        let words = rows.words();
        assert_eq!(words.len, all_panels.len);
        let panels: [&[Step]; PANELS] = std::array::from_fn(|panel| all_panels.line(panel));
        for (row, spills) in rows.spills().enumerate() {
            let mut running = [self.start(&sums[row]); PANELS];
            for panel in 0..PANELS {
                running[panel] = self.start(&sums[panel * words.count + row]);
            }
            for spill in spills {
                let word = bytemuck::cast(spill.pairs);
                for panel in 0..PANELS {
                    // SAFETY: an offset is that of a step of the row, and the panel is as long.
                    let [low, high] = spill.offsets.map(|offset| unsafe {
                        self.load(&*panels[panel].as_ptr().byte_add(offset as usize))
                    });
                    running[panel] = self.add(running[panel], &word, self.join_halves(low, high));
                }
            }
            for panel in 0..PANELS {
                self.finish(running[panel], &mut sums[panel * words.count + row]);
            }
        }
        PANELS
    }

    #[inline(always)]
    fn join_halves(self, low: [__m256i; 2], high: [__m256i; 2]) -> [__m256i; 2] {
        // SAFETY: `self` shows that the CPU has AVX2.
        unsafe {
            [
                _mm256_blend_epi16::<0xaa>(low[0], high[0]),
                _mm256_blend_epi16::<0xaa>(low[1], high[1]),
            ]
        }
    }

    /// The 16-bit sum of each pair of products.
    #[inline(always)]
    fn pair_sums(self, word: i32, weights: [__m256i; 2]) -> [__m256i; 2] {
        // SAFETY: `self` shows that the CPU has AVX2.
        unsafe {
            let word = _mm256_set1_epi32(word);
            [
                _mm256_maddubs_epi16(weights[0], word),
                _mm256_maddubs_epi16(weights[1], word),
            ]
        }
    }

    #[inline(always)]
    fn add_widened(self, sums: [__m256i; 2], narrow: [__m256i; 2]) -> [__m256i; 2] {
        // SAFETY: `self` shows that the CPU has AVX2.
        unsafe {
            let ones = _mm256_set1_epi16(1);
            [
                _mm256_add_epi32(sums[0], _mm256_madd_epi16(narrow[0], ones)),
                _mm256_add_epi32(sums[1], _mm256_madd_epi16(narrow[1], ones)),
            ]
        }
    }
}

impl Dot for Avx2 {
    i32_lanes_in!([__m256i; 2]);

    #[inline(always)]
    fn add(self, sums: Self::Running, &word: &i32, weights: Self::Weights) -> Self::Running {
        self.add_widened(sums, self.pair_sums(word, weights))
    }
}

#[derive(Clone, Copy)]
struct TwoSteps(Avx2);

impl Dot for TwoSteps {
    type Word = [i32; 2];
    type Step = [Step; 2];
    type Sum = i32;
    type Weights = [[__m256i; 2]; 2];
    type Running = [__m256i; 2];

    #[inline(always)]
    fn start(self, sums: &Sums<i32>) -> Self::Running {
        self.0.start(sums)
    }

    #[inline(always)]
    fn load(self, [first, second]: &Self::Step) -> Self::Weights {
        [self.0.load(first), self.0.load(second)]
    }

    #[inline(always)]
    fn add(self, sums: Self::Running, words: &[i32; 2], weights: Self::Weights) -> Self::Running {
        let first = self.0.pair_sums(words[0], weights[0]);
        let second = self.0.pair_sums(words[1], weights[1]);
        // SAFETY: `self.0` shows that the CPU has AVX2.
        let both = unsafe {
            [
                _mm256_add_epi16(first[0], second[0]),
                _mm256_add_epi16(first[1], second[1]),
            ]
        };
        self.0.add_widened(sums, both)
    }

    #[inline(always)]
    fn finish(self, running: Self::Running, sums: &mut Sums<i32>) {
        self.0.finish(running, sums);
    }
}
