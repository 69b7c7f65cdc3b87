//! The block kernels on x86's byte products.

#![allow(unsafe_code)]
#![allow(clippy::needless_range_loop, reason = "these loops unroll")]

use super::rows::RowBlock;
use super::tile::{BlockDot, PanelBlock, STORED_LEVELS, Totals, Work, sweep};
use crate::kernels::cpu::isa::{ByteKernel, Quads, Registers};
use crate::kernels::cpu::panels::Step;
use crate::layout::Blocks;

pub(super) fn add_products(kernel: ByteKernel, work: Work) {
    use crate::kernels::cpu::isa::{Avx2, Avx512, Avx512Vnni, AvxVnni};

    #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
    fn avx512_vnni(cpu: Avx512Vnni, work: Work) {
        sweep::<_, 6, 2>(ByQuads(cpu), work);
    }
    #[target_feature(enable = "avx2,avxvnni")]
    fn avx_vnni(cpu: AvxVnni, work: Work) {
        sweep::<_, 6, 1>(ByQuads(cpu), work);
    }
    #[target_feature(enable = "avx512f,avx512bw")]
    fn avx512(cpu: Avx512, work: Work) {
        sweep::<_, 4, 2>(ByGroups(cpu), work);
    }
    #[target_feature(enable = "avx2")]
    fn avx2(cpu: Avx2, work: Work) {
        sweep::<_, 3, 1>(ByGroups(cpu), work);
    }
    // SAFETY: each kernel value shows that the CPU has the features of its function.
    unsafe {
        match kernel {
            ByteKernel::Avx512Vnni(cpu) => avx512_vnni(cpu, work),
            ByteKernel::AvxVnni(cpu) => avx_vnni(cpu, work),
            ByteKernel::Avx512(cpu) => avx512(cpu, work),
            ByteKernel::Avx2(cpu) => avx2(cpu, work),
        }
    }
}

/// Without VNNI. It widens one sum in four, which the limits of [`Blocks`] allow.
#[derive(Clone, Copy)]
struct ByGroups<R>(R);

impl<R: Registers> ByGroups<R> {
    #[inline(always)]
    fn add_group<const ROWS: usize, const PANELS: usize>(
        self,
        rows: &[RowBlock; ROWS],
        panels: [&PanelBlock; PANELS],
        group: usize,
        mut sums: [[R::Lanes; PANELS]; ROWS],
    ) -> [[R::Lanes; PANELS]; ROWS] {
        let (cpu, mut narrow) = (self.0, sums);
        for row in 0..ROWS {
            narrow[row] = [cpu.splat(rows[row].group_starts[group]); PANELS];
        }
        for quarter in 0..4 {
            let step = 4 * quarter + group;
            for panel in 0..PANELS {
                let weights = cpu.load(&panels[panel][step]);
                for row in 0..ROWS {
                    let products = cpu.pair_sums(rows[row].words[step], weights);
                    narrow[row][panel] = cpu.pinned(cpu.add_narrow(narrow[row][panel], products));
                }
            }
        }
        for row in 0..ROWS {
            for panel in 0..PANELS {
                sums[row][panel] =
                    cpu.pinned(cpu.add_widened(sums[row][panel], narrow[row][panel]));
            }
        }
        sums
    }
}

impl<R: Registers> BlockDot for ByGroups<R> {
    type Sums = R::Lanes;

    #[inline(always)]
    fn levels(self, codes: &Step) -> [Step; 2] {
        self.0.look_up(codes, STORED_LEVELS)
    }

    #[inline(always)]
    fn sums<const ROWS: usize, const PANELS: usize>(
        self,
        rows: &[RowBlock; ROWS],
        panels: [&PanelBlock; PANELS],
    ) -> [[R::Lanes; PANELS]; ROWS] {
        // Spelt out, since the compiler would keep a loop, and spill its sums.
        let sums = self.add_group(rows, panels, 0, [[self.0.splat(0); PANELS]; ROWS]);
        let sums = self.add_group(rows, panels, 1, sums);
        let sums = self.add_group(rows, panels, 2, sums);
        self.add_group(rows, panels, 3, sums)
    }

    #[inline(always)]
    fn add_scaled(self, totals: &mut Totals, sums: R::Lanes, scales: &Totals, row_scale: f32) {
        self.0.add_scaled(totals, sums, scales, row_scale);
    }
}

#[derive(Clone, Copy)]
struct ByQuads<Q>(Q);

impl<Q: Quads> BlockDot for ByQuads<Q> {
    type Sums = <Q::Base as Registers>::Lanes;

    #[inline(always)]
    fn levels(self, codes: &Step) -> [Step; 2] {
        self.0.base().look_up(codes, STORED_LEVELS)
    }

    #[inline(always)]
    fn sums<const ROWS: usize, const PANELS: usize>(
        self,
        rows: &[RowBlock; ROWS],
        panels: [&PanelBlock; PANELS],
    ) -> [[Self::Sums; PANELS]; ROWS] {
        let base = self.0.base();
        let mut sums = [[base.splat(0); PANELS]; ROWS];
        for row in 0..ROWS {
            sums[row] = [base.splat(rows[row].start); PANELS];
        }
        for step in 0..Blocks::STEPS {
            for panel in 0..PANELS {
                let weights = base.load(&panels[panel][step]);
                for row in 0..ROWS {
                    let word = rows[row].words[step];
                    sums[row][panel] = self.0.add_quads(sums[row][panel], word, weights);
                }
            }
        }
        sums
    }

    #[inline(always)]
    fn add_scaled(self, totals: &mut Totals, sums: Self::Sums, scales: &Totals, row_scale: f32) {
        self.0.base().add_scaled(totals, sums, scales, row_scale);
    }
}
