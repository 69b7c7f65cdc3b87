//! The product. A team takes a tile of rows and channels, and its units take the blocks in turn.
//!
//! The floats add up in the same order in every tile, so a row's result does not depend on its batch.

use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::rotated::{
    HIGH_HALF, QUADS, factors_of, int8_scale, int8_words, level_byte, means_of, normalise,
    restored, rotate, scale_of, widest_of,
};
use crate::kernels::cube::launch::{Grid, allocate, allocate_shaped, buffer, cube_units};
use crate::kernels::cube::quads::{Quad, load, total};
use crate::layout::{BlockCodes, Blocks};

const LEN: usize = Blocks::LEN;
const NORM: f32 = Blocks::INPUT_NORM;
/// Small, since a narrow layer has few blocks. It still reads 256 bytes or more in one piece.
const TEAM: usize = 8;
/// The rows and the channels of a tile, unless there is only one row.
const TILE: usize = 4;

/// Maps the last dimension of `input` to the channels of the codes, scales and terms.
pub(crate) fn multiply(
    input: CubeTensor,
    weights: [CubeTensor; 3],
    bias: CubeTensor,
    format: Blocks,
) -> CubeTensor {
    let (input, bias) = (into_contiguous(input), into_contiguous(bias));
    let [codes, scales, terms] = weights.map(into_contiguous);
    let (rows, channels) = (
        input.meta.num_elements() / format.len,
        bias.meta.num_elements(),
    );

    let row_blocks = rows * format.count();
    let row_words = allocate(&input, row_blocks * Blocks::STEPS, DType::U32);
    let row_floats = allocate(&input, 2 * row_blocks, DType::F32);
    let Grid { count, dim } = Grid::covering(&input, row_blocks);
    encode_rows::launch(
        &input.client,
        count,
        dim,
        buffer(&input),
        buffer(&terms),
        buffer(&row_words),
        buffer(&row_floats),
    );

    let (mut shape, last) = (input.meta.shape().clone(), input.meta.num_dims() - 1);
    shape[last] = channels;
    let output = allocate_shaped(&input, shape, DType::F32);
    let (units, tile) = (cube_units(&output), if rows == 1 { 1 } else { TILE });
    let team = TEAM.min(units);
    let cubes = channels.div_ceil(units / team * tile) * rows.div_ceil(tile);
    let Grid { count, dim } = Grid::of_cubes(&output, cubes, units);
    // SAFETY: the kernel clamps every row and channel that it reads, and tests each output's place.
    unsafe {
        multiply_tiles::launch_unchecked(
            &output.client,
            count,
            dim,
            buffer(&row_words),
            buffer(&row_floats),
            buffer(&codes),
            buffer(&scales),
            buffer(&bias),
            buffer(&output),
            rows,
            format.count(),
            format.codes,
            tile,
            team,
            units,
        );
    }
    output
}

/// `floats` gets each block's scale, and its product with the means.
#[cube(launch)]
fn encode_rows(rows: &[f32], terms: &[u32], words: &mut [Quad<u32>], floats: &mut [u32]) {
    if 2 * ABSOLUTE_POS < floats.len() {
        let len = terms.len();
        let (row, block) = (
            ABSOLUTE_POS / len.div_ceil(LEN),
            ABSOLUTE_POS % len.div_ceil(LEN),
        );
        let (mut values, mut offset) = (Array::<Quad<f32>>::new(QUADS), Quad::<f32>::new(0.0f32));
        #[unroll]
        for index in 0..QUADS {
            let terms = load::<u32>(terms, 0usize, block * LEN + 4 * index, len);
            let inputs = load::<f32>(rows, row * len, block * LEN + 4 * index, len);
            offset += inputs * means_of(terms);
            values[index] = inputs * factors_of(terms);
        }
        rotate(&mut values);
        let widest = widest_of(&values, true);
        let size = normalise(&mut values, widest);
        let scale = int8_scale(&values, size, NORM);
        #[unroll]
        for index in 0..4usize {
            words[4 * ABSOLUTE_POS + index] = int8_words(&values, index, scale);
        }
        floats[2 * ABSOLUTE_POS] = restored(scale, widest);
        floats[2 * ABSOLUTE_POS + 1] = u32::reinterpret(total(offset));
    }
}

