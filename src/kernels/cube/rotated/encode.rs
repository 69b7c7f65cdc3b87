//! Rotates and rounds rows in one launch, with a cube for each.

use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::block::{BLOCK, CHUNK, Teams, mix, place_of, signed_gains};
use crate::kernels::cube::cube_shape::{cube_max, sum_over};
use crate::kernels::cube::floats::{is_finite, largest_lane, magnitudes_of};
use crate::kernels::cube::launch::{Grid, allocate, buffer, lanes_for};
use crate::kernels::cube::quads::{Quad, load, total};
use crate::kernels::cube::symmetric::{pack, quad_at, rounding_of};
use crate::layout::Rotation;

const TOP: f32 = 127.0;
const SMALLEST: f32 = f32::MIN_POSITIVE;
const FLOOR: f32 = TOP * SMALLEST;

/// What the rows are, which says what happens to them before the rotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// They are multiplied by the spreads, and their products with the direction are kept.
    Input,
    /// They lose their parts, and are divided by the spreads.
    Weights,
    /// In place of terms there is one factor for each place in a row.
    Scaled,
}

/// Encodes along the last dimension. Returns the rows' words, their scales, and for an input their offsets.
pub(crate) fn encode(values: CubeTensor, terms: CubeTensor, role: Role) -> [CubeTensor; 3] {
    let (values, terms) = (into_contiguous(values), into_contiguous(terms));
    let len = values.meta.shape()[values.meta.num_dims() - 1];
    let rows = values.meta.num_elements() / len;
    let words = allocate(&values, rows * Rotation { len }.row_words(), DType::I32);
    let [scales, offsets] = [(); 2].map(|()| allocate(&values, rows, DType::F32));
    let teams = Teams::of(&values, len.div_ceil(BLOCK));
    let Grid { count, dim } = Grid::of_cubes(&values, rows, teams.cube.units);
    // SAFETY: the kernel clamps its reads to a row and to the terms, and writes only that row's results.
    unsafe {
        encode_row::launch_unchecked(
            &values.client,
            count,
            dim,
            lanes_for(&[&values], len),
            buffer(&values),
            buffer(&terms),
            buffer(&words),
            buffer(&scales),
            buffer(&offsets),
            len,
            role,
            teams,
        );
    }
    [words, scales, offsets]
}

#[cube(launch_unchecked)]
fn encode_row<N: Size>(
    patterns: &[Vector<u32, N>],
    terms: &[f32],
    words: &mut [u32],
    scales: &mut [u32],
    offsets: &mut [f32],
    len: usize,
    #[comptime] role: Role,
    #[comptime] teams: Teams,
) {
    let row = CUBE_POS;
    if row >= scales.len() {
        terminate!();
    }
    let (count, padded_len) = (comptime!(teams.quads()), len.div_ceil(CHUNK) * CHUNK);
    let (team, rounds) = (
        UNIT_POS as usize / teams.units,
        len.div_ceil(comptime!(BLOCK * teams.count())),
    );
    let mut quads = Array::<Quad<f32>>::new(count);
    let mut widest = 0u32;
    let mut offset = Quad::<f32>::new(0.0f32);
    // The first pass finds the scale. A row of one round is then still in the registers.
    for pass in 0..2usize {
        let (factor, _scale) = rounding_of::<f32, u32>(widest, TOP, FLOOR);
        for round in 0..rounds {
            let block = round * comptime!(teams.count()) + team;
            if pass == 0 || rounds > 1 {
                #[unroll]
                for index in 0..count {
                    let place = place_of(block, index, teams);
                    let values =
                        Quad::<f32>::reinterpret(quad_at::<u32, N>(patterns, row, len, place / 4));
                    if comptime!(role == Role::Input) {
                        offset += values * load::<f32>(terms, terms.len() - 2 * len, place, len);
                    }
                    quads[index] = evened(values, terms, (row, place, len), role)
                        * signed_gains(place, padded_len);
                }
                mix(&mut quads, block, padded_len, teams);
            }
            #[unroll]
            for index in 0..count {
                let place = place_of(block, index, teams);
                if pass == 0 {
                    widest = max(
                        widest,
                        largest_lane(magnitudes_of::<f32, u32, Const<4>>(quads[index])),
                    );
                } else if place < padded_len {
                    let word = pack::<f32>(quads[index], factor, 0usize, 4usize);
                    words[(row * padded_len + place) / 4] =
                        select(is_finite::<f32, u32>(widest), word, 0);
                }
            }
        }
        if pass == 0 {
            widest = cube_max::<u32>(widest, teams.cube);
            if comptime!(role == Role::Input) {
                let sum = total(sum_over::<f32>(
                    offset,
                    1usize,
                    teams.cube.units,
                    teams.cube,
                ));
                if UNIT_POS == 0 {
                    offsets[row] = sum;
                }
            }
        }
    }
    if UNIT_POS == 0 {
        scales[row] = rounding_of::<f32, u32>(widest, TOP, FLOOR).1;
    }
}

/// `at` has the row, the quad's place in it, and its length.
#[cube]
fn evened(
    values: Quad<f32>,
    terms: &[f32],
    at: (usize, usize, usize),
    #[comptime] role: Role,
) -> Quad<f32> {
    let (row, place, len) = at;
    let mut factors = load::<f32>(terms, terms.len() - len, place, len);
    if comptime!(role == Role::Weights) {
        #[unroll]
        for lane in 0..4usize {
            // A division is a call that makes the kernel spill. A spread is never huge, and so needs none.
            let spread = factors.extract(lane);
            let root = max(spread, SMALLEST).inverse_sqrt();
            factors.insert(lane, select(spread >= SMALLEST, root * root, 0.0f32));
        }
        let direction = load::<f32>(terms, terms.len() - 2 * len, place, len);
        (values - direction * Vector::new(terms[row])) * factors
    } else {
        values * factors
    }
}
