//! One instruction multiplies four bytes and adds them to an i32.

use std::arch::x86_64::*;

use crate::kernels::cpu::matmul::tile::{Dot, Lines, Sums, sweep};
use crate::kernels::cpu::panels::Step;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Vnni {
    Wide(Avx512Vnni),
    Narrow(AvxVnni),
}

impl Vnni {
    pub fn supported() -> impl Iterator<Item = Self> {
        let wide = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vnni");
        let narrow = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("avxvnni");
        let wide = wide.then_some(Self::Wide(Avx512Vnni(())));
        wide.into_iter()
            .chain(narrow.then_some(Self::Narrow(AvxVnni(()))))
    }

    pub fn add_products(self, rows: Lines<i32>, panels: Lines<Step>, sums: &mut [Sums<i32>]) {
        // Each tile has enough sums to hide the instruction's latency on two ports.
        #[target_feature(enable = "avx512f,avx512vnni")]
        fn wide(dot: Avx512Vnni, rows: Lines<i32>, panels: Lines<Step>, sums: &mut [Sums<i32>]) {
            sweep::<_, 6, 4, 4>(dot, rows, panels, sums);
        }
        #[target_feature(enable = "avx2,avxvnni")]
        fn narrow(dot: AvxVnni, rows: Lines<i32>, panels: Lines<Step>, sums: &mut [Sums<i32>]) {
            sweep::<_, 6, 1, 4>(dot, rows, panels, sums);
        }
        // SAFETY: each kernel value shows that the CPU has the features of its function.
        unsafe {
            match self {
                Self::Wide(dot) => wide(dot, rows, panels, sums),
                Self::Narrow(dot) => narrow(dot, rows, panels, sums),
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512Vnni(());

impl Dot for Avx512Vnni {
    i32_lanes_in!(__m512i);

    #[inline(always)]
    fn add(self, sums: __m512i, &word: &i32, weights: __m512i) -> __m512i {
        // SAFETY: `self` shows that the CPU has AVX-512 VNNI.
        unsafe { _mm512_dpbusd_epi32(sums, weights, _mm512_set1_epi32(word)) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AvxVnni(());

impl Dot for AvxVnni {
    i32_lanes_in!([__m256i; 2]);

    #[inline(always)]
    fn add(self, sums: Self::Running, &word: &i32, weights: Self::Weights) -> Self::Running {
        // SAFETY: `self` shows that the CPU has AVX2 and AVX-VNNI.
        unsafe {
            let word = _mm256_set1_epi32(word);
            [
                _mm256_dpbusd_avx_epi32(sums[0], weights[0], word),
                _mm256_dpbusd_avx_epi32(sums[1], weights[1], word),
            ]
        }
    }
}
