//! The kernel for many rows. A cube makes 64 by 64 outputs through shared memory, and each of its
//! units 4 by 4 in registers.
//!
//! It visits chunks in the order in which the few-rows kernel adds them, so that a float row's
//! result does not depend on its batch.

use cubecl::prelude::*;

use super::operands::Operands;
use super::sums::{
    Finish, Quad, Sum, Terms, add_products, bias_of, merge, output_of, row_scale_of, value_of,
    weights_of, zero_sums,
};
use crate::kernels::cube::launch::{Grid, WARP, buffer};

const TILE: usize = 64;
const PER_UNIT: usize = 4;
const SIDE: usize = TILE / PER_UNIT;
pub(super) const UNITS: usize = SIDE * SIDE;
/// The quads of each line in one stage: a unit loads one of the input and one of the weights.
const STAGE: usize = UNITS / TILE;
/// A spare quad keeps neighbouring lines in different banks.
const PITCH: usize = STAGE + 1;

pub(super) fn launch(operands: &Operands) {
    let output = &operands.output;
    let cubes = operands.rows.div_ceil(TILE) * operands.channels.div_ceil(TILE);
    let grid = Grid::of_cubes(output, cubes, UNITS);
    // SAFETY: the kernel clamps or tests every line and chunk that it reads, and each output's place.
    unsafe {
        multiply_tiles::launch_unchecked(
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
            operands.element_types(),
        );
    }
}

#[cube(launch_unchecked)]
fn multiply_tiles<L: Numeric, F: Float>(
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
    #[define(L, F)] _types: [ElemType; 2],
) {
    let (unit, channels) = (UNIT_POS as usize, scales.len());
    let first_row = CUBE_POS / channels.div_ceil(TILE) * TILE;
    let first_channel = CUBE_POS % channels.div_ceil(TILE) * TILE;
    let pieces = comptime!(terms.quads_per_chunk());
    let (quads, stages) = (chunks * pieces, (chunks * pieces).div_ceil(STAGE));
    let input_start = min(first_row + unit / STAGE, rows - 1) * quads;
    let weights_start = min(first_channel + unit / STAGE, channels - 1) * chunks;

    let mut staged_input = Shared::<[Quad<L>]>::new_slice(TILE * PITCH);
    let mut staged_weights = Shared::<[Quad<L>]>::new_slice(TILE * PITCH);
    let mut totals = zero_sums::<L>(PER_UNIT * PER_UNIT);
    let turns = comptime!(if terms == Terms::Floats { WARP } else { 1 });
    for turn in 0..min(stages, turns) {
        let mut sums = zero_sums::<L>(PER_UNIT * PER_UNIT);
        for stage in range_stepped(turn, stages, turns) {
            let quad = stage * STAGE + unit % STAGE;
            let place = unit / STAGE * PITCH + unit % STAGE;
            if quad < quads {
                let codes = weights[weights_start + quad / pieces];
                staged_input[place] = input[input_start + quad];
                staged_weights[place] = weights_of::<L>(codes, quad % pieces, terms);
            } else {
                staged_input[place] = Vector::new(L::from_int(0));
                staged_weights[place] = Vector::new(L::from_int(0));
            }
            sync_cube();
            if comptime!(terms == Terms::Int16) {
                // With a bound that it could unroll, NVRTC runs out of registers.
                for step in 0..min(quads - stage * STAGE, STAGE) {
                    add_step::<L>(&mut sums, &staged_input, &staged_weights, step, terms);
                }
            } else {
                #[unroll]
                for step in 0..STAGE {
                    add_step::<L>(&mut sums, &staged_input, &staged_weights, step, terms);
                }
            }
            sync_cube();
        }
        #[unroll]
        for index in 0..PER_UNIT * PER_UNIT {
            totals[index] = merge::<L>(totals[index], sums[index], terms);
        }
    }

    #[unroll]
    for index in 0..PER_UNIT * PER_UNIT {
        let row = first_row + unit / SIDE + index / PER_UNIT * SIDE;
        let channel = first_channel + unit % SIDE + index % PER_UNIT * SIDE;
        if row < rows && channel < channels {
            output[row * channels + channel] = output_of::<F>(
                value_of::<L, F>(totals[index], terms),
                row_scale_of::<F>(row_scales, row, terms),
                scales[channel],
                bias_of::<F>(bias[channel], offsets, parts, (row, channel), finish),
                finish.is_row_first,
            );
        }
    }
}

/// Adds the products of quad number `step` of this unit's staged lines.
#[cube]
fn add_step<L: Numeric>(
    sums: &mut Array<Sum<L>>,
    input: &[Quad<L>],
    weights: &[Quad<L>],
    step: usize,
    #[comptime] terms: Terms,
) {
    let unit = UNIT_POS as usize;
    let mut own_weights = Array::<Quad<L>>::new(PER_UNIT);
    #[unroll]
    for j in 0..PER_UNIT {
        own_weights[j] = weights[(unit % SIDE + j * SIDE) * PITCH + step];
    }
    #[unroll]
    for i in 0..PER_UNIT {
        let own_input = input[(unit / SIDE + i * SIDE) * PITCH + step];
        #[unroll]
        for j in 0..PER_UNIT {
            let sum = sums[i * PER_UNIT + j];
            sums[i * PER_UNIT + j] = add_products::<L>(sum, own_input, own_weights[j], terms);
        }
    }
}
