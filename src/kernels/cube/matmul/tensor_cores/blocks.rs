//! The tensor-core kernel for many rows. A cube makes a block of outputs through shared memory, and
//! applies the scales and the bias as the sums leave its registers.
//!
//! Shared memory holds two stages, each laid out as the planes read it. While the planes multiply
//! one, the next is on its way from memory to their registers.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::fragments::{LEFT_LINES, PLANE, RIGHT_LINES, SLICE, add_fragments, interleave};
use crate::kernels::cube::launch::{Grid, buffer, lanes_for};
use crate::kernels::cube::matmul::operands::Operands;
use crate::kernels::cube::matmul::sums::{Finish, Quad, bias_of, outputs_of};

/// Cubes go down this many blocks before they go across, so that both operands stay in the cache.
const COLUMN_OF_BLOCKS: usize = 8;

/// The planes of a cube and the outputs of a plane, each as rows and channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::kernels::cube::matmul) struct Block {
    planes: (usize, usize),
    per_plane: (usize, usize),
    /// In a stage.
    slices: usize,
}

impl Block {
    /// Those whose stages fit the device's shared memory.
    pub(super) fn all(like: &CubeTensor) -> impl Iterator<Item = Self> {
        let room = like.client.properties().hardware.max_shared_memory_size;
        // Larger blocks read less for each product, and smaller ones fill the device sooner. Any
        // more for each unit would spill its registers.
        let shapes = [
            ((2, 4), (64, 64), 2),
            ((2, 4), (64, 64), 1),
            ((2, 4), (64, 32), 1),
            ((2, 2), (32, 32), 2),
        ];
        let blocks = shapes.into_iter().map(|(planes, per_plane, slices)| Self {
            planes,
            per_plane,
            slices,
        });
        blocks.filter(move |block| 2 * block.stage_quads() * size_of::<[i32; 4]>() <= room)
    }

    fn rows(self) -> usize {
        self.planes.0 * self.per_plane.0
    }

    fn channels(self) -> usize {
        self.planes.1 * self.per_plane.1
    }

    fn units(self) -> usize {
        self.planes.0 * self.planes.1 * PLANE
    }

    /// Of each line, in a stage.
    fn chunks(self) -> usize {
        self.slices * SLICE
    }

    fn stage_quads(self) -> usize {
        (self.rows() + self.channels()) * self.chunks()
    }

    /// The lines that the cube's units load at once.
    fn lines_per_turn(self) -> usize {
        self.units() / self.chunks()
    }

    /// A unit loads rows in pairs, to interleave them.
    fn row_turns(self) -> usize {
        self.rows() / 2 / self.lines_per_turn()
    }

    fn channel_turns(self) -> usize {
        self.channels() / self.lines_per_turn()
    }

    /// The fragments of a plane, down and across.
    fn fragments(self) -> (usize, usize) {
        let (rows, channels) = self.per_plane;
        (rows / LEFT_LINES, channels / RIGHT_LINES)
    }
}

pub(super) fn launch(operands: &Operands, block: Block) {
    let Operands {
        scales,
        bias,
        output,
        ..
    } = operands;
    let cubes = operands.rows.div_ceil(block.rows()) * operands.channels.div_ceil(block.channels());
    let Grid { count, dim } = Grid::of_cubes(output, cubes, block.units());
    // SAFETY: the kernel clamps every line and chunk that it reads, and tests each output's place.
    unsafe {
        multiply_blocks::launch_unchecked(
            &output.client,
            count,
            dim,
            lanes_for(&[output, scales, bias], operands.channels),
            buffer(&operands.input),
            buffer(&operands.row_scales),
            buffer(&operands.weights),
            buffer(scales),
            buffer(bias),
            buffer(&operands.offsets),
            buffer(&operands.parts),
            buffer(output),
            operands.chunks(),
            operands.finish,
            block,
            dtype_to_storage_type(output.dtype),
        );
    }
}

