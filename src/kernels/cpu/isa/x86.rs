//! x86. Weights are unsigned bytes, and inputs signed ones.

use std::arch::{asm, x86_64::*};
use std::mem::transmute;

use crate::kernels::cpu::panels::{LANES, Step};

#[derive(Clone, Copy, Debug)]
pub(crate) enum ByteKernel {
    Avx512Vnni(Avx512Vnni),
    AvxVnni(AvxVnni),
    Avx512(Avx512),
    Avx2(Avx2),
}

impl ByteKernel {
    /// The kernels that this CPU can run, the fastest first.
    pub fn supported() -> impl Iterator<Item = Self> {
        let avx2 = is_x86_feature_detected!("avx2");
        let avx512 = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        let wide_vnni = avx512 && is_x86_feature_detected!("avx512vnni");
        let narrow_vnni = avx2 && is_x86_feature_detected!("avxvnni");
        let kernels = [
            wide_vnni.then_some(Self::Avx512Vnni(Avx512Vnni(()))),
            narrow_vnni.then_some(Self::AvxVnni(AvxVnni(()))),
            avx512.then_some(Self::Avx512(Avx512(()))),
            avx2.then_some(Self::Avx2(Avx2(()))),
        ];
        kernels.into_iter().flatten()
    }
}

/// Operations on one word for each channel of a panel.
pub(crate) trait Registers: Copy {
    type Lanes: Copy;

    fn load(self, step: &Step) -> Self::Lanes;
    fn store(self, lanes: Self::Lanes) -> Step;
    fn splat(self, word: i32) -> Self::Lanes;
    /// Returns `lanes`, and keeps the compiler from moving work across this point.
    fn pinned(self, lanes: Self::Lanes) -> Self::Lanes;
    /// The 16-bit sum of each pair of products. It saturates.
    fn pair_sums(self, word: i32, weights: Self::Lanes) -> Self::Lanes;
    /// In 16 bits, which wrap.
    fn add_narrow(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    /// Adds both halves of each word of `narrow`.
    fn add_widened(self, sums: Self::Lanes, narrow: Self::Lanes) -> Self::Lanes;
    /// The low half of each word of `low`, with the high half of `high`.
    fn join_halves(self, low: Self::Lanes, high: Self::Lanes) -> Self::Lanes;
    /// The entries for the low and for the high four bits of each byte.
    fn look_up(self, codes: &Step, table: [u8; 16]) -> [Step; 2];
    /// Adds `sums * (scales * scale)`.
    fn add_scaled(
        self,
        to: &mut [f32; LANES],
        sums: Self::Lanes,
        scales: &[f32; LANES],
        scale: f32,
    );
}

/// VNNI: one instruction multiplies four bytes and adds them to an i32.
pub(crate) trait Quads: Copy {
    type Base: Registers;

    fn base(self) -> Self::Base;
    fn add_quads(self, sums: LanesOf<Self>, word: i32, weights: LanesOf<Self>) -> LanesOf<Self>;
}

type LanesOf<Q> = <<Q as Quads>::Base as Registers>::Lanes;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

/// The same on both registers, whose index is `$half`.
macro_rules! both {
    ($half:ident => $register:expr) => {
        // SAFETY: it is used where `self` shows that the CPU has the instructions.
        unsafe {
            [
                {
                    let $half = 0;
                    $register
                },
                {
                    let $half = 1;
                    $register
                },
            ]
        }
    };
}

impl Registers for Avx2 {
    type Lanes = [__m256i; 2];

    #[inline(always)]
    fn load(self, step: &Step) -> Self::Lanes {
        bytemuck::cast(*step)
    }

    #[inline(always)]
    fn store(self, lanes: Self::Lanes) -> Step {
        bytemuck::cast(lanes)
    }

    #[inline(always)]
    fn splat(self, word: i32) -> Self::Lanes {
        // SAFETY: `self` shows that the CPU has AVX2.
        [unsafe { _mm256_set1_epi32(word) }; 2]
    }

    #[inline(always)]
    fn pinned(self, lanes: Self::Lanes) -> Self::Lanes {
        #[inline]
        #[target_feature(enable = "avx2")]
        fn pin(mut register: __m256i) -> __m256i {
            // SAFETY: it has no instruction.
            unsafe { asm!("/* {} */", inout(ymm_reg) register, options(nostack, preserves_flags)) };
            register
        }
        both!(i => pin(lanes[i]))
    }

    #[inline(always)]
    fn pair_sums(self, word: i32, weights: Self::Lanes) -> Self::Lanes {
        let word = self.splat(word);
        both!(i => _mm256_maddubs_epi16(weights[i], word[i]))
    }

