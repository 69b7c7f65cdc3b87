//! The block kernel for every instruction set, on products of 16-bit pairs.

#![allow(clippy::needless_range_loop, reason = "these loops unroll")]

use fearless_simd::{f32x16, i32x16, prelude::*, u8x16, u8x64};

use super::rows::RowBlock;
use super::tile::{BlockDot, PanelBlock, STORED_LEVELS, Totals};
use crate::kernels::cpu::matmul::portable::{signed_bytes, split_bytes};
use crate::kernels::cpu::panels::Step;
use crate::layout::Blocks;

/// The stored level for the low four bits of each byte.
#[inline(always)]
pub(super) fn levels_of<S: Simd>(codes: i32x16<S>) -> i32x16<S> {
    let table = u8x64::block_splat(u8x16::load_array(codes.simd, STORED_LEVELS));
    let indices: u8x64<S> = (codes & 0x0f0f_0f0f).bitcast();
    table.swizzle_dyn_within_blocks(indices).bitcast()
}

#[derive(Clone, Copy)]
pub(super) struct Portable<S>(pub S);

impl<S: Simd> BlockDot for Portable<S> {
    type Sums = i32x16<S>;

    #[inline(always)]
    fn levels(self, codes: &Step) -> [Step; 2] {
        let codes = i32x16::load_array_ref(self.0, codes);
        [
            levels_of(codes).to_array(),
            levels_of(codes >> 4).to_array(),
        ]
    }

    #[inline(always)]
    fn sums<const ROWS: usize, const PANELS: usize>(
        self,
        rows: &[RowBlock; ROWS],
        panels: [&PanelBlock; PANELS],
    ) -> [[i32x16<S>; PANELS]; ROWS] {
        let mut sums = [[i32x16::splat(self.0, 0); PANELS]; ROWS];
        for step in 0..Blocks::STEPS {
            for panel in 0..PANELS {
                let weights = split_bytes(signed_bytes(self.0, &panels[panel][step]));
                for row in 0..ROWS {
                    let [even, odd] = split_bytes(i32x16::splat(self.0, rows[row].words[step]));
                    sums[row][panel] += even.pairwise_dot_product(weights[0])
                        + odd.pairwise_dot_product(weights[1]);
                }
            }
        }
        sums
    }

    #[inline(always)]
    fn add_scaled(self, totals: &mut Totals, sums: i32x16<S>, scales: &Totals, row_scale: f32) {
        let scales = f32x16::load_array_ref(self.0, scales) * row_scale;
        let added = sums.to_float::<f32x16<S>>() * scales;
        (f32x16::load_array_ref(self.0, totals) + added).store_array(totals);
    }
}
