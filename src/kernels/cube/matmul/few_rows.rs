//! The kernel for few rows, which is bound by reading the weights.
//!
//! A team takes one channel, and its units take that channel's chunks in turn.

use cubecl::prelude::*;

use super::operands::Operands;
use super::sums::{
    Finish, Quad, Sum, Terms, add_products, bias_of, merge, output_of, row_scale_of, value_of,
    weights_of, zero_sums,
};
use crate::kernels::cube::launch::{Grid, WARP, buffer, cube_units};

/// Rows that share one read of the weights.
const BAND: usize = 4;
/// Chunks that a unit asks for at once, to hide the latency of memory.
const LOADS: usize = 4;

pub(super) fn launch(operands: &Operands) {
    let output = &operands.output;
    let units = cube_units(output);
    let team = WARP.min(units);
    let band = if operands.rows == 1 { 1 } else { BAND };
    let cubes = operands.channels.div_ceil(units / team) * operands.rows.div_ceil(band);
    let grid = Grid::of_cubes(output, cubes, units);
    // SAFETY: the kernel clamps every line and chunk that it reads, and tests each output's place.
    unsafe {
        multiply_few_rows::launch_unchecked(
            &output.client,
            grid.count,
            grid.dim,
            buffer(&operands.input),
            buffer(&operands.row_scales),
            buffer(&operands.weights),
            buffer(&operands.scales),
            buffer(&operands.bias),
            buffer(&operands.offsets),
            buffer(&operands.parts),
            buffer(output),
            operands.rows,
            operands.chunks(),
            operands.terms,
            operands.finish,
            band,
            team,
            units,
            operands.element_types(),
        );
    }
}

#[cube(launch_unchecked)]
fn multiply_few_rows<L: Numeric, F: Float>(
    input: &[Quad<L>],
    row_scales: &[F],
    weights: &[Quad<i32>],
    scales: &[F],
    bias: &[F],
    offsets: &[F],
    parts: &[F],
    output: &mut [F],
    rows: usize,
    chunks: usize,
    #[comptime] terms: Terms,
    #[comptime] finish: Finish,
    #[comptime] band: usize,
    #[comptime] team: usize,
    #[comptime] units: usize,
    #[define(L, F)] _types: [ElemType; 2],
) {
    let (unit, channels) = (UNIT_POS as usize, scales.len());
    let (member, bands) = (unit % team, rows.div_ceil(band));
    // Neighbouring cubes read the same weights, which the cache then holds.
    let first_row = CUBE_POS % bands * band;
    let channel = CUBE_POS / bands * (units / team) + unit / team;
    let pieces = comptime!(terms.quads_per_chunk());

    let mut sums = zero_sums::<L>(band);
    let weights_start = min(channel, channels - 1) * chunks;
    for first in range_stepped(member, chunks, LOADS * team) {
        let mut codes = Array::<Quad<i32>>::new(LOADS);
        #[unroll]
        for load in 0..LOADS {
            codes[load] = weights[weights_start + min(first + load * team, chunks - 1)];
        }
        #[unroll]
        for load in 0..LOADS {
            let chunk = min(first + load * team, chunks - 1);
            #[unroll]
            for row in 0..band {
                let start = (min(first_row + row, rows - 1) * chunks + chunk) * pieces;
                let mut sum = sums[row];
                #[unroll]
                for part in 0..pieces {
                    let quad = weights_of::<L>(codes[load], part, terms);
                    sum = add_products::<L>(sum, input[start + part], quad, terms);
                }
                sums[row] = select(first + load * team < chunks, sum, sums[row]);
            }
        }
    }

    let mut shared = Shared::<[Sum<L>]>::new_slice(band * units);
    #[unroll]
    for row in 0..band {
        shared[unit * band + row] = sums[row];
    }
    sync_cube();
    for row in range_stepped(member, band, team) {
        if channel < channels && first_row + row < rows {
            let mut sum = Vector::new(L::from_int(0));
            #[unroll]
            for other in 0..team {
                sum = merge::<L>(sum, shared[(unit - member + other) * band + row], terms);
            }
            output[(first_row + row) * channels + channel] = output_of::<F>(
                value_of::<L, F>(sum, terms),
                row_scale_of::<F>(row_scales, first_row + row, terms),
                scales[channel],
                bias_of::<F>(
                    bias[channel],
                    offsets,
                    parts,
                    (first_row + row, channel),
                    finish,
                ),
                finish.is_row_first,
            );
        }
    }
}
