//! The block kernels on Arm's byte products. The floats are the portable kernel's.

#![allow(unsafe_code)]
#![allow(clippy::needless_range_loop, reason = "these loops unroll")]

use fearless_simd::{Level, Neon, i32x16, prelude::*};

use super::portable::Portable;
use super::rows::RowBlock;
use super::tile::{BlockDot, PanelBlock, Totals, Work, sweep};
use crate::kernels::cpu::isa::{ByteKernel, DotProd, I8mm};
use crate::kernels::cpu::panels::{LANES, Step};
use crate::layout::Blocks;

pub(super) fn add_products(kernel: ByteKernel, work: Work) {
    // Either tile takes 16 of the 32 registers.
    #[target_feature(enable = "dotprod,i8mm")]
    fn matrix(cpu: I8mm, neon: Neon, work: Work) {
        sweep::<_, 4, 1>(Arm(cpu, Portable(neon)), work);
    }
    #[target_feature(enable = "dotprod")]
    fn dot(cpu: DotProd, neon: Neon, work: Work) {
        sweep::<_, 4, 1>(Arm(cpu, Portable(neon)), work);
    }
    let neon = Level::new().as_neon().expect("both extend Neon");
    // SAFETY: each kernel value shows that the CPU has the features of its function.
    unsafe {
        match kernel {
            ByteKernel::I8mm(cpu) => matrix(cpu, neon, work),
            ByteKernel::DotProd(cpu) => dot(cpu, neon, work),
        }
    }
}

trait PanelSums: Copy {
    fn sums<const ROWS: usize>(self, rows: &[RowBlock; ROWS], panel: &PanelBlock) -> [Step; ROWS];
}

impl PanelSums for DotProd {
    #[inline(always)]
    fn sums<const ROWS: usize>(self, rows: &[RowBlock; ROWS], panel: &PanelBlock) -> [Step; ROWS] {
        let mut sums = [self.load(&[0; LANES]); ROWS];
        for step in 0..Blocks::STEPS {
            let weights = self.load_signed(&panel[step]);
            for row in 0..ROWS {
                sums[row] = self.add_quads(sums[row], rows[row].words[step], weights);
            }
        }
        sums.map(|sums| self.store(sums))
    }
}

impl PanelSums for I8mm {
    #[inline(always)]
    fn sums<const ROWS: usize>(self, rows: &[RowBlock; ROWS], panel: &PanelBlock) -> [Step; ROWS] {
        if ROWS % 2 == 1 {
            return self.base().sums(rows, panel);
        }
        // Only the first half of these is used, since a length cannot be `ROWS / 2`.
        let mut sums = [self.zip(&[0; LANES], &[0; LANES]); ROWS];
        for pair in 0..ROWS / 2 {
            let (first, second) = (rows[2 * pair].start, rows[2 * pair + 1].start);
            sums[pair] = self.zip(&[first; LANES], &[second; LANES]);
        }
        for step in (0..Blocks::STEPS).step_by(2) {
            let weights = self.zip(&panel[step], &panel[step + 1]);
            for pair in 0..ROWS / 2 {
                let (a, b) = (&rows[2 * pair].words, &rows[2 * pair + 1].words);
                let words = [a[step], a[step + 1], b[step], b[step + 1]];
                sums[pair] = self.add_pairs(sums[pair], words, weights);
            }
        }
        let mut unzipped = [[0; LANES]; ROWS];
        for pair in 0..ROWS / 2 {
            [unzipped[2 * pair], unzipped[2 * pair + 1]] = self.unzip(sums[pair]);
        }
        unzipped
    }
}

#[derive(Clone, Copy)]
struct Arm<P>(P, Portable<Neon>);

impl<P: PanelSums> BlockDot for Arm<P> {
    type Sums = Step;

    #[inline(always)]
    fn levels(self, codes: &Step) -> [Step; 2] {
        self.1.levels(codes)
    }

    #[inline(always)]
    fn sums<const ROWS: usize, const PANELS: usize>(
        self,
        rows: &[RowBlock; ROWS],
        panels: [&PanelBlock; PANELS],
    ) -> [[Step; PANELS]; ROWS] {
        let mut all = [[[0; LANES]; PANELS]; ROWS];
        for panel in 0..PANELS {
            let sums = self.0.sums(rows, panels[panel]);
            for row in 0..ROWS {
                all[row][panel] = sums[row];
            }
        }
        all
    }

    #[inline(always)]
    fn add_scaled(self, totals: &mut Totals, sums: Step, scales: &Totals, row_scale: f32) {
        let sums = i32x16::load_array(self.1.0, sums);
        self.1.add_scaled(totals, sums, scales, row_scale);
    }
}