#[cube(launch_unchecked)]
fn multiply_blocks<F: Float, N: Size>(
    input: &[Quad<i32>],
    row_scales: &[F],
    weights: &[Quad<i32>],
    scales: &[Vector<F, N>],
    bias: &[Vector<F, N>],
    offsets: &[F],
    parts: &[F],
    output: &mut [Vector<F, N>],
    chunks: usize,
    #[comptime] finish: Finish,
    #[comptime] block: Block,
    #[define(F)] _type: ElemType,
) {
    let lanes = N::value();
    let (rows, channels) = (row_scales.len(), scales.len() * lanes);
    let down = rows.div_ceil(comptime!(block.rows()));
    let across = channels.div_ceil(comptime!(block.channels()));
    if CUBE_POS >= down * across {
        terminate!();
    }
    let per_band = COLUMN_OF_BLOCKS * across;
    let (top, in_band) = (CUBE_POS / per_band * COLUMN_OF_BLOCKS, CUBE_POS % per_band);
    let height = min(down - top, COLUMN_OF_BLOCKS);
    let first_row = (top + in_band % height) * comptime!(block.rows());
    let first_channel = in_band / height * comptime!(block.channels());

    let starts = line_starts((first_row, rows), (first_channel, channels), chunks, block);
    let sums = multiply_lines(input, weights, &starts, chunks, block);

    let (unit, fragments) = (UNIT_POS as usize, comptime!(block.fragments()));
    let (plane, g, t) = (unit / PLANE, unit % PLANE / SLICE, unit % SLICE);
    let own_row = first_row + plane / comptime!(block.planes.1) * comptime!(block.per_plane.0) + g;
    let own_channel =
        first_channel + plane % comptime!(block.planes.1) * comptime!(block.per_plane.1) + 4 * t;
    let lines = comptime!(2 * fragments.0);
    let mut own_scales = Array::<F>::new(lines);
    #[unroll]
    for line in 0..lines {
        own_scales[line] = row_scales[min(own_row + line * (LEFT_LINES / 2), rows - 1)];
    }
    #[unroll]
    for part in 0..comptime!(2 * fragments.1 / lanes) {
        let (pair, first) = comptime!((part * lanes / 4, part * lanes % 4));
        let channel = own_channel + comptime!(pair * 2 * RIGHT_LINES + first);
        let place = min(channel, channels - lanes) / lanes;
        let (scale, bias) = (scales[place], bias[place]);
        #[unroll]
        for line in 0..lines {
            let row = own_row + line * (LEFT_LINES / 2);
            let (mut values, mut own_bias) = (Vector::<F, N>::new(F::new(0.0f32)), bias);
            #[unroll]
            for lane in 0..lanes {
                let fragment = comptime!(line / 2 * fragments.1 + 2 * pair + (first + lane) / 2);
                let sum = sums[fragment].extract(comptime!(line % 2 * 2 + (first + lane) % 2));
                values.insert(lane, F::cast_from(sum));
                let at = (min(row, rows - 1), place * lanes + lane);
                own_bias.insert(
                    lane,
                    bias_of::<F>(bias.extract(lane), offsets, parts, at, finish),
                );
            }
            let values = outputs_of::<F, N>(
                values,
                own_scales[line],
                scale,
                own_bias,
                finish.is_row_first,
            );
            if row < rows && channel < channels {
                output[row * scales.len() + place] = values;
            }
        }
    }
}

/// Where the lines that this unit loads begin: its pairs of rows, then its channels.
#[cube]
fn line_starts(
    rows: (usize, usize),
    channels: (usize, usize),
    chunks: usize,
    #[comptime] block: Block,
) -> Array<usize> {
    let (row_turns, channel_turns) = comptime!((block.row_turns(), block.channel_turns()));
    let mut starts = Array::<usize>::new(comptime!(2 * row_turns + channel_turns));
    let own_line = UNIT_POS as usize / comptime!(block.chunks());
    #[unroll]
    for turn in 0..row_turns {
        let pair = own_line + comptime!(turn * block.lines_per_turn());
        let upper = rows.0 + pair / 8 * LEFT_LINES + pair % 8;
        starts[2 * turn] = min(upper, rows.1 - 1) * chunks;
        starts[2 * turn + 1] = min(upper + 8, rows.1 - 1) * chunks;
    }
    #[unroll]
    for turn in 0..channel_turns {
        let line = own_line + comptime!(turn * block.lines_per_turn());
        // Two fragments deal out 16 channels so that each unit gets four neighbours.
        let channel = channels.0 + line / 16 * 16 + line % 8 / 2 * 4 + line / 8 % 2 * 2 + line % 2;
        starts[2 * row_turns + turn] = min(channel, channels.1 - 1) * chunks;
    }
    starts
}

