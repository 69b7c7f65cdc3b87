//! Exact int8 at full range without VNNI, where `maddubs` adds a pair of products in 16 bits.
//!
//! The usual kernel widens each such sum with a second multiplication. This one first adds those
//! of two steps, which saves a quarter of the multiplications. [`SafeRows`] rules out overflow.

use super::spill::SafeRows;
use crate::kernels::cpu::isa::Registers;
use crate::kernels::cpu::matmul::tile::{Dot, Lines, Sums, sweep};
use crate::kernels::cpu::panels::Step;

/// A tile has four rows and `PANELS` panels.
#[inline(always)]
pub(super) fn add_products<R: Registers, const PANELS: usize>(
    cpu: R,
    rows: &SafeRows,
    panels: Lines<Step>,
    sums: &mut [Sums<i32>],
) {
    let words = rows.words();
    if rows.are_doubled {
        sweep::<_, 4, PANELS, 2>(TwoSteps(cpu), words.in_twos(), panels.in_twos(), sums);
    } else {
        sweep::<_, 4, PANELS, 4>(OneStep(cpu), words, panels, sums);
    }
    let mut panel = 0;
    while panel < panels.count {
        let (rest, sums) = (
            panels.select(panel..panels.count),
            &mut sums[panel * words.count..],
        );
        panel += match rest.count {
            2.. => add_spills::<R, 2>(cpu, rows, rest, sums),
            _ => add_spills::<R, 1>(cpu, rows, rest, sums),
        };
    }
}

/// Serves the first `PANELS` panels, and returns that number.
#[allow(clippy::needless_range_loop, reason = "these loops unroll")]
#[inline(always)]
fn add_spills<R: Registers, const PANELS: usize>(
    cpu: R,
    rows: &SafeRows,
    all_panels: Lines<Step>,
    sums: &mut [Sums<i32>],
) -> usize {
    let words = rows.words();
    assert_eq!(words.len, all_panels.len);
    let panels: [&[Step]; PANELS] = std::array::from_fn(|panel| all_panels.line(panel));
    for (row, spills) in rows.spills().enumerate() {
        let mut running = [cpu.load(&sums[row]); PANELS];
        for panel in 0..PANELS {
            running[panel] = cpu.load(&sums[panel * words.count + row]);
        }
        for spill in spills {
            let word = bytemuck::cast(spill.pairs);
            for panel in 0..PANELS {
                // SAFETY: an offset is that of a step of the row, and the panel is as long.
                let [low, high] = spill.offsets.map(|offset| unsafe {
                    cpu.load(&*panels[panel].as_ptr().byte_add(offset as usize))
                });
                let weights = cpu.join_halves(low, high);
                running[panel] = OneStep(cpu).add(running[panel], &word, weights);
            }
        }
        for panel in 0..PANELS {
            sums[panel * words.count + row] = cpu.store(running[panel]);
        }
    }
    PANELS
}

#[derive(Clone, Copy)]
struct OneStep<R>(R);

impl<R: Registers> Dot for OneStep<R> {
    i32_lanes_in!(R, |dot| dot.0);

    #[inline(always)]
    fn add(self, sums: R::Lanes, &word: &i32, weights: R::Lanes) -> R::Lanes {
        self.0.add_widened(sums, self.0.pair_sums(word, weights))
    }
}

#[derive(Clone, Copy)]
struct TwoSteps<R>(R);

impl<R: Registers> Dot for TwoSteps<R> {
    type Word = [i32; 2];
    type Step = [Step; 2];
    type Sum = i32;
    type Weights = [R::Lanes; 2];
    type Running = R::Lanes;

    #[inline(always)]
    fn start(self, sums: &Sums<i32>) -> R::Lanes {
        self.0.load(sums)
    }

    #[inline(always)]
    fn load(self, [first, second]: &Self::Step) -> Self::Weights {
        [self.0.load(first), self.0.load(second)]
    }

    #[inline(always)]
    fn add(self, sums: R::Lanes, words: &[i32; 2], weights: Self::Weights) -> R::Lanes {
        let first = self.0.pair_sums(words[0], weights[0]);
        let second = self.0.pair_sums(words[1], weights[1]);
        self.0.add_widened(sums, self.0.add_narrow(first, second))
    }

    #[inline(always)]
    fn finish(self, running: R::Lanes, sums: &mut Sums<i32>) {
        *sums = self.0.store(running);
    }
}