#[cube(launch_unchecked)]
fn multiply_tiles(
    row_words: &[Quad<i32>],
    row_floats: &[f32],
    words: &[Quad<u32>],
    scales: &[u32],
    bias: &[f32],
    output: &mut [f32],
    rows: usize,
    blocks: usize,
    #[comptime] codes: BlockCodes,
    #[comptime] tile: usize,
    #[comptime] team: usize,
    #[comptime] units: usize,
) {
    let (unit, channels, bands) = (UNIT_POS as usize, bias.len(), rows.div_ceil(tile));
    // Neighbouring cubes read the same weights, which the cache then holds.
    let (member, first_row) = (unit % team, CUBE_POS % bands * tile);
    let first_channel = (CUBE_POS / bands * (units / team) + unit / team) * tile;
    let area = comptime!(tile * tile);

    // For each byte of int4 codes, its two levels, 16 bits apart.
    let mut levels = Shared::<[u32]>::new_slice(comptime!(table_len(codes)));
    if comptime!(codes == BlockCodes::Int4) {
        for byte in range_stepped(unit, 256usize, units) {
            levels[byte] = level_byte(byte as u32) | level_byte(byte as u32 >> 4) << 16;
        }
        sync_cube();
    }

    let mut totals = Array::<f32>::new(area);
    #[unroll]
    for index in 0..area {
        totals[index] = 0.0f32;
    }
    for block in range_stepped(member, blocks, team) {
        let mut sums = Array::<i32>::new(area);
        #[unroll]
        for index in 0..area {
            sums[index] = 0i32;
        }
        for half in 0..2usize {
            #[unroll]
            for column in 0..tile {
                let channel = min(first_channel + column, channels - 1);
                let start = (channel * blocks + block) * comptime!(codes.block_words() / 4) + half;
                let mut low = words[start];
                let mut high = low;
                if comptime!(codes == BlockCodes::Int8) {
                    high = words[start + 2];
                } else {
                    #[unroll]
                    for lane in 0..4usize {
                        let word = low.extract(lane) as usize;
                        let first = levels[word & 0xff] | levels[(word >> 8) & 0xff] << 8;
                        let second = levels[(word >> 16) & 0xff] | levels[word >> 24] << 8;
                        low.insert(lane, first & 0xffff | second << 16);
                        high.insert(lane, first >> 16 | second & HIGH_HALF);
                    }
                }
                #[unroll]
                for row in 0..tile {
                    let start = (min(first_row + row, rows - 1) * blocks + block) * 4 + half;
                    let sum = add_products(sums[row * tile + column], row_words[start], low);
                    sums[row * tile + column] = add_products(sum, row_words[start + 2], high);
                }
            }
        }
        #[unroll]
        for index in 0..area {
            let channel = min(first_channel + index % tile, channels - 1);
            let scale = scale_of(scales[channel * blocks.div_ceil(2) + block / 2], block);
            let place = 2 * (min(first_row + index / tile, rows - 1) * blocks + block);
            let sum = f32::cast_from(sums[index]);
            totals[index] += fma(sum, scale * row_floats[place], row_floats[place + 1]);
        }
    }

    // A row at a time, to stay within the 16 KiB of shared memory that WebGPU promises.
    let mut shared = Shared::<[f32]>::new_slice(tile * units);
    #[unroll]
    for row in 0..tile {
        sync_cube();
        #[unroll]
        for column in 0..tile {
            shared[column * units + unit] = totals[row * tile + column];
        }
        sync_cube();
        for column in range_stepped(member, tile, team) {
            if first_row + row < rows && first_channel + column < channels {
                let mut sum = 0.0f32;
                for other in 0..team {
                    sum += shared[column * units + unit - member + other];
                }
                let channel = first_channel + column;
                output[(first_row + row) * channels + channel] = sum + bias[channel];
            }
        }
    }
}

fn table_len(codes: BlockCodes) -> usize {
    match codes {
        BlockCodes::Int8 => 1,
        BlockCodes::Int4 => 256,
    }
}

#[cube]
fn add_products(sum: i32, inputs: Quad<i32>, weights: Quad<u32>) -> i32 {
    let mut sum = sum;
    #[unroll]
    for lane in 0..4usize {
        sum = dp4a(
            inputs.extract(lane),
            i32::reinterpret(weights.extract(lane)),
            sum,
        );
    }
    sum
}
