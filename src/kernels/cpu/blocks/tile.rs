//! The loops that every block kernel shares. A kernel only says how to add up one block.
//!
//! One block of a few panels meets all rows before the next is read, so it is unpacked once. The
//! floats are multiplied and added one by one in the order of the blocks, whatever the tile.

// Indexed loops with constant bounds unroll, which keeps the arrays in registers.
#![allow(clippy::needless_range_loop)]

use super::rows::RowBlock;
use crate::kernels::cpu::panels::{LANES, Step};
use crate::kernels::cpu::prefetch::prefetch;
use crate::layout::{BlockCodes, Blocks};

/// How many steps ahead the weights are asked for.
const AHEAD: usize = 32;

/// One row's outputs for the channels of one panel.
pub(super) type Totals = [f32; LANES];
/// One block of one panel, as int8 with 128 added.
pub(super) type PanelBlock = [Step; Blocks::STEPS];

/// What each level becomes in a [`PanelBlock`].
pub(super) const STORED_LEVELS: [u8; 16] = {
    let (mut levels, mut index) = ([0; 16], 0);
    while index < levels.len() {
        levels[index] = Blocks::LEVELS[index] as u8 ^ 0x80;
        index += 1;
    }
    levels
};

pub(super) trait BlockDot: Copy {
    /// A row's 16 sums, in registers.
    type Sums: Copy;

    /// The steps that the low and the high four bits of each byte stand for.
    fn levels(self, codes: &Step) -> [Step; 2];

    fn sums<const ROWS: usize, const PANELS: usize>(
        self,
        rows: &[RowBlock; ROWS],
        panels: [&PanelBlock; PANELS],
    ) -> [[Self::Sums; PANELS]; ROWS];

    /// Adds `sums * (scales * row_scale)`, with no step fused.
    fn add_scaled(self, totals: &mut Totals, sums: Self::Sums, scales: &Totals, row_scale: f32);
}

pub(crate) struct Weights<'a> {
    /// In panels. Only int8 codes have 128 added.
    pub codes: &'a [i32],
    /// In panels too.
    pub scales: &'a [i32],
    pub terms: &'a [u32],
    pub format: Blocks,
}

impl Weights<'_> {
    #[inline(always)]
    pub(super) fn panel(&self, index: usize) -> &[Step] {
        let len = self.format.code_words();
        &self.codes.as_chunks().0[index * len..][..len]
    }

    #[inline(always)]
    pub(super) fn panel_scales(&self, index: usize) -> &[Step] {
        let len = self.format.scale_words();
        &self.scales.as_chunks().0[index * len..][..len]
    }
}

/// What a kernel is given: all rows, and some panels.
pub(super) struct Work<'a> {
    pub rows: &'a [RowBlock],
    pub row_count: usize,
    pub weights: &'a Weights<'a>,
    pub first_panel: usize,
    /// Panel by panel, and in each row by row.
    pub totals: &'a mut [Totals],
}

#[inline(always)]
pub(super) fn scale_of(pair: i32, block: usize) -> f32 {
    f32::from_bits(pair as u32 >> (block % 2 * 16) << 16)
}

/// Rows go in tiles of `ROWS` by `PANELS`. A lone row is bound by memory, and reads one stream of it.
#[inline(always)]
pub(super) fn sweep<D: BlockDot, const ROWS: usize, const PANELS: usize>(dot: D, mut work: Work) {
    let (mut panel, panels) = (0, work.totals.len() / work.row_count);
    while panel < panels {
        panel += match (work.row_count, panels - panel) {
            (1, _) => sweep_panels::<D, 1, 1>(dot, &mut work, panel),
            (_, left) if left >= PANELS => sweep_panels::<D, ROWS, PANELS>(dot, &mut work, panel),
            _ => sweep_panels::<D, ROWS, 1>(dot, &mut work, panel),
        };
    }
}

/// Returns `PANELS`.
#[inline(always)]
fn sweep_panels<D: BlockDot, const ROWS: usize, const PANELS: usize>(
    dot: D,
    work: &mut Work,
    first: usize,
) -> usize {
    #[repr(align(64))]
    struct Aligned<T>(T);

    let count = if ROWS == 1 { 1 } else { work.row_count };
    let (weights, totals) = (work.weights, &mut work.totals[first * count..]);
    let (mut codes, mut pairs) = ([&[][..]; PANELS], [&[][..]; PANELS]);
    for panel in 0..PANELS {
        codes[panel] = weights.panel(work.first_panel + first + panel);
        pairs[panel] = weights.panel_scales(work.first_panel + first + panel);
    }
    let mut unpacked = Aligned([[[0; LANES]; Blocks::STEPS]; PANELS]);
    for (block, rows) in work.rows.chunks_exact(count).enumerate() {
        let mut scales = Aligned([[0.0; LANES]; PANELS]);
        for panel in 0..PANELS {
            let pairs = pairs[panel][block / 2];
            for lane in 0..LANES {
                scales.0[panel][lane] = scale_of(pairs[lane], block);
            }
        }
        let mut panels = [&[[0; LANES]; Blocks::STEPS]; PANELS];
        if weights.format.codes == BlockCodes::Int4 {
            for panel in 0..PANELS {
                let codes: &[Step; 8] = block_of(codes[panel], block);
                for step in 0..8 {
                    [unpacked.0[panel][step], unpacked.0[panel][step + 8]] =
                        dot.levels(&codes[step]);
                }
            }
            panels = unpacked.0.each_ref();
        } else {
            for panel in 0..PANELS {
                panels[panel] = block_of(codes[panel], block);
            }
        }
        let (tiles, rest) = rows.as_chunks::<ROWS>();
        for (index, rows) in tiles.iter().enumerate() {
            tile(
                dot,
                rows,
                (panels, &scales.0),
                &mut totals[index * ROWS..],
                count,
            );
        }
        for (index, row) in rest.iter().enumerate() {
            let (row, totals) = (
                std::array::from_ref(row),
                &mut totals[tiles.len() * ROWS + index..],
            );
            tile(dot, row, (panels, &scales.0), totals, count);
        }
    }
    PANELS
}

#[inline(always)]
fn block_of<const STEPS: usize>(panel: &[Step], block: usize) -> &[Step; STEPS] {
    let steps = &panel.as_chunks().0[block];
    for step in 0..STEPS {
        prefetch(panel.as_ptr().wrapping_add(block * STEPS + step + AHEAD));
    }
    steps
}

#[inline(always)]
fn tile<D: BlockDot, const ROWS: usize, const PANELS: usize>(
    dot: D,
    rows: &[RowBlock; ROWS],
    (panels, scales): ([&PanelBlock; PANELS], &[Totals; PANELS]),
    totals: &mut [Totals],
    row_count: usize,
) {
    let sums = dot.sums(rows, panels);
    for panel in 0..PANELS {
        let totals = &mut totals[panel * row_count..][..ROWS];
        for row in 0..ROWS {
            dot.add_scaled(
                &mut totals[row],
                sums[row][panel],
                &scales[panel],
                rows[row].scale,
            );
        }
    }
}
