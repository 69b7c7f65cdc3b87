//! The int8 kernels on x86's byte products. They take rows whose sums fit an i32.
//!
//! A kernel value exists only on a CPU that has its instructions.

#![allow(unsafe_code)]

/// The parts of a `Dot` that only move 16 lanes between memory and `$registers`.
macro_rules! i32_lanes_in {
    ($registers:ty) => {
        type Word = i32;
        type Step = Step;
        type Sum = i32;
        type Weights = $registers;
        type Running = $registers;

        #[inline(always)]
        fn start(self, sums: &Sums<i32>) -> $registers {
            // SAFETY: both types are 64 bytes of plain integers.
            unsafe { std::mem::transmute::<Sums<i32>, $registers>(*sums) }
        }

        #[inline(always)]
        fn load(self, step: &Step) -> $registers {
            self.start(step)
        }

        #[inline(always)]
        fn finish(self, running: $registers, sums: &mut Sums<i32>) {
            // SAFETY: both types are 64 bytes of plain integers.
            *sums = unsafe { std::mem::transmute::<$registers, Sums<i32>>(running) };
        }
    };
}

mod avx2;
mod spill;
mod vnni;

pub(super) use self::avx2::Avx2;
pub(super) use self::spill::SafeRows;
pub(super) use self::vnni::Vnni;

#[derive(Clone, Copy, Debug)]
pub(super) enum ByteKernel {
    Vnni(Vnni),
    Avx2(Avx2),
}

impl ByteKernel {
    /// The kernels that this CPU can run, the fastest first.
    pub fn supported() -> impl Iterator<Item = Self> {
        let vnni = Vnni::supported().map(Self::Vnni);
        vnni.chain(Avx2::detect().map(Self::Avx2))
    }
}

/// Where a row's sums must start, to take off the 128 that every weight carries.
#[inline(always)]
pub(super) fn start_of(row: &[i32]) -> i32 {
    let sum_of =
        |&word: &i32| (word << 24 >> 24) + (word << 16 >> 24) + (word << 8 >> 24) + (word >> 24);
    -128 * row.iter().map(sum_of).sum::<i32>()
}
