//! The products of a matrix with a few vectors, which [`LowRank`] describes.
//!
//! The rank is a run-time argument, and a unit works on four vectors at a time. The order of every
//! sum is fixed, which Burn's own products do not promise, so all replicas get the same bits.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::cube_shape::{CubeShape, sum_over};
use super::dense::add_rows;
use super::launch::{Grid, WARP, allocate, buffer, lanes_for, scalar, writable};
use crate::layout::{LowRank, WriteMode};

/// The vectors, or the rows, that a unit has in hand.
const HAND: usize = 4;

/// Returns the product of `scale * values + addend` with each right vector, and that matrix.
pub(crate) fn multiply_rows(
    values: CubeTensor,
    scale: f64,
    addend: CubeTensor,
    right: CubeTensor,
    format: LowRank,
) -> (CubeTensor, CubeTensor) {
    let (addend, right) = (into_contiguous(addend), into_contiguous(right));
    let values = writable(values, WriteMode::Add);
    let left = allocate(&values, format.left_len(), values.dtype);
    let lanes = lanes_for(&[&values, &addend, &right], format.width);
    let shape = CubeShape::of(&values, format.precision);
    let members = WARP.min(shape.units);
    let Grid { count, dim } = Grid::covering(&values, format.rows * members);
    // SAFETY: a unit touches only a row, columns and vectors that it has checked.
    unsafe {
        times_right::launch_unchecked(
            &values.client,
            count,
            dim,
            lanes,
            buffer(&values),
            buffer(&addend),
            buffer(&right),
            buffer(&left),
            scalar(scale, format.precision),
            format.rows,
            format.width / lanes,
            format.rank,
            members,
            shape,
            dtype_to_storage_type(values.dtype),
        );
    }
    (left, values)
}

/// A team of `members` units takes a row.
#[cube(launch_unchecked)]
fn times_right<F: Float, N: Size>(
    values: &mut [Vector<F, N>],
    addend: &[Vector<F, N>],
    right: &[Vector<F, N>],
    left: &mut [F],
    scale: InputScalar,
    rows: usize,
    across: usize,
    rank: usize,
    #[comptime] members: usize,
    #[comptime] shape: CubeShape,
    #[define(F)] _type: ElemType,
) {
    let (row, member) = (ABSOLUTE_POS / members, ABSOLUTE_POS % members);
    let scale = Vector::<F, N>::new(scale.get::<F>());
    for first in range_stepped(0, rank, HAND) {
        let mut sums = Vector::<F, Const<HAND>>::new(F::new(0.0f32));
        for start in range_stepped(0, across, members) {
            let column = start + member;
            if row < rows && column < across {
                let index = row * across + column;
                let mut value = values[index];
                if first == 0 {
                    value = fma(value, scale, addend[index]);
                    values[index] = value;
                }
                #[unroll]
                for own in 0..HAND {
                    // A clamp in place of this branch takes more registers, and then LLVM's PTX spills.
                    if first + own < rank {
                        let products = value * right[(first + own) * across + column];
                        let mut sum = sums.extract(own);
                        #[unroll]
                        for lane in 0..N::value() {
                            sum += products.extract(lane);
                        }
                        sums.insert(own, sum);
                    }
                }
            }
        }
        sums = sum_over::<F>(sums, 1usize, members, shape);
        #[unroll]
        for own in 0..HAND {
            if member == 0 && row < rows && first + own < rank {
                left[(first + own) * rows + row] = sums.extract(own);
            }
        }
    }
}

/// The product of each left vector with the matrix.
pub(crate) fn multiply_columns(
    values: CubeTensor,
    left: CubeTensor,
    format: LowRank,
) -> CubeTensor {
    let (values, left) = (into_contiguous(values), into_contiguous(left));
    let bands = format.rows.div_ceil(format.band_rows());
    let sums = allocate(&values, bands * format.right_len(), values.dtype);
    let lanes = lanes_for(&[&values, &sums], format.width);
    let across = format.width / lanes;
    let Grid { count, dim } = Grid::covering(&values, bands * format.rank.div_ceil(HAND) * across);
    // SAFETY: a unit checks its band, stops at the last row, and clamps or checks the vector's number.
    unsafe {
        times_left::launch_unchecked(
            &values.client,
            count,
            dim,
            lanes,
            buffer(&values),
            buffer(&left),
            buffer(&sums),
            format.rows,
            across,
            format.rank,
            format.band_rows(),
            dtype_to_storage_type(values.dtype),
        );
    }
    match bands {
        1 => sums,
        _ => add_rows(sums, format.right_len()),
    }
}

