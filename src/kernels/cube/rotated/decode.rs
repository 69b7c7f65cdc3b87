//! Turns rotated weights back into floats, with a team for each block.

use burn::tensor::{DType, Shape};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::block::{BLOCK, CHUNK, Teams, mix, place_of, signed_gains};
use crate::kernels::cube::floats::nan;
use crate::kernels::cube::launch::{Grid, allocate_shaped, buffer};
use crate::kernels::cube::quads::{Quad, load, signed_bytes};

/// A row of weights for each of the `wanted` channels. One that does not exist gives NaN.
pub(crate) fn decode(wanted: CubeTensor, weights: [CubeTensor; 3], is_rotated: bool) -> CubeTensor {
    let (wanted, [words, scales, terms]) = (into_contiguous(wanted), weights.map(into_contiguous));
    let len = (terms.meta.num_elements() - scales.meta.num_elements()) / 2;
    let rows = wanted.meta.num_elements();
    let output = allocate_shaped(&words, Shape::new([rows, len]), DType::F32);
    let teams = Teams::of(&output, 1);
    let cubes = (rows * len.div_ceil(BLOCK)).div_ceil(teams.count());
    let Grid { count, dim } = Grid::of_cubes(&output, cubes, teams.cube.units);
    decode_blocks::launch(
        &output.client,
        count,
        dim,
        buffer(&wanted),
        buffer(&words),
        buffer(&scales),
        buffer(&terms),
        buffer(&output),
        len,
        is_rotated,
        teams,
    );
    output
}

#[cube(launch)]
fn decode_blocks(
    wanted: &[u32],
    words: &[i32],
    scales: &[f32],
    terms: &[f32],
    output: &mut [u32],
    len: usize,
    #[comptime] is_rotated: bool,
    #[comptime] teams: Teams,
) {
    let (count, padded_len) = (comptime!(teams.quads()), len.div_ceil(CHUNK) * CHUNK);
    let team = CUBE_POS * comptime!(teams.count()) + UNIT_POS as usize / teams.units;
    let (row, block) = (team / len.div_ceil(BLOCK), team % len.div_ceil(BLOCK));
    let (id, channels) = (wanted[min(row, wanted.len() - 1)] as usize, scales.len());
    let channel = min(id, channels - 1);
    let mut quads = Array::<Quad<f32>>::new(count);
    #[unroll]
    for index in 0..count {
        let place = min(place_of(block, index, teams), padded_len - 4);
        quads[index] =
            Quad::<f32>::cast_from(signed_bytes(words[(channel * padded_len + place) / 4]));
    }
    if is_rotated {
        mix(&mut quads, block, padded_len, 1usize, teams);
    }
    #[unroll]
    for index in 0..count {
        let place = place_of(block, index, teams);
        if is_rotated {
            quads[index] *= signed_gains(place, padded_len);
        }
        let rest = quads[index] * load::<f32>(terms, channels + len, place, len);
        let shared = load::<f32>(terms, channels, place, len) * Vector::new(terms[channel]);
        let weights = Quad::<u32>::reinterpret(rest * Vector::new(scales[channel]) + shared);
        #[unroll]
        for lane in 0..4usize {
            if row < wanted.len() && place + lane < len {
                output[row * len + place + lane] =
                    select(id < channels, weights.extract(lane), nan::<u32>());
            }
        }
    }
}
