//! Rotates and rounds rows in one launch. A cube takes one row, or of a transposed matrix the four
//! that share its vectors.

use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::block::{BLOCK, CHUNK, Teams, mix, place_of, signed_gains};
use super::matrix::Matrix;
use crate::kernels::cube::cube_shape::{cube_max, max_over, sum_over};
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
    let len = values.meta.shape()[values.meta.num_dims() - 1];
    let teams = Teams::of(&values, len.div_ceil(BLOCK));
    // Four rows at once would take too much shared memory in teams that are wider than a plane.
    let matrix = match role != Role::Input && teams.cube.plane >= teams.units {
        true => Matrix::new(values),
        false => Matrix::of_rows(values),
    };
    let (values, terms, rows) = (&matrix.values, into_contiguous(terms), matrix.dims[0]);
    let words = allocate(values, rows * Rotation { len }.row_words(), DType::I32);
    let [scales, offsets] = [(); 2].map(|()| allocate(values, rows, DType::F32));
    let (together, stride) = if matrix.is_transposed {
        (4, rows)
    } else {
        (1, len)
    };
    let Grid { count, dim } = Grid::of_cubes(values, rows.div_ceil(together), teams.cube.units);
    // SAFETY: the kernel clamps its reads to the matrix and to the terms, and writes only its rows' results.
    unsafe {
        encode_row::launch_unchecked(
            &values.client,
            count,
            dim,
            lanes_for(&[values], stride),
            buffer(values),
            buffer(&terms),
            buffer(&words),
            buffer(&scales),
            buffer(&offsets),
            len,
            role,
            together,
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
    #[comptime] together: usize,
    #[comptime] teams: Teams,
) {
    let (first_row, rows) = (CUBE_POS * together, scales.len());
    if first_row >= rows {
        terminate!();
    }
    let (count, padded_len) = (comptime!(teams.quads()), len.div_ceil(CHUNK) * CHUNK);
    let (team, rounds) = (
        UNIT_POS as usize / teams.units,
        len.div_ceil(comptime!(BLOCK * teams.count())),
    );
    let mut quads = Array::<Quad<f32>>::new(comptime!(together * count));
    // It has a lane for each row.
    let mut widest = Quad::<u32>::new(0u32);
    let mut offset = Quad::<f32>::new(0.0f32);
    // The first pass finds the scale. A row of one round is then still in the registers.
    for pass in 0..2usize {
        for round in 0..rounds {
            let block = round * comptime!(teams.count()) + team;
            if pass == 0 || rounds > 1 {
                #[unroll]
                for index in 0..count {
                    let place = place_of(block, index, teams);
                    let read = quads_at::<N>(patterns, (rows, len), place, together);
                    if comptime!(role == Role::Input) {
                        offset += read[0] * load::<f32>(terms, terms.len() - 2 * len, place, len);
                    }
                    #[unroll]
                    for own in 0..together {
                        let at = (min(first_row + own, rows - 1), place, len);
                        quads[own * count + index] =
                            evened(read[own], terms, at, role) * signed_gains(place, padded_len);
                    }
                }
                mix(&mut quads, block, padded_len, together, teams);
            }
            #[unroll]
            for own in 0..together {
                let mut largest = widest.extract(own);
                if pass == 0 {
                    #[unroll]
                    for index in 0..count {
                        let quad = magnitudes_of::<f32, u32, Const<4>>(quads[own * count + index]);
                        largest = max(largest, largest_lane(quad));
                    }
                    widest.insert(own, largest);
                } else {
                    let (factor, _scale) = rounding_of::<f32, u32>(largest, TOP, FLOOR);
                    #[unroll]
                    for index in 0..count {
                        let (row, place) = (first_row + own, place_of(block, index, teams));
                        let word = pack::<f32>(quads[own * count + index], factor, 0usize, 4usize);
                        if place < padded_len && row < rows {
                            words[(row * padded_len + place) / 4] =
                                select(is_finite::<f32, u32>(largest), word, 0);
                        }
                    }
                }
            }
        }
        if pass == 0 {
            if comptime!(together == 1) {
                widest.insert(0usize, cube_max::<u32>(widest.extract(0usize), teams.cube));
            } else {
                widest = max_over(widest, 1usize, teams.cube.units, teams.cube);
            }
            if comptime!(role == Role::Input) {
                let sum = total(sum_over::<f32>(
                    offset,
                    1usize,
                    teams.cube.units,
                    teams.cube,
                ));
                if UNIT_POS == 0 {
                    offsets[first_row] = sum;
                }
            }
        }
    }
    #[unroll]
    for own in 0..together {
        if UNIT_POS == 0 && first_row + own < rows {
            scales[first_row + own] = rounding_of::<f32, u32>(widest.extract(own), TOP, FLOOR).1;
        }
    }
}

/// The quad at `place` in each of the cube's rows, with zeros beyond the matrix.
#[cube]
fn quads_at<N: Size>(
    patterns: &[Vector<u32, N>],
    dims: (usize, usize),
    place: usize,
    #[comptime] together: usize,
) -> Array<Quad<f32>> {
    let (rows, len) = dims;
    let mut quads = Array::<Quad<f32>>::new(together);
    if comptime!(together == 1) {
        quads[0] = Quad::<f32>::reinterpret(quad_at::<u32, N>(patterns, CUBE_POS, len, place / 4));
    } else {
        let mut columns = Array::<Quad<u32>>::new(4usize);
        #[unroll]
        for lane in 0..4usize {
            let column = quad_at::<u32, N>(patterns, min(place + lane, len - 1), rows, CUBE_POS);
            columns[lane] = select(place + lane < len, column, Vector::new(0u32));
        }
        #[unroll]
        for own in 0..together {
            let mut quad = Quad::<u32>::new(0u32);
            #[unroll]
            for lane in 0..4usize {
                quad.insert(lane, columns[lane].extract(own));
            }
            quads[own] = Quad::<f32>::reinterpret(quad);
        }
    }
    quads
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
