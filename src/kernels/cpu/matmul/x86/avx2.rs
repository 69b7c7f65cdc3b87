//! Exact int8 at full range on AVX2, whose `maddubs` saturates a pair of products at 16 bits.
//!
//! Against weights of up to 255, a pair of inputs is safe if its sum is within 128 of zero. Of
//! normally distributed inputs, only about one pair in fifty is not. The second value of such a pair
//! is *spilled*: taken out of its row, and multiplied on its own afterwards.

use std::arch::x86_64::*;

use crate::kernels::cpu::matmul::tile::{Dot, Lines, Sums, sweep};
use crate::kernels::cpu::panels::Step;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

/// Rows in which no pair can saturate, and what was taken out of them.
pub(crate) struct SafeRows {
    avx2: Avx2,
    words: Vec<i32>,
    len: usize,
    /// Row by row.
    spills: Vec<Spill>,
}

struct Spill {
    row: u16,
    step: u16,
    word: i32,
}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx2").then_some(Self(()))
    }

    pub fn spill(self, rows: Lines<i32>) -> SafeRows {
        // SAFETY: `self` shows that the CPU has AVX2.
        unsafe { SafeRows::new(self, rows) }
    }
}

impl SafeRows {
    #[target_feature(enable = "avx2")]
    fn new(avx2: Avx2, rows: Lines<i32>) -> Self {
        let mut words = vec![0; rows.count * rows.len];
        assert!(rows.count.max(rows.len) <= u16::MAX.into());
        let mut spills = Vec::new();
        for (index, safe) in words.chunks_mut(rows.len).enumerate() {
            let row = rows.line(index);
            let pairs = bytemuck::cast_slice::<_, i16>(row);
            for (safe, &pair) in bytemuck::cast_slice_mut(safe).iter_mut().zip(pairs) {
                let sum = (pair << 8 >> 8) + (pair >> 8);
                *safe = if sum.abs() > 128 { pair & 0xff } else { pair };
            }
            for (block, (row, safe)) in row.chunks(64).zip(safe.chunks(64)).enumerate() {
                let mut changed = 0u64;
                for (step, (word, safe)) in row.iter().zip(safe).enumerate() {
                    changed |= u64::from(word != safe) << step;
                }
                while changed != 0 {
                    let step = changed.trailing_zeros() as usize;
                    spills.push(Spill {
                        row: index as u16,
                        step: (64 * block + step) as u16,
                        word: row[step] ^ safe[step],
                    });
                    changed &= changed - 1;
                }
            }
        }
        let len = rows.len;
        Self {
            avx2,
            words,
            len,
            spills,
        }
    }

    /// Whether so much was spilled that Winograd's kernel is faster for many rows.
    pub fn is_crowded(&self) -> bool {
        4 * self.spills.len() > self.words.len()
    }

    pub fn add_products(&self, panels: Lines<Step>, sums: &mut [Sums<i32>]) {
        // SAFETY: `self.avx2` shows that the CPU has AVX2.
        unsafe { self.add_with_avx2(panels, sums) }
    }

    #[target_feature(enable = "avx2")]
    fn add_with_avx2(&self, panels: Lines<Step>, sums: &mut [Sums<i32>]) {
        let (dot, rows) = (self.avx2, Lines::new(&self.words, self.len));
        // Four rows take 8 of the 16 registers, which leaves room for products in flight.
        sweep::<_, 4, 1, 4>(dot, rows, panels, sums);

        for spills in self.spills.chunk_by(|a, b| a.row == b.row) {
            let row = usize::from(spills[0].row);
            for panel in 0..panels.count {
                let (steps, sums) = (panels.line(panel), &mut sums[panel * rows.count + row]);
                let mut running = dot.start(sums);
                for Spill { step, word, .. } in spills {
                    running = dot.add(running, word, dot.load(&steps[usize::from(*step)]));
                }
                dot.finish(running, sums);
            }
        }
    }
}

impl Dot for Avx2 {
    i32_lanes_in!([__m256i; 2]);

    #[inline(always)]
    fn add(self, sums: Self::Running, &word: &i32, weights: Self::Weights) -> Self::Running {
        // SAFETY: `self` shows that the CPU has AVX2.
        unsafe {
            let (word, ones) = (_mm256_set1_epi32(word), _mm256_set1_epi16(1));
            let low = _mm256_madd_epi16(_mm256_maddubs_epi16(weights[0], word), ones);
            let high = _mm256_madd_epi16(_mm256_maddubs_epi16(weights[1], word), ones);
            [
                _mm256_add_epi32(sums[0], low),
                _mm256_add_epi32(sums[1], high),
            ]
        }
    }
}