    #[inline(always)]
    fn add_narrow(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes {
        both!(i => _mm256_add_epi16(a[i], b[i]))
    }

    #[inline(always)]
    fn add_widened(self, sums: Self::Lanes, narrow: Self::Lanes) -> Self::Lanes {
        both!(i => _mm256_add_epi32(sums[i], _mm256_madd_epi16(narrow[i], _mm256_set1_epi16(1))))
    }

    #[inline(always)]
    fn join_halves(self, low: Self::Lanes, high: Self::Lanes) -> Self::Lanes {
        both!(i => _mm256_blend_epi16::<0xaa>(low[i], high[i]))
    }

    #[inline(always)]
    fn look_up(self, codes: &Step, table: [u8; 16]) -> [Step; 2] {
        let (table, mask): (__m256i, _) = (bytemuck::cast([table; 2]), self.splat(0x0f0f_0f0f));
        let low = self.load(codes);
        let high = both!(i => _mm256_srli_epi16::<4>(low[i]));
        [
            self.store(both!(i => _mm256_shuffle_epi8(table, _mm256_and_si256(low[i], mask[i])))),
            self.store(both!(i => _mm256_shuffle_epi8(table, _mm256_and_si256(high[i], mask[i])))),
        ]
    }

    #[inline(always)]
    fn add_scaled(
        self,
        to: &mut [f32; LANES],
        sums: Self::Lanes,
        scales: &[f32; LANES],
        scale: f32,
    ) {
        let [totals, scales]: [[__m256; 2]; 2] = [bytemuck::cast(*to), bytemuck::cast(*scales)];
        let scales = both!(i => _mm256_mul_ps(scales[i], _mm256_set1_ps(scale)));
        let added = both!(i => _mm256_mul_ps(_mm256_cvtepi32_ps(sums[i]), scales[i]));
        *to = bytemuck::cast(both!(i => _mm256_add_ps(totals[i], added[i])));
    }
}

/// AVX-512 F and BW.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

impl Registers for Avx512 {
    type Lanes = __m512i;

    #[inline(always)]
    fn load(self, step: &Step) -> __m512i {
        // SAFETY: both types are 64 bytes of plain integers.
        unsafe { transmute::<Step, __m512i>(*step) }
    }

    #[inline(always)]
    fn store(self, lanes: __m512i) -> Step {
        // SAFETY: both types are 64 bytes of plain integers.
        unsafe { transmute::<__m512i, Step>(lanes) }
    }

    #[inline(always)]
    fn splat(self, word: i32) -> __m512i {
        // SAFETY: `self` shows that the CPU has AVX-512.
        unsafe { _mm512_set1_epi32(word) }
    }

    #[inline(always)]
    fn pinned(self, lanes: __m512i) -> __m512i {
        #[inline]
        #[target_feature(enable = "avx512f")]
        fn pin(mut register: __m512i) -> __m512i {
            // SAFETY: it has no instruction.
            unsafe { asm!("/* {} */", inout(zmm_reg) register, options(nostack, preserves_flags)) };
            register
        }
        // SAFETY: `self` shows that the CPU has AVX-512.
        unsafe { pin(lanes) }
    }

    #[inline(always)]
    fn pair_sums(self, word: i32, weights: __m512i) -> __m512i {
        // SAFETY: `self` shows that the CPU has AVX-512.
        unsafe { _mm512_maddubs_epi16(weights, self.splat(word)) }
    }

    #[inline(always)]
    fn add_narrow(self, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: `self` shows that the CPU has AVX-512.
        unsafe { _mm512_add_epi16(a, b) }
    }

    #[inline(always)]
    fn add_widened(self, sums: __m512i, narrow: __m512i) -> __m512i {
        // SAFETY: `self` shows that the CPU has AVX-512.
        unsafe { _mm512_add_epi32(sums, _mm512_madd_epi16(narrow, _mm512_set1_epi16(1))) }
    }

    #[inline(always)]
    fn join_halves(self, low: __m512i, high: __m512i) -> __m512i {
        // SAFETY: `self` shows that the CPU has AVX-512.
        unsafe { _mm512_mask_blend_epi16(0xaaaa_aaaa, low, high) }
    }

    #[inline(always)]
    fn look_up(self, codes: &Step, table: [u8; 16]) -> [Step; 2] {
        let (table, mask) = (
            self.load(&bytemuck::cast([table; 4])),
            self.splat(0x0f0f_0f0f),
        );
        let low = self.load(codes);
        // SAFETY: `self` shows that the CPU has AVX-512.
        unsafe {
            let high = _mm512_srli_epi16::<4>(low);
            [
                self.store(_mm512_shuffle_epi8(table, _mm512_and_si512(low, mask))),
                self.store(_mm512_shuffle_epi8(table, _mm512_and_si512(high, mask))),
            ]
        }
    }

    #[inline(always)]
    fn add_scaled(self, to: &mut [f32; LANES], sums: __m512i, scales: &[f32; LANES], scale: f32) {
        // SAFETY: `self` shows that the CPU has AVX-512, and both arrays have 16 floats.
        unsafe {
            let scales = _mm512_mul_ps(_mm512_loadu_ps(scales.as_ptr()), _mm512_set1_ps(scale));
            let added = _mm512_mul_ps(_mm512_cvtepi32_ps(sums), scales);
            _mm512_storeu_ps(
                to.as_mut_ptr(),
                _mm512_add_ps(_mm512_loadu_ps(to.as_ptr()), added),
            );
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512Vnni(());

impl Quads for Avx512Vnni {
    type Base = Avx512;

    #[inline(always)]
    fn base(self) -> Avx512 {
        Avx512(())
    }

    #[inline(always)]
    fn add_quads(self, sums: __m512i, word: i32, weights: __m512i) -> __m512i {
        // SAFETY: `self` shows that the CPU has AVX-512 VNNI.
        unsafe { _mm512_dpbusd_epi32(sums, weights, self.base().splat(word)) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AvxVnni(());

impl Quads for AvxVnni {
    type Base = Avx2;

    #[inline(always)]
    fn base(self) -> Avx2 {
        Avx2(())
    }

    #[inline(always)]
    fn add_quads(self, sums: [__m256i; 2], word: i32, weights: [__m256i; 2]) -> [__m256i; 2] {
        let word = self.base().splat(word);
        both!(i => _mm256_dpbusd_avx_epi32(sums[i], weights[i], word[i]))
    }
}
