//! The int8 kernels on Arm's byte products. They take rows whose sums fit an i32.

#![allow(unsafe_code)]

use super::tile::{Dot, Lines, Sums, start_of, sweep};
use crate::kernels::cpu::isa::{ByteKernel, DotProd, I8mm, Lanes, PairSums};
use crate::kernels::cpu::panels::{LANES, Step};

/// A kernel, with the rows as it reads them.
pub(super) enum Prepared<'a> {
    DotProd(DotProd, Lines<'a, i32>),
    /// Also has two words of two rows at a time. A last row with no partner is paired with itself.
    I8mm(I8mm, Lines<'a, i32>, Vec<[i32; 4]>),
}

impl<'a> Prepared<'a> {
    pub fn new(kernel: ByteKernel, rows: Lines<'a, i32>) -> Self {
        match kernel {
            ByteKernel::DotProd(cpu) => Self::DotProd(cpu, rows),
            ByteKernel::I8mm(cpu) if rows.count == 1 => Self::DotProd(cpu.base(), rows),
            ByteKernel::I8mm(cpu) => {
                let (twos, mut paired) = (rows.in_twos(), Vec::new());
                for row in (0..rows.count).step_by(2) {
                    let (first, second) =
                        (twos.line(row), twos.line((row + 1).min(rows.count - 1)));
                    paired.extend(
                        first
                            .iter()
                            .zip(second)
                            .map(|(a, b)| [a[0], a[1], b[0], b[1]]),
                    );
                }
                Self::I8mm(cpu, rows, paired)
            }
        }
    }

    pub fn start(&self, row: usize) -> i32 {
        match self {
            Self::DotProd(..) => 0,
            Self::I8mm(_, rows, _) => start_of(rows.line(row)),
        }
    }

    pub fn add_products(&self, panels: Lines<Step>, sums: &mut [Sums<i32>]) {
        #[target_feature(enable = "dotprod")]
        fn dot(cpu: DotProd, rows: Lines<i32>, panels: Lines<Step>, sums: &mut [Sums<i32>]) {
            sweep::<_, 6, 1, 4>(cpu, rows, panels, sums);
        }
        #[target_feature(enable = "i8mm")]
        fn matrix(
            cpu: I8mm,
            rows: Lines<[i32; 4]>,
            panels: Lines<Step>,
            sums: &mut [Sums<[i32; 2]>],
        ) {
            sweep::<_, 2, 1, 2>(cpu, rows, panels.in_twos(), sums);
        }
        match self {
            // SAFETY: `cpu` shows that the CPU has the features of the function.
            Self::DotProd(cpu, rows) => unsafe { dot(*cpu, *rows, panels, sums) },
            Self::I8mm(cpu, rows, paired) => {
                let pairs = Lines::new(paired, rows.len / 2);
                let mut added = vec![[[0; 2]; LANES]; panels.count * pairs.count];
                // SAFETY: as above.
                unsafe { matrix(*cpu, pairs, panels, &mut added) };
                for (sums, added) in sums.chunks_mut(rows.count).zip(added.chunks(pairs.count)) {
                    for (row, sums) in sums.iter_mut().enumerate() {
                        for (sum, added) in sums.iter_mut().zip(&added[row / 2]) {
                            *sum = sum.wrapping_add(added[row % 2]);
                        }
                    }
                }
            }
        }
    }
}

impl Dot for DotProd {
    type Word = i32;
    type Step = Step;
    type Sum = i32;
    type Weights = Lanes;
    type Running = Lanes;

    #[inline(always)]
    fn start(self, sums: &Sums<i32>) -> Lanes {
        DotProd::load(self, sums)
    }

    #[inline(always)]
    fn load(self, step: &Step) -> Lanes {
        self.load_signed(step)
    }

    #[inline(always)]
    fn add(self, sums: Lanes, &word: &i32, weights: Lanes) -> Lanes {
        self.add_quads(sums, word, weights)
    }

    #[inline(always)]
    fn finish(self, running: Lanes, sums: &mut Sums<i32>) {
        *sums = self.store(running);
    }
}

impl Dot for I8mm {
    type Word = [i32; 4];
    type Step = [Step; 2];
    type Sum = [i32; 2];
    type Weights = PairSums;
    type Running = PairSums;

    #[inline(always)]
    fn start(self, sums: &Sums<[i32; 2]>) -> PairSums {
        // SAFETY: both types are 128 bytes of plain integers.
        unsafe { std::mem::transmute::<Sums<[i32; 2]>, PairSums>(*sums) }
    }

    #[inline(always)]
    fn load(self, [first, second]: &[Step; 2]) -> PairSums {
        self.zip(first, second)
    }

    #[inline(always)]
    fn add(self, sums: PairSums, &words: &[i32; 4], weights: PairSums) -> PairSums {
        self.add_pairs(sums, words, weights)
    }

    #[inline(always)]
    fn finish(self, running: PairSums, sums: &mut Sums<[i32; 2]>) {
        // SAFETY: both types are 128 bytes of plain integers.
        *sums = unsafe { std::mem::transmute::<PairSums, Sums<[i32; 2]>>(running) };
    }
}
