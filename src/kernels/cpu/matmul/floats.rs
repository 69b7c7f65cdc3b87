//! Float inputs against int8 weights.
//!
//! Both kernels add a row's products one after another, so a row's result does not depend on
//! which of them its batch selects.

use fearless_simd::{f32x16, prelude::*};

use super::portable::signed_bytes;
use super::tile::{Dot, Lines, Sums, sweep};
use crate::kernels::cpu::panels::Step;

/// As floats, this many steps fill half of a 32 KiB L1 cache.
const WINDOW: usize = 64;
/// With AVX2, six rows take 12 of the 16 registers.
const TILE_ROWS: usize = 6;

/// A row holds four values for every step of a panel.
#[inline(always)]
pub(super) fn add_products<S: Simd>(
    simd: S,
    rows: &[f32],
    panels: Lines<Step>,
    sums: &mut [Sums<f32>],
) {
    let quads = Lines::new(rows.as_chunks().0, panels.len);
    if quads.count < TILE_ROWS {
        return sweep::<_, 2, 2, 4>(FromCodes(simd), quads, panels, sums);
    }
    let rows = Lines::new(rows, 4 * panels.len);
    let mut widened = [[f32x16::splat(simd, 0.0); 4]; WINDOW];
    for (panel, sums) in sums.chunks_mut(rows.count).enumerate() {
        for (window, steps) in panels.line(panel).chunks(WINDOW).enumerate() {
            for (floats, step) in widened.iter_mut().zip(steps) {
                *floats = FromCodes(simd).load(step);
            }
            let rows = rows.window(window * 4 * WINDOW, 4 * WINDOW);
            let panel = Lines::new(&widened.as_flattened()[..rows.len], rows.len);
            sweep::<_, TILE_ROWS, 1, 1>(FromFloats(simd), rows, panel, sums);
        }
    }
}

#[derive(Clone, Copy)]
struct FromFloats<S>(S);

impl<S: Simd> Dot for FromFloats<S> {
    type Word = f32;
    type Step = f32x16<S>;
    type Sum = f32;
    type Weights = f32x16<S>;
    type Running = f32x16<S>;

    #[inline(always)]
    fn start(self, sums: &Sums<f32>) -> f32x16<S> {
        f32x16::load_array_ref(self.0, sums)
    }

    #[inline(always)]
    fn load(self, step: &f32x16<S>) -> f32x16<S> {
        *step
    }

    #[inline(always)]
    fn add(self, sums: f32x16<S>, &value: &f32, weights: f32x16<S>) -> f32x16<S> {
        weights.mul_add_precise(value, sums)
    }

    #[inline(always)]
    fn finish(self, running: f32x16<S>, sums: &mut Sums<f32>) {
        running.store_array(sums);
    }
}

/// Converts the weights in registers, when too few rows would share the work.
#[derive(Clone, Copy)]
struct FromCodes<S>(S);

impl<S: Simd> Dot for FromCodes<S> {
    type Word = [f32; 4];
    type Step = Step;
    type Sum = f32;
    type Weights = [f32x16<S>; 4];
    type Running = f32x16<S>;

    #[inline(always)]
    fn start(self, sums: &Sums<f32>) -> f32x16<S> {
        FromFloats(self.0).start(sums)
    }

    #[inline(always)]
    fn load(self, step: &Step) -> Self::Weights {
        let words = signed_bytes(self.0, step);
        [
            (words << 24 >> 24u32).to_float(),
            (words << 16 >> 24u32).to_float(),
            (words << 8 >> 24u32).to_float(),
            (words >> 24u32).to_float(),
        ]
    }

    #[inline(always)]
    fn add(self, mut sums: f32x16<S>, values: &[f32; 4], weights: Self::Weights) -> f32x16<S> {
        for (value, weights) in values.iter().zip(weights) {
            sums = FromFloats(self.0).add(sums, value, weights);
        }
        sums
    }

    #[inline(always)]
    fn finish(self, running: f32x16<S>, sums: &mut Sums<f32>) {
        running.store_array(sums);
    }
}
