//! The tensor-core kernel for few rows, which is bound by reading the weights.
//!
//! A cube takes a strip of 16 channels and 8 rows, straight from memory. Its planes share out the
//! chunks, and the first adds up their sums.

use burn::backend::cubecl::dtype_to_storage_type;
use cubecl::prelude::*;

use super::fragments::{LEFT_LINES, PLANE, RIGHT_LINES, SLICE, add_fragments, interleave};
use crate::kernels::cube::launch::{Grid, buffer};
use crate::kernels::cube::matmul::operands::Operands;
use crate::kernels::cube::matmul::sums::{Finish, Quad, bias_of, output_of};

const PLANES: usize = 8;
/// Slices that a plane asks for at once, to hide the latency of memory.
const LOADS: usize = 4;

pub(super) fn launch(operands: &Operands) {
    let output = &operands.output;
    let cubes = operands.channels.div_ceil(LEFT_LINES) * operands.rows.div_ceil(RIGHT_LINES);
    let Grid { count, dim } = Grid::of_cubes(output, cubes, PLANES * PLANE);
    // SAFETY: the kernel clamps every line and chunk that it reads, and tests each output's place.
    unsafe {
        multiply_strips::launch_unchecked(
            &output.client,
            count,
            dim,
            buffer(&operands.input),
            buffer(&operands.row_scales),
            buffer(&operands.weights),
            buffer(&operands.scales),
            buffer(&operands.bias),
            buffer(&operands.offsets),
            buffer(&operands.parts),
            buffer(output),
            operands.chunks(),
            operands.finish,
            dtype_to_storage_type(output.dtype),
        );
    }
}

#[cube(launch_unchecked)]
fn multiply_strips<F: Float>(
    input: &[Quad<i32>],
    row_scales: &[F],
    weights: &[Quad<i32>],
    scales: &[F],
    bias: &[F],
    offsets: &[F],
    parts: &[F],
    output: &mut [F],
    chunks: usize,
    #[comptime] finish: Finish,
    #[define(F)] _type: ElemType,
) {
    let (rows, channels, unit) = (row_scales.len(), scales.len(), UNIT_POS as usize);
    let (plane, g, t) = (unit / PLANE, unit % PLANE / SLICE, unit % SLICE);
    // Neighbouring cubes read the same weights, which the cache then holds.
    let bands = rows.div_ceil(RIGHT_LINES);
    let first_row = CUBE_POS % bands * RIGHT_LINES;
    let upper_channel = CUBE_POS / bands * LEFT_LINES + g;
    let upper_start = min(upper_channel, channels - 1) * chunks;
    let lower_start = min(upper_channel + LEFT_LINES / 2, channels - 1) * chunks;
    let row_start = min(first_row + g, rows - 1) * chunks;

    let zero = Quad::<i32>::new(0);
    let mut sums = zero;
    for first in range_stepped(plane * LOADS * SLICE, chunks, PLANES * LOADS * SLICE) {
        let mut fetched = Array::<Quad<i32>>::new(3 * LOADS);
        #[unroll]
        for load in 0..LOADS {
            let chunk = min(first + load * SLICE + t, chunks - 1);
            fetched[3 * load] = weights[upper_start + chunk];
            fetched[3 * load + 1] = weights[lower_start + chunk];
            fetched[3 * load + 2] = input[row_start + chunk];
        }
        #[unroll]
        for load in 0..LOADS {
            let is_live = first + load * SLICE + t < chunks;
            let right = select(is_live, fetched[3 * load + 2], zero);
            #[unroll]
            for half in 0..2usize {
                let left = interleave(fetched[3 * load], fetched[3 * load + 1], half);
                sums = add_fragments(sums, left, right, half);
            }
        }
    }

    let mut shared = Shared::<[Quad<i32>]>::new_slice(PLANES * PLANE);
    shared[unit] = sums;
    sync_cube();
    if plane == 0 {
        #[unroll]
        for other in 1..PLANES {
            sums += shared[other * PLANE + unit];
        }
        #[unroll]
        for index in 0..4usize {
            let channel = upper_channel + index / 2 * (LEFT_LINES / 2);
            let row = first_row + 2 * t + index % 2;
            if row < rows && channel < channels {
                output[row * channels + channel] = output_of::<F>(
                    F::cast_from(sums.extract(index)),
                    row_scales[row],
                    scales[channel],
                    bias_of::<F>(bias[channel], offsets, parts, (row, channel), finish),
                    finish.is_row_first,
                );
            }
        }
    }
}
