//! What the kernels share: where a tile lies, how units load it, and the codes of scales and factors.

use cubecl::prelude::*;

use crate::kernels::cube::bf16::round_to_bf16;
use crate::kernels::cube::columns::{Column, Table, column_at};
use crate::kernels::cube::launch::WARP;
use crate::layout::BandFormat;

pub(super) const TILE_WIDTH: usize = BandFormat::TILE_WIDTH;
pub(super) const GROUP_ROWS: usize = BandFormat::GROUP_ROWS;
pub(super) const GROUPS: usize = BandFormat::SIGN_ROWS / GROUP_ROWS;
pub(super) const MIN_SCALE: f32 = BandFormat::MIN_SCALE;
const FACTOR_BIAS: u32 = BandFormat::FACTOR_BIAS;
const FACTOR_SHIFT: u32 = BandFormat::FACTOR_SHIFT;
/// Half a step of a factor's code.
const FACTOR_ROUNDING: u32 = 1 << (FACTOR_SHIFT - 1);

pub(super) const QUAD: usize = 4;
/// The rows that a unit has in hand, so that their loads are in flight together.
pub(super) const ROWS: usize = 4;

/// How a cube's units share their work. All are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Teams {
    pub count: usize,
    pub members: usize,
    /// Of each unit.
    pub quads: usize,
    /// Whether a unit's values fit its registers, which takes unrolled loops.
    pub is_unrolled: bool,
}

impl Teams {
    pub fn among(most_units: usize) -> Self {
        let count = GROUPS.min(most_units);
        let members = WARP.min(most_units / count);
        Self {
            count,
            members,
            quads: TILE_WIDTH / QUAD / members,
            is_unrolled: members == WARP,
        }
    }
}

/// Where a band's values lie, and the parts of its record.
#[derive(CubeType)]
pub(super) struct Band {
    pub start: usize,
    pub len: usize,
    pub width: usize,
    pub rows: usize,
    pub codes: usize,
    pub factors: usize,
    /// Those of one tile.
    pub scales: usize,
}

#[cube]
pub(super) fn band_of(column: &Column, width: usize, tile: usize, #[comptime] bits: usize) -> Band {
    let rows = column.len.div_ceil(width);
    let factors = column.record + (rows * bits).div_ceil(32) * width;
    Band {
        start: column.start,
        len: column.len,
        width,
        rows,
        codes: column.record,
        factors,
        scales: factors + width.div_ceil(QUAD) + tile * rows.div_ceil(2),
    }
}

/// Units beyond the last band meet the barriers too. They get one with nothing to write.
#[cube]
pub(super) fn band_or_none(
    table: &Table,
    number: usize,
    width: usize,
    tile: usize,
    #[comptime] bits: usize,
) -> Band {
    let mut band = band_of(
        &column_at(table, min(number, table.columns - 1)),
        width,
        tile,
        bits,
    );
    band.rows = select(number < table.columns, band.rows, 0);
    band.len = select(number < table.columns, band.len, 0);
    band
}

#[cube]
pub(super) fn is_live(band: &Band, row: usize, column: usize) -> bool {
    column < band.width && row * band.width + column < band.len
}

/// The column of a unit's value number `own` in a row. It may lie beyond the band.
#[cube]
pub(super) fn column_number(first_column: usize, own: usize, #[comptime] teams: Teams) -> usize {
    first_column + own / QUAD * comptime!(QUAD * teams.members) + own % QUAD
}

/// A unit's values in the rows from `corner` on, with zeros for what lies beyond the band.
#[cube]
pub(super) fn load<F: Float, N: Size>(
    input: &[Vector<F, N>],
    residual: &[Vector<F, N>],
    scale: F,
    band: &Band,
    corner: (usize, usize),
    values: &mut Array<F>,
    #[comptime] teams: Teams,
) {
    let (first_row, first_column) = corner;
    let (owned, lanes) = (comptime!(QUAD * teams.quads), N::value());
    #[unroll]
    for row in 0..ROWS {
        #[unroll(teams.is_unrolled)]
        for vector in 0..comptime!(owned / lanes) {
            let column = column_number(first_column, vector * lanes, teams);
            let is_live = is_live(band, first_row + row, column);
            let offset = select(is_live, (first_row + row) * band.width + column, 0);
            let index = (band.start + offset) / lanes;
            let sum = fma(residual[index], Vector::new(scale), input[index]);
            #[unroll]
            for lane in 0..lanes {
                let value = select(is_live, sum.extract(lane), F::new(0.0f32));
                values[row * owned + vector * lanes + lane] = value;
            }
        }
    }
}

/// The value of the low 8 bits.
#[cube]
pub(super) fn factor_of<F: Float>(codes: u32) -> F {
    let code = codes & 0xff;
    F::cast_from(f32::reinterpret(select(
        code == 0,
        0,
        (code + FACTOR_BIAS) << FACTOR_SHIFT,
    )))
}

#[cube]
pub(super) fn code_of_factor(factor: f32) -> u32 {
    let top = (u32::reinterpret(factor) + FACTOR_ROUNDING) >> FACTOR_SHIFT;
    min(max(top, FACTOR_BIAS) - FACTOR_BIAS, 0xff)
}

#[cube]
pub(super) fn code_of_scale(scale: f32, #[comptime] bits: usize) -> u32 {
    let code = round_to_bf16(min(scale, f32::new(comptime!(BandFormat::max_scale(bits)))));
    select(scale >= MIN_SCALE, code, 0)
}

/// Writes the bf16 scales of the rows in hand.
#[cube]
pub(super) fn store_scales(
    records: &mut [u32],
    band: &Band,
    first_row: usize,
    scales: &Array<u32>,
) {
    #[unroll]
    for pair in 0..comptime!(ROWS / 2) {
        if first_row + 2 * pair < band.rows {
            records[band.scales + first_row / 2 + pair] =
                scales[2 * pair] | (scales[2 * pair + 1] << 16);
        }
    }
}