/// The sums of this unit's fragments, row by row.
#[cube]
fn multiply_lines(
    input: &[Quad<i32>],
    weights: &[Quad<i32>],
    starts: &Array<usize>,
    chunks: usize,
    #[comptime] block: Block,
) -> Array<Quad<i32>> {
    let (down, across) = comptime!(block.fragments());
    let (stage_chunks, stage_quads) = comptime!((block.chunks(), block.stage_quads()));
    let mut sums = Array::<Quad<i32>>::new(comptime!(down * across));
    #[unroll]
    for index in 0..comptime!(down * across) {
        sums[index] = Vector::new(0);
    }
    let mut stages = Shared::<[Quad<i32>]>::new_slice(comptime!(2 * stage_quads));
    let mut fetched = Array::<Quad<i32>>::new(comptime!(stage_quads / block.units()));

    let own_chunk = UNIT_POS as usize % stage_chunks;
    let first = min(own_chunk, chunks - 1);
    fetch(input, weights, starts, first, &mut fetched, block);
    stash(&fetched, own_chunk < chunks, &mut stages, 0usize, block);
    // A fetch and its stash share a turn. Across turns, LLVM moves the loads to where they are used.
    for stage in 0..chunks.div_ceil(stage_chunks) {
        sync_cube();
        let (base, next) = (
            stage % 2 * stage_quads,
            (stage + 1) * stage_chunks + own_chunk,
        );
        fetch(
            input,
            weights,
            starts,
            min(next, chunks - 1),
            &mut fetched,
            block,
        );
        multiply_stage(&stages, base, &mut sums, block);
        stash(
            &fetched,
            next < chunks,
            &mut stages,
            stage_quads - base,
            block,
        );
    }
    sums
}

#[cube]
fn fetch(
    input: &[Quad<i32>],
    weights: &[Quad<i32>],
    starts: &Array<usize>,
    chunk: usize,
    fetched: &mut Array<Quad<i32>>,
    #[comptime] block: Block,
) {
    let rows = comptime!(2 * block.row_turns());
    #[unroll]
    for line in 0..rows {
        fetched[line] = input[starts[line] + chunk];
    }
    #[unroll]
    for line in rows..comptime!(rows + block.channel_turns()) {
        fetched[line] = weights[starts[line] + chunk];
    }
}

/// Where a unit of a plane finds its part of an operand in `slice`. A slice holds both halves of
/// each left fragment, then the right fragments.
#[cube]
fn place_in_stage(slice: usize, operand: usize, unit: usize, #[comptime] block: Block) -> usize {
    // The flip keeps the two slices of a line, which are stored together, in different banks.
    slice * comptime!(block.stage_quads() / block.slices)
        + operand * PLANE
        + (unit ^ (slice * SLICE))
}

#[cube]
fn stash(
    fetched: &Array<Quad<i32>>,
    is_live: bool,
    stages: &mut [Quad<i32>],
    base: usize,
    #[comptime] block: Block,
) {
    let (row_turns, stage_chunks) = comptime!((block.row_turns(), block.chunks()));
    let (line, chunk) = (
        UNIT_POS as usize / stage_chunks,
        UNIT_POS as usize % stage_chunks,
    );
    let (slice, reader) = (chunk / SLICE, line % 8 * SLICE + chunk % SLICE);
    let per_turn = comptime!(block.lines_per_turn() / 8);
    let left = base + place_in_stage(slice, line / 8 * 2, reader, block);
    #[unroll]
    for turn in 0..row_turns {
        #[unroll]
        for half in 0..2usize {
            let quad = interleave(fetched[2 * turn], fetched[2 * turn + 1], half);
            stages[left + comptime!((2 * turn * per_turn + half) * PLANE)] =
                select(is_live, quad, Vector::new(0));
        }
    }
    let right = base + place_in_stage(slice, comptime!(block.rows() / 8) + line / 8, reader, block);
    #[unroll]
    for turn in 0..comptime!(block.channel_turns()) {
        stages[right + comptime!(turn * per_turn * PLANE)] = fetched[2 * row_turns + turn];
    }
}

#[cube]
fn multiply_stage(
    stages: &[Quad<i32>],
    base: usize,
    sums: &mut Array<Quad<i32>>,
    #[comptime] block: Block,
) {
    let (down, across) = comptime!(block.fragments());
    let (plane, unit) = (UNIT_POS as usize / PLANE, UNIT_POS as usize % PLANE);
    let first_left = plane / comptime!(block.planes.1) * comptime!(2 * down);
    let first_right = comptime!(block.rows() / 8) + plane % comptime!(block.planes.1) * across;
    #[unroll]
    for slice in 0..block.slices {
        let left_start = base + place_in_stage(slice, first_left, unit, block);
        let right_start = base + place_in_stage(slice, first_right, unit, block);
        let mut rights = Array::<Quad<i32>>::new(across);
        #[unroll]
        for column in 0..across {
            rights[column] = stages[right_start + column * PLANE];
        }
        #[unroll]
        for half in 0..2usize {
            #[unroll]
            for row in 0..down {
                let left = stages[left_start + comptime!((2 * row + half) * PLANE)];
                #[unroll]
                for column in 0..across {
                    let index = comptime!(row * across + column);
                    sums[index] = add_fragments(sums[index], left, rights[column], half);
                }
            }
        }
    }
}
