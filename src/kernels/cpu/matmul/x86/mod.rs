//! The int8 kernels on x86's byte products. They take rows whose sums fit an i32.

#![allow(unsafe_code)]

/// The parts of a `Dot` that only move 16 lanes between memory and the registers of `$base`.
macro_rules! i32_lanes_in {
    ($registers:ty, |$dot:ident| $base:expr) => {
        type Word = i32;
        type Step = Step;
        type Sum = i32;
        type Weights = <$registers as Registers>::Lanes;
        type Running = Self::Weights;

        #[inline(always)]
        fn start(self, sums: &Sums<i32>) -> Self::Running {
            self.load(sums)
        }

        #[inline(always)]
        fn load(self, step: &Step) -> Self::Weights {
            let $dot = self;
            $base.load(step)
        }

        #[inline(always)]
        fn finish(self, running: Self::Running, sums: &mut Sums<i32>) {
            let $dot = self;
            *sums = $base.store(running);
        }
    };
}

mod pairs;
mod spill;

use fearless_simd::{Level, dispatch};

use self::spill::SafeRows;
use super::tile::{Dot, Lines, MANY_ROWS, Sums, sweep};
use crate::kernels::cpu::isa::{Avx2, Avx512, Avx512Vnni, AvxVnni, ByteKernel, Quads, Registers};
use crate::kernels::cpu::panels::Step;

/// A kernel, with the rows as it reads them.
pub(super) enum Prepared<'a> {
    Avx512Vnni(Avx512Vnni, Lines<'a, i32>),
    AvxVnni(AvxVnni, Lines<'a, i32>),
    Avx512(Avx512, SafeRows),
    Avx2(Avx2, SafeRows),
}

impl<'a> Prepared<'a> {
    /// Gives nothing if Winograd's kernel is faster on these rows.
    pub fn new(kernel: ByteKernel, level: Level, rows: Lines<'a, i32>) -> Option<Self> {
        let safe = || {
            let are_many = rows.count >= MANY_ROWS;
            let safe = dispatch!(level, simd => SafeRows::new(simd, rows, are_many));
            (!are_many || !safe.is_crowded()).then_some(safe)
        };
        Some(match kernel {
            ByteKernel::Avx512Vnni(cpu) => Self::Avx512Vnni(cpu, rows),
            ByteKernel::AvxVnni(cpu) => Self::AvxVnni(cpu, rows),
            ByteKernel::Avx512(cpu) => Self::Avx512(cpu, safe()?),
            ByteKernel::Avx2(cpu) => Self::Avx2(cpu, safe()?),
        })
    }

    pub fn add_products(&self, panels: Lines<Step>, sums: &mut [Sums<i32>]) {
        // Each VNNI tile has enough sums to hide the instruction's latency on two ports.
        #[target_feature(enable = "avx512f,avx512vnni")]
        fn avx512_vnni(
            cpu: Avx512Vnni,
            rows: Lines<i32>,
            panels: Lines<Step>,
            sums: &mut [Sums<i32>],
        ) {
            sweep::<_, 6, 4, 4>(Vnni(cpu), rows, panels, sums);
        }
        #[target_feature(enable = "avx2,avxvnni")]
        fn avx_vnni(cpu: AvxVnni, rows: Lines<i32>, panels: Lines<Step>, sums: &mut [Sums<i32>]) {
            sweep::<_, 6, 1, 4>(Vnni(cpu), rows, panels, sums);
        }
        // Sums take half of the registers, which leaves room for products in flight.
        #[target_feature(enable = "avx512f,avx512bw")]
        fn avx512(cpu: Avx512, rows: &SafeRows, panels: Lines<Step>, sums: &mut [Sums<i32>]) {
            pairs::add_products::<_, 4>(cpu, rows, panels, sums);
        }
        #[target_feature(enable = "avx2")]
        fn avx2(cpu: Avx2, rows: &SafeRows, panels: Lines<Step>, sums: &mut [Sums<i32>]) {
            pairs::add_products::<_, 1>(cpu, rows, panels, sums);
        }
        // SAFETY: each kernel value shows that the CPU has the features of its function.
        unsafe {
            match self {
                Self::Avx512Vnni(cpu, rows) => avx512_vnni(*cpu, *rows, panels, sums),
                Self::AvxVnni(cpu, rows) => avx_vnni(*cpu, *rows, panels, sums),
                Self::Avx512(cpu, rows) => avx512(*cpu, rows, panels, sums),
                Self::Avx2(cpu, rows) => avx2(*cpu, rows, panels, sums),
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Vnni<Q>(Q);

impl<Q: Quads> Dot for Vnni<Q> {
    i32_lanes_in!(Q::Base, |dot| dot.0.base());

    #[inline(always)]
    fn add(self, sums: Self::Running, &word: &i32, weights: Self::Weights) -> Self::Running {
        self.0.add_quads(sums, word, weights)
    }
}
