//! Arm. Rust has no stable intrinsics for these two instructions.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use crate::kernels::cpu::panels::{LANES, Step, flipped_bits};
use crate::layout::Width;

/// One word for each channel of a panel.
pub(crate) type Lanes = [int32x4_t; 4];
/// For each channel of a panel, the sum of one row and then that of another.
pub(crate) type PairSums = [int32x4_t; 8];

#[derive(Clone, Copy, Debug)]
pub(crate) enum ByteKernel {
    I8mm(I8mm),
    DotProd(DotProd),
}

impl ByteKernel {
    /// The kernels that this CPU can run, the fastest first.
    pub fn supported() -> impl Iterator<Item = Self> {
        let dot = is_aarch64_feature_detected!("dotprod");
        let matrix = dot && is_aarch64_feature_detected!("i8mm");
        let kernels = [
            matrix.then_some(Self::I8mm(I8mm(()))),
            dot.then_some(Self::DotProd(DotProd(()))),
        ];
        kernels.into_iter().flatten()
    }
}

/// `sdot` multiplies four signed bytes and adds them to an i32.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DotProd(());

impl DotProd {
    #[inline(always)]
    pub fn load(self, step: &Step) -> Lanes {
        // SAFETY: both types are 64 bytes of plain integers.
        unsafe { transmute::<Step, Lanes>(*step) }
    }

    #[inline(always)]
    pub fn store(self, lanes: Lanes) -> Step {
        // SAFETY: both types are 64 bytes of plain integers.
        unsafe { transmute::<Lanes, Step>(lanes) }
    }

    /// A step of weights, without the 128 that it is kept with.
    #[inline(always)]
    pub fn load_signed(self, step: &Step) -> Lanes {
        let mut lanes = self.load(step);
        for lanes in &mut lanes {
            // SAFETY: `self` shows that the CPU has Neon.
            *lanes = unsafe { veorq_s32(*lanes, vdupq_n_s32(flipped_bits(Width::I8))) };
        }
        lanes
    }

    #[inline(always)]
    pub fn add_quads(self, mut sums: Lanes, word: i32, weights: Lanes) -> Lanes {
        #[inline]
        #[target_feature(enable = "dotprod")]
        fn sdot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
            // SAFETY: it changes only its output register.
            unsafe {
                asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
                    options(pure, nomem, nostack, preserves_flags));
            }
            sums
        }
        for (sums, weights) in sums.iter_mut().zip(weights) {
            // SAFETY: `self` shows that the CPU has the instruction.
            *sums = unsafe { sdot(*sums, weights, vdupq_n_s32(word)) };
        }
        sums
    }
}

/// `usmmla` multiplies two channels with two rows, eight bytes of each. Weights are unsigned.
#[derive(Clone, Copy, Debug)]
pub(crate) struct I8mm(());

impl I8mm {
    #[inline(always)]
    pub fn base(self) -> DotProd {
        DotProd(())
    }

    /// The words of `first` and `second` in turn. That suits two steps, and the sums of two rows.
    #[inline(always)]
    pub fn zip(self, first: &Step, second: &Step) -> PairSums {
        let (first, second) = (self.base().load(first), self.base().load(second));
        let mut zipped = [first[0]; 8];
        for (index, (a, b)) in first.into_iter().zip(second).enumerate() {
            // SAFETY: `self` shows that the CPU has Neon.
            [zipped[2 * index], zipped[2 * index + 1]] =
                unsafe { [vzip1q_s32(a, b), vzip2q_s32(a, b)] };
        }
        zipped
    }

    #[inline(always)]
    pub fn unzip(self, sums: PairSums) -> [[i32; LANES]; 2] {
        let [mut first, mut second] = [[sums[0]; 4]; 2];
        for (index, &[a, b]) in sums.as_chunks().0.iter().enumerate() {
            // SAFETY: `self` shows that the CPU has Neon.
            [first[index], second[index]] = unsafe { [vuzp1q_s32(a, b), vuzp2q_s32(a, b)] };
        }
        [self.base().store(first), self.base().store(second)]
    }

    /// `words` are two of one row, and then the same two of another.
    #[inline(always)]
    pub fn add_pairs(self, mut sums: PairSums, words: [i32; 4], weights: PairSums) -> PairSums {
        #[inline]
        #[target_feature(enable = "i8mm")]
        fn usmmla(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
            // SAFETY: it changes only its output register.
            unsafe {
                asm!("usmmla {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
                    options(pure, nomem, nostack, preserves_flags));
            }
            sums
        }
        for (sums, weights) in sums.iter_mut().zip(weights) {
            // SAFETY: `self` shows that the CPU has the instruction, and `words` fill a register.
            *sums = unsafe { usmmla(*sums, weights, vld1q_s32(words.as_ptr())) };
        }
        sums
    }
}

#[cfg(test)]
mod tests {
    /// Or the other tests would pass without them.
    #[test]
    #[ignore = "needs a CPU with i8mm, as in .ci/arm"]
    fn both_kernels_are_found() {
        assert_eq!(super::ByteKernel::supported().count(), 2);
    }
}
