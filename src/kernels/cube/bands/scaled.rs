//! Encodes several bits. A team takes a tile: first the scales and the factors, and then the codes.

use cubecl::prelude::*;

use super::tile::{
    GROUP_ROWS, QUAD, ROWS, TILE_WIDTH, Teams, band_or_none, code_of_factor, code_of_scale,
    column_number, factor_of, is_live, load, store_scales,
};
use crate::kernels::cube::bf16::value_of;
use crate::kernels::cube::columns::Table;
use crate::kernels::cube::cube_shape::{CubeShape, sum_over};
use crate::kernels::cube::floats::divide;
use crate::layout::BandFormat;

#[cube(launch_unchecked)]
pub(super) fn encode_scaled<F: Float, N: Size>(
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
    let (team, member) = (
        CUBE_POS * teams.count + UNIT_POS as usize / teams.members,
        UNIT_POS as usize % teams.members,
    );
    let tile = team % across;
    let band = band_or_none(table, team / across, width, tile, bits);
    let (first_column, tile_width) = (
        tile * TILE_WIDTH + member * QUAD,
        min(width - tile * TILE_WIDTH, TILE_WIDTH),
    );
    let (scale, zero, top) = (
        scale.get::<F>(),
        F::new(0.0f32),
        F::new(comptime!(BandFormat::top(bits))),
    );
    let owned = comptime!(QUAD * teams.quads);

    let mut values = Array::<F>::new(comptime!(ROWS * owned));
    let mut factors = Array::<F>::new(owned);
    #[unroll(teams.is_unrolled)]
    for own in 0..owned {
        factors[own] = zero;
    }
    for first_row in range_stepped(0, GROUP_ROWS, ROWS) {
        load::<F, N>(
            input,
            &*residual,
            scale,
            &band,
            (first_row, first_column),
            &mut values,
            teams,
        );
        let scales = mean_scales::<F>(&values, tile_width, bits, teams, shape);
        if member == 0 {
            store_scales(records, &band, first_row, &scales);
        }
        #[unroll]
        for row in 0..ROWS {
            let per_unit = inverse::<F>(value_of::<F>(scales[row]));
            #[unroll(teams.is_unrolled)]
            for own in 0..owned {
                factors[own] = max(factors[own], values[row * owned + own].abs() * per_unit);
            }
        }
    }

    let mut inverses = Array::<F>::new(owned);
    let mut words = Array::<u32>::new(owned);
    #[unroll(teams.is_unrolled)]
    for quad in 0..teams.quads {
        let mut word = 0u32;
        #[unroll]
        for lane in 0..QUAD {
            let own = quad * QUAD + lane;
            let code = code_of_factor(f32::cast_from(
                factors[own] / F::new(comptime!(BandFormat::reach(bits))),
            ));
            factors[own] = factor_of::<F>(code);
            inverses[own] = inverse::<F>(factors[own]) * F::new(comptime!(BandFormat::lean(bits)));
            words[own] = 0;
            word |= code << (8 * lane as u32);
        }
        let column = column_number(first_column, quad * QUAD, teams);
        if band.rows > 0 && column < width {
            records[band.factors + column / QUAD] = word;
        }
    }

    for first_row in range_stepped(0, GROUP_ROWS, ROWS) {
        load::<F, N>(
            input,
            &*residual,
            scale,
            &band,
            (first_row, first_column),
            &mut values,
            teams,
        );
        // The same sums give the same scales, and no unit must wait for another's write.
        let scales = mean_scales::<F>(&values, tile_width, bits, teams, shape);
        let (group, shift) = (first_row * bits / 32, (first_row * bits % 32) as u32);
        let ends_word = shift + comptime!((ROWS * bits) as u32) >= 32;
        #[unroll(teams.is_unrolled)]
        for vector in 0..comptime!(owned / lanes) {
            let column = column_number(first_column, vector * lanes, teams);
            let mut codes = Array::<u32>::new(lanes);
            #[unroll]
            for lane in 0..lanes {
                codes[lane] = 0;
            }
            #[unroll]
            for row in 0..ROWS {
                let size = value_of::<F>(scales[row]);
                let (per_unit, mut left) = (inverse::<F>(size), Vector::<F, N>::new(zero));
                #[unroll]
                for lane in 0..lanes {
                    let (own, value) = (
                        vector * lanes + lane,
                        values[row * owned + vector * lanes + lane],
                    );
                    let steps = max(min(value * per_unit * inverses[own], top), -top).round();
                    left.insert(lane, value - steps * (size * factors[own]));
                    let code =
                        u32::reinterpret(i32::cast_from(steps)) & comptime!((1u32 << bits) - 1);
                    codes[lane] |= code << comptime!((row * bits) as u32);
                }
                if is_live(&band, first_row + row, column) {
                    residual[(band.start + (first_row + row) * width + column) / lanes] = left;
                }
            }
            #[unroll]
            for lane in 0..lanes {
                let word = words[vector * lanes + lane] | (codes[lane] << shift);
                if ends_word && 32 * group < band.rows * bits && column + lane < width {
                    records[band.codes + group * width + column + lane] = word;
                }
                words[vector * lanes + lane] =
                    select(ends_word, (codes[lane] >> 1) >> (31 - shift), word);
            }
        }
    }
}

/// The bf16 of the mean magnitude of each row in hand. All units of the cube must call it.
#[cube]
fn mean_scales<F: Float>(
    values: &Array<F>,
    tile_width: usize,
    #[comptime] bits: usize,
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
            sum += values[row * owned + own].abs();
        }
        sums.insert(row, sum);
    }
    sums = sum_over::<F>(sums, 1usize, teams.members, shape);
    let mut codes = Array::<u32>::new(ROWS);
    #[unroll]
    for row in 0..ROWS {
        codes[row] = code_of_scale(f32::cast_from(sums.extract(row)) / tile_width as f32, bits);
    }
    codes
}

/// Whatever has a size of zero gets a code of zero.
#[cube]
fn inverse<F: Float>(size: F) -> F {
    let (zero, one) = (F::new(0.0f32), F::new(1.0f32));
    select(
        size > zero,
        divide::<F>(one, select(size > zero, size, one)),
        zero,
    )
}
