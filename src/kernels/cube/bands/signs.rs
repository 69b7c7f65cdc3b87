//! Encodes signs. A cube takes a tile: first the factors, and then the scales and the signs.

use cubecl::prelude::*;

use super::tile::{
    Band, GROUP_ROWS, GROUPS, MIN_SCALE, QUAD, ROWS, TILE_WIDTH, Teams, band_or_none,
    code_of_factor, code_of_scale, column_number, factor_of, is_live, load, store_scales,
};
use crate::kernels::cube::bf16::value_of;
use crate::kernels::cube::columns::Table;
use crate::kernels::cube::cube_shape::{CubeShape, sum_over};
use crate::kernels::cube::floats::divide;
use crate::layout::BandFormat;

const GAIN: f32 = BandFormat::GAIN;

#[cube(launch_unchecked)]
pub(super) fn encode_signs<F: Float, N: Size>(
    input: &[Vector<F, N>],
    residual: &mut [Vector<F, N>],
    records: &mut [u32],
    table: &Table,
    scale: InputScalar,
    width: usize,
    #[comptime] bits: usize,
    #[comptime] teams: Teams,
    #[comptime] shape: CubeShape,
    #[define(F)] _type: ElemType,
) {
    let (across, lanes) = (width.div_ceil(TILE_WIDTH), N::value());
    let (number, tile) = (CUBE_POS / across, CUBE_POS % across);
    let band = band_or_none(table, number, width, tile, bits);
    let (team, member) = (
        UNIT_POS as usize / teams.members,
        UNIT_POS as usize % teams.members,
    );
    let first_column = tile * TILE_WIDTH + member * QUAD;
    let owned = comptime!(QUAD * teams.quads);
    let (scale, zero) = (scale.get::<F>(), F::new(0.0f32));

    let mut values = Array::<F>::new(comptime!(ROWS * owned));
    let mut factors = Array::<F>::new(owned);
    #[unroll(teams.is_unrolled)]
    for own in 0..owned {
        factors[own] = zero;
    }
    for turn in 0..comptime!(GROUPS / teams.count) {
        let group = team + turn * teams.count;
        let end = min((group + 1) * GROUP_ROWS, band.rows);
        for first_row in range_stepped(group * GROUP_ROWS, end, ROWS) {
            let corner = (first_row, first_column);
            load::<F, N>(input, &*residual, scale, &band, corner, &mut values, teams);
            #[unroll(teams.is_unrolled)]
            for index in 0..comptime!(ROWS * owned) {
                factors[index % owned] += values[index].abs();
            }
        }
    }
    let tile_width = min(width - tile * TILE_WIDTH, TILE_WIDTH);
    let gain = turn_sums_into_factors::<F>(
        &mut factors,
        records,
        &band,
        first_column,
        tile_width,
        teams,
        shape,
    );

    let mut words = Array::<u32>::new(owned);
    for turn in 0..comptime!(GROUPS / teams.count) {
        let group = team + turn * teams.count;
        #[unroll(teams.is_unrolled)]
        for own in 0..owned {
            words[own] = 0;
        }
        for stack in 0..comptime!(GROUP_ROWS / ROWS) {
            let first_row = group * GROUP_ROWS + stack * ROWS;
            let corner = (first_row, first_column);
            load::<F, N>(input, &*residual, scale, &band, corner, &mut values, teams);
            let scales = fit_scales::<F>(&values, &factors, gain, teams, shape);
            if member == 0 {
                store_scales(records, &band, first_row, &scales);
            }
            #[unroll]
            for row in 0..ROWS {
                let (size, bit) = (
                    value_of::<F>(scales[row]),
                    1u32 << (stack * ROWS + row) as u32,
                );
                #[unroll(teams.is_unrolled)]
                for vector in 0..comptime!(owned / lanes) {
                    let mut left = Vector::<F, N>::new(zero);
                    #[unroll]
                    for lane in 0..lanes {
                        let own = vector * lanes + lane;
                        let (value, sent) = (values[row * owned + own], size * factors[own]);
                        left.insert(lane, value - select(value < zero, -sent, sent));
                        words[own] |= select(value < zero, bit, 0);
                    }
                    let column = column_number(first_column, vector * lanes, teams);
                    if is_live(&band, first_row + row, column) {
                        residual[(band.start + (first_row + row) * width + column) / lanes] = left;
                    }
                }
            }
        }
        #[unroll(teams.is_unrolled)]
        for own in 0..owned {
            let column = column_number(first_column, own, teams);
            if group * GROUP_ROWS < band.rows && column < width {
                records[band.codes + group * width + column] = words[own];
            }
        }
    }
}