/// A unit goes down a few columns of one band.
#[cube(launch_unchecked)]
fn times_left<F: Float, N: Size>(
    values: &[Vector<F, N>],
    left: &[F],
    band_sums: &mut [Vector<F, N>],
    rows: usize,
    across: usize,
    rank: usize,
    band_rows: usize,
    #[define(F)] _type: ElemType,
) {
    let (hands, column) = (rank.div_ceil(HAND), ABSOLUTE_POS % across);
    let (band, first) = (
        ABSOLUTE_POS / across / hands,
        ABSOLUTE_POS / across % hands * HAND,
    );
    if band < rows.div_ceil(band_rows) {
        let mut sums = Array::<Vector<F, N>>::new(HAND);
        #[unroll]
        for own in 0..HAND {
            sums[own] = Vector::new(F::new(0.0f32));
        }
        for row in band * band_rows..min((band + 1) * band_rows, rows) {
            let value = values[row * across + column];
            #[unroll]
            for own in 0..HAND {
                sums[own] += value * Vector::new(left[min(first + own, rank - 1) * rows + row]);
            }
        }
        #[unroll]
        for own in 0..HAND {
            if first + own < rank {
                band_sums[(band * rank + first + own) * across + column] = sums[own];
            }
        }
    }
}

/// Writes `scale` times the matrix that the factors stand for.
pub(crate) fn expand(
    factors: [CubeTensor; 2],
    scale: f64,
    values: CubeTensor,
    format: LowRank,
    mode: WriteMode,
) -> CubeTensor {
    let ([left, right], values) = (factors.map(into_contiguous), writable(values, mode));
    let lanes = lanes_for(&[&values, &right], format.width);
    let across = format.width / lanes;
    let Grid { count, dim } = Grid::covering(&values, format.rows.div_ceil(HAND) * across);
    // SAFETY: a unit clamps the rows that it reads, and checks those that it writes.
    unsafe {
        add_products::launch_unchecked(
            &values.client,
            count,
            dim,
            lanes,
            buffer(&left),
            buffer(&right),
            buffer(&values),
            scalar(scale, format.precision),
            format.rows,
            across,
            format.rank,
            mode == WriteMode::Add,
            dtype_to_storage_type(values.dtype),
        );
    }
    values
}

/// A unit takes a few columns in each of a few rows.
#[cube(launch_unchecked)]
fn add_products<F: Float, N: Size>(
    left: &[F],
    right: &[Vector<F, N>],
    values: &mut [Vector<F, N>],
    scale: InputScalar,
    rows: usize,
    across: usize,
    rank: usize,
    #[comptime] is_added: bool,
    #[define(F)] _type: ElemType,
) {
    let (first, column) = (ABSOLUTE_POS / across * HAND, ABSOLUTE_POS % across);
    if first < rows {
        let mut sums = Array::<Vector<F, N>>::new(HAND);
        #[unroll]
        for own in 0..HAND {
            if is_added {
                sums[own] = values[min(first + own, rows - 1) * across + column];
            } else {
                sums[own] = Vector::new(F::new(0.0f32));
            }
        }
        for vector in 0..rank {
            let scaled = right[vector * across + column] * Vector::new(scale.get::<F>());
            #[unroll]
            for own in 0..HAND {
                sums[own] += scaled * Vector::new(left[vector * rows + min(first + own, rows - 1)]);
            }
        }
        #[unroll]
        for own in 0..HAND {
            if first + own < rows {
                values[(first + own) * across + column] = sums[own];
            }
        }
    }
}
