//! Makes sets of a few vectors orthonormal, as [`Basis`] describes, with one cube for each set.
//!
//! A unit keeps to the same places in every vector, so units hand each other nothing but sums. One
//! pass finds a vector's overlaps with many earlier ones, and one more takes them all out. That is
//! the classical method of Gram and Schmidt, which is accurate when it is done twice.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::cube_shape::{CubeShape, exchange, sum_over};
use super::floats::divide;
use super::launch::{Grid, allocate, buffer};
use crate::layout::Basis;

const LEAST_DIVISOR: f32 = Basis::LEAST_DIVISOR;
const LEAST_SHARE: f32 = Basis::LEAST_SHARE;
const FIRST_MIXER: u32 = Basis::MIXERS[0];
const SECOND_MIXER: u32 = Basis::MIXERS[1];

/// A unit holds the overlaps with up to four times this many vectors in its registers.
const MOST_QUADS: usize = 8;

pub(crate) fn orthonormalize(vectors: CubeTensor, basis: Basis) -> CubeTensor {
    let vectors = into_contiguous(vectors);
    let values = vectors.meta.num_elements();
    let (turned, sets) = (
        allocate(&vectors, values, vectors.dtype),
        values / basis.set_len(),
    );
    let shape = CubeShape::of(&vectors, basis.precision);
    let Grid { count, dim } = Grid::of_cubes(&vectors, sets, shape.units);
    // SAFETY: a cube checks its set, a unit checks its place in a vector and the vector's number,
    // and both tensors have that many whole sets.
    unsafe {
        gram_schmidt::launch_unchecked(
            &vectors.client,
            count,
            dim,
            buffer(&vectors),
            buffer(&turned),
            sets,
            basis.rank,
            basis.len,
            basis.noise,
            basis.rank.div_ceil(4).next_power_of_two().min(MOST_QUADS),
            shape,
            dtype_to_storage_type(vectors.dtype),
        );
    }
    turned
}

#[cube(launch_unchecked)]
fn gram_schmidt<F: Float>(
    vectors: &[F],
    basis: &mut [F],
    sets: usize,
    rank: usize,
    len: usize,
    noise: f32,
    #[comptime] quads: usize,
    #[comptime] shape: CubeShape,
    #[define(F)] _type: ElemType,
) {
    let (unit, set) = (UNIT_POS as usize, CUBE_POS * rank * len);
    for vector in 0..select(CUBE_POS < sets, rank, 0) {
        let start = set + vector * len;
        let mut largest = F::new(LEAST_DIVISOR);
        for place in range_stepped(unit, len, shape.units) {
            largest = max(largest, vectors[start + place].abs());
        }
        for round in 0..comptime!(shape.units.ilog2() as usize) {
            largest = max(largest, exchange::<F>(largest, 1usize << round, shape));
        }
        let mut before = F::new(0.0f32);
        for place in range_stepped(unit, len, shape.units) {
            let added = F::cast_from(noise * pattern((vector * len + place) as u32));
            let value = divide::<F>(vectors[start + place], largest) + added;
            basis[start + place] = value;
            before += value * value;
        }
        let (mut after, groups) = (before, vector.div_ceil(comptime!(4 * quads)));
        for turn in 0..2 * groups {
            let first = turn % groups * comptime!(4 * quads);
            let others = set + first * len;
            after = turn_away::<F>(basis, start, others, vector - first, len, quads, shape);
        }
        let mut squares = Vector::<F, Const<4>>::new(before);
        squares.insert(1usize, after);
        squares = sum_over::<F>(squares, 1usize, shape.units, shape);
        let least = F::new(LEAST_SHARE) * max(squares.extract(0usize), F::new(1.0f32));
        let left = squares.extract(1usize);
        let factor = select(left > least, F::new(1.0f32), F::new(0.0f32)) / max(left, least).sqrt();
        for place in range_stepped(unit, len, shape.units) {
            basis[start + place] *= factor;
        }
    }
}

/// Takes out of the vector at `start` its overlaps with the `count` vectors at `others`, or with as
/// many of them as `quads` hold. Returns the squares that are left at this unit's places. All units
/// of the cube must call it.
#[cube]
fn turn_away<F: Float>(
    basis: &mut [F],
    start: usize,
    others: usize,
    count: usize,
    len: usize,
    #[comptime] quads: usize,
    #[comptime] shape: CubeShape,
) -> F {
    let mut overlaps = Array::<Vector<F, Const<4>>>::new(quads);
    #[unroll]
    for quad in 0..quads {
        overlaps[quad] = Vector::new(F::new(0.0f32));
    }
    for place in range_stepped(UNIT_POS as usize, len, shape.units) {
        let value = Vector::<F, Const<4>>::new(basis[start + place]);
        #[unroll]
        for quad in 0..quads {
            overlaps[quad] += value * four_at::<F>(&*basis, others + place, 4 * quad, count, len);
        }
    }
    // The quads take turns in the first register, so that one buffer of shared memory serves all.
    for _ in range_stepped(0, quads, 1) {
        let total = sum_over::<F>(overlaps[0], 1usize, shape.units, shape);
        #[unroll]
        for quad in 1..quads {
            overlaps[quad - 1] = overlaps[quad];
        }
        overlaps[quads - 1] = total;
    }
    let mut squares = F::new(0.0f32);
    for place in range_stepped(UNIT_POS as usize, len, shape.units) {
        let mut parts = Vector::<F, Const<4>>::new(F::new(0.0f32));
        #[unroll]
        for quad in 0..quads {
            parts += overlaps[quad] * four_at::<F>(&*basis, others + place, 4 * quad, count, len);
        }
        let mut value = basis[start + place];
        #[unroll]
        for lane in 0..4usize {
            value -= parts.extract(lane);
        }
        basis[start + place] = value;
        squares += value * value;
    }
    squares
}

/// The value at `place` in four vectors from number `first` on. Those from `count` on give zero.
#[cube]
fn four_at<F: Float>(
    basis: &[F],
    place: usize,
    first: usize,
    count: usize,
    len: usize,
) -> Vector<F, Const<4>> {
    let mut four = Vector::<F, Const<4>>::new(F::new(0.0f32));
    #[unroll]
    for lane in 0..4usize {
        if first + lane < count {
            four.insert(lane, basis[place + (first + lane) * len]);
        }
    }
    four
}

#[cube]
fn pattern(index: u32) -> f32 {
    let once = (index + 1) * FIRST_MIXER;
    let twice = (once ^ (once >> 16)) * SECOND_MIXER;
    f32::cast_from(twice >> 16) / 32768.0 - 1.0
}