/// Adds up the teams' sums of each column, rounds each over their mean, and writes the codes.
/// Returns what turns a row's weighted sum into its scale. All units of the cube must call it.
#[cube]
fn turn_sums_into_factors<F: Float>(
    sums: &mut Array<F>,
    records: &mut [u32],
    band: &Band,
    first_column: usize,
    tile_width: usize,
    #[comptime] teams: Teams,
    #[comptime] shape: CubeShape,
) -> F {
    let mut totals = Vector::<F, Const<QUAD>>::new(F::new(0.0f32));
    #[unroll(teams.is_unrolled)]
    for quad in 0..teams.quads {
        let mut four = totals;
        #[unroll]
        for lane in 0..QUAD {
            four.insert(lane, sums[quad * QUAD + lane]);
        }
        four = sum_over::<F>(four, teams.members, shape.units, shape);
        #[unroll]
        for lane in 0..QUAD {
            sums[quad * QUAD + lane] = four.extract(lane);
        }
        totals += four;
    }
    let total = lanes_sum::<F>(sum_over::<F>(totals, 1usize, teams.members, shape));
    let per_sum = divide::<F>(F::cast_from(tile_width), max(total, F::new(MIN_SCALE)));

    let mut squares = Vector::<F, Const<QUAD>>::new(F::new(0.0f32));
    #[unroll(teams.is_unrolled)]
    for quad in 0..teams.quads {
        let mut word = 0u32;
        #[unroll]
        for lane in 0..QUAD {
            let code = code_of_factor(f32::cast_from(sums[quad * QUAD + lane] * per_sum));
            let factor = factor_of::<F>(code);
            sums[quad * QUAD + lane] = factor;
            squares.insert(lane, squares.extract(lane) + factor * factor);
            word |= code << (8 * lane as u32);
        }
        let column = column_number(first_column, quad * QUAD, teams);
        if (UNIT_POS as usize) < teams.members && band.rows > 0 && column < band.width {
            records[band.factors + column / QUAD] = word;
        }
    }
    let squares = lanes_sum::<F>(sum_over::<F>(squares, 1usize, teams.members, shape));
    F::new(GAIN) / max(squares, F::new(1.0f32))
}

/// The bf16 scale of each row in hand. All units of the cube must call it.
#[cube]
fn fit_scales<F: Float>(
    values: &Array<F>,
    factors: &Array<F>,
    gain: F,
    #[comptime] teams: Teams,
    #[comptime] shape: CubeShape,
) -> Array<u32> {
    let owned = comptime!(QUAD * teams.quads);
    let mut sums = Vector::<F, Const<ROWS>>::new(F::new(0.0f32));
    #[unroll]
    for row in 0..ROWS {
        let mut sum = F::new(0.0f32);
        #[unroll(teams.is_unrolled)]
        for own in 0..owned {
            sum += values[row * owned + own].abs() * factors[own];
        }
        sums.insert(row, sum);
    }
    sums = sum_over::<F>(sums, 1usize, teams.members, shape);
    let mut codes = Array::<u32>::new(ROWS);
    #[unroll]
    for row in 0..ROWS {
        codes[row] = code_of_scale(f32::cast_from(sums.extract(row) * gain), 1usize);
    }
    codes
}

#[cube]
fn lanes_sum<F: Float>(four: Vector<F, Const<4>>) -> F {
    (four.extract(0usize) + four.extract(1usize)) + (four.extract(2usize) + four.extract(3usize))
}
