//! Makes a few vectors orthonormal, as [`Basis`] describes, in one cube.
//!
//! A unit keeps to the same places in every vector, so units hand each other nothing but sums.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::crew::{Crew, exchange};
use super::floats::divide;
use super::launch::{Grid, allocate, buffer};
use crate::layout::Basis;

const LEAST_DIVISOR: f32 = Basis::LEAST_DIVISOR;
const LEAST_SHARE: f32 = Basis::LEAST_SHARE;
const FIRST_MIXER: u32 = Basis::MIXERS[0];
const SECOND_MIXER: u32 = Basis::MIXERS[1];

pub(crate) fn orthonormalize(vectors: CubeTensor, basis: Basis) -> CubeTensor {
    let vectors = into_contiguous(vectors);
    let values = vectors.meta.num_elements();
    let turned = allocate(&vectors, values, vectors.dtype);
    let crew = Crew::of(&vectors, basis.precision);
    let Grid { count, dim } = Grid::of_cubes(&vectors, 1, crew.units);
    // SAFETY: a unit checks its place in a vector, and both tensors have that many whole vectors.
    unsafe {
        gram_schmidt::launch_unchecked(
            &vectors.client,
            count,
            dim,
            buffer(&vectors),
            buffer(&turned),
            values / basis.len,
            basis.len,
            basis.noise,
            crew,
            dtype_to_storage_type(vectors.dtype),
        );
    }
    turned
}

/// Twice over, since once loses the right angle to a near parallel.
#[cube(launch_unchecked)]
fn gram_schmidt<F: Float>(
    vectors: &[F],
    basis: &mut [F],
    count: usize,
    len: usize,
    noise: f32,
    #[comptime] crew: Crew,
    #[define(F)] _type: ElemType,
) {
    let unit = UNIT_POS as usize;
    for vector in 0..count {
        let start = vector * len;
        let mut largest = F::new(LEAST_DIVISOR);
        for first in range_stepped(0, len, crew.units) {
            largest = max(largest, vectors[start + min(first + unit, len - 1)].abs());
        }
        for round in 0..comptime!(crew.units.ilog2() as usize) {
            largest = max(largest, exchange::<F>(largest, 1usize << round, crew));
        }
        for first in range_stepped(0, len, crew.units) {
            if first + unit < len {
                let index = start + first + unit;
                let added = F::cast_from(noise * pattern(index as u32));
                basis[index] = divide::<F>(vectors[index], largest) + added;
            }
        }
        let before = max(dot::<F>(&*basis, start, start, len, crew), F::new(1.0f32));
        for turn in 0..2 * vector {
            let other = turn % vector * len;
            let overlap = dot::<F>(&*basis, start, other, len, crew);
            for first in range_stepped(0, len, crew.units) {
                if first + unit < len {
                    let part = overlap * basis[other + first + unit];
                    basis[start + first + unit] -= part;
                }
            }
        }
        let after = dot::<F>(&*basis, start, start, len, crew);
        let least = F::new(LEAST_SHARE) * before;
        let factor =
            select(after > least, F::new(1.0f32), F::new(0.0f32)) / max(after, least).sqrt();
        for first in range_stepped(0, len, crew.units) {
            if first + unit < len {
                basis[start + first + unit] *= factor;
            }
        }
    }
}

/// Of the vectors that start at `one` and at `other`. All units of the cube must call it.
#[cube]
fn dot<F: Float>(vectors: &[F], one: usize, other: usize, len: usize, #[comptime] crew: Crew) -> F {
    let mut sum = F::new(0.0f32);
    for first in range_stepped(0, len, crew.units) {
        let place = first + UNIT_POS as usize;
        if place < len {
            sum += vectors[one + place] * vectors[other + place];
        }
    }
    for round in 0..comptime!(crew.units.ilog2() as usize) {
        sum += exchange::<F>(sum, 1usize << round, crew);
    }
    sum
}

#[cube]
fn pattern(index: u32) -> f32 {
    let once = (index + 1) * FIRST_MIXER;
    let twice = (once ^ (once >> 16)) * SECOND_MIXER;
    f32::cast_from(twice >> 16) / 32768.0 - 1.0
}
