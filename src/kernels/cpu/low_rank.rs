//! The products of a matrix with a few vectors, which [`LowRank`] describes.
//!
//! Each makes one pass over the matrix, and works on a row while it is in the cache.

use fearless_simd::{Level, dispatch, prelude::*};

use super::dense::add_rows;
use super::range::Input;
use super::tasks::{self, TASK_LEN};
use super::vector::{Real, dot};
use crate::layout::{Basis, LowRank, WriteMode};

fn task_rows(format: LowRank) -> usize {
    format.band_rows().max(TASK_LEN / format.width)
}

/// Makes `values` into `scale * values + addend`, and returns its product with each right vector.
pub(crate) fn multiply_rows<T: Real>(
    level: Level,
    values: &mut [T],
    input: Input<T>,
    right: &[T],
    format: LowRank,
) -> Vec<T> {
    let (width, band_len) = (format.width, task_rows(format) * format.width);
    let bands = values
        .chunks_mut(band_len)
        .zip(input.addend.chunks(band_len));
    let by_row = tasks::run(input.addend.len(), bands, |(band, addend)| {
        let mut products = Vec::with_capacity(band.len() / width * format.rank);
        for (row, addend) in band.chunks_exact_mut(width).zip(addend.chunks_exact(width)) {
            let input = Input { addend, ..input };
            dispatch!(level, simd => multiply_row(simd, row, input, right, &mut products));
        }
        products
    })
    .concat();
    let vector = |first: usize| by_row[first..].iter().step_by(format.rank).copied();
    (0..format.rank).flat_map(vector).collect()
}

#[inline(always)]
fn multiply_row<S: Simd, T: Real>(
    simd: S,
    row: &mut [T],
    input: Input<T>,
    right: &[T],
    products: &mut Vec<T>,
) {
    for (value, &added) in row.iter_mut().zip(input.addend) {
        *value = *value * input.scale + added;
    }
    for vector in right.chunks_exact(row.len()) {
        products.push(dot::<S, T, false>(simd, row, vector));
    }
}

/// The product of each left vector with the matrix.
pub(crate) fn multiply_columns<T: Real>(
    level: Level,
    values: &[T],
    left: &[T],
    format: LowRank,
) -> Vec<T> {
    let (width, rows) = (format.width, task_rows(format));
    let mut sums = vec![T::zero(); format.rows.div_ceil(rows) * format.right_len()];
    let bands = values
        .chunks(rows * width)
        .zip(sums.chunks_exact_mut(format.right_len()));
    tasks::run(values.len(), bands.enumerate(), |(number, (band, sums))| {
        for (index, row) in (number * rows..).zip(band.chunks_exact(width)) {
            for (sum, vector) in sums
                .chunks_exact_mut(width)
                .zip(left.chunks_exact(format.rows))
            {
                dispatch!(level, _simd => add_scaled(sum, vector[index], row));
            }
        }
    });
    add_rows(level, &sums, format.right_len())
}

/// Writes `scale` times the matrix that the factors stand for.
pub(crate) fn expand<T: Real>(
    level: Level,
    [left, right]: [&[T]; 2],
    scale: T,
    values: &mut [T],
    format: LowRank,
    mode: WriteMode,
) {
    let (width, rows, len) = (format.width, task_rows(format), values.len());
    tasks::run(
        len,
        values.chunks_mut(rows * width).enumerate(),
        |(number, band)| {
            for (index, row) in (number * rows..).zip(band.chunks_exact_mut(width)) {
                if mode == WriteMode::Overwrite {
                    row.fill(T::zero());
                }
                for (left, right) in left
                    .chunks_exact(format.rows)
                    .zip(right.chunks_exact(width))
                {
                    dispatch!(level, _simd => add_scaled(row, scale * left[index], right));
                }
            }
        },
    );
}

/// The compiler vectorises it for the instruction set that `dispatch!` selects.
#[inline(always)]
fn add_scaled<T: Real>(sums: &mut [T], scale: T, values: &[T]) {
    for (sum, &value) in sums.iter_mut().zip(values) {
        *sum += scale * value;
    }
}

/// Gram and Schmidt's method, twice over, since once loses the right angle to a near parallel.
pub(crate) fn orthonormalize<T: Real>(level: Level, vectors: &[T], basis: Basis) -> Vec<T> {
    let mut vectors = vectors.to_vec();
    let work = vectors.len() * basis.rank;
    tasks::run(work, vectors.chunks_exact_mut(basis.set_len()), |set| {
        for start in (0..set.len()).step_by(basis.len) {
            let (earlier, rest) = set.split_at_mut(start);
            dispatch!(level, simd => turn_away(simd, &mut rest[..basis.len], earlier, basis));
        }
    });
    vectors
}

#[inline(always)]
fn turn_away<S: Simd, T: Real>(simd: S, vector: &mut [T], earlier: &[T], basis: Basis) {
    let mut largest = T::of(Basis::LEAST_DIVISOR.into());
    for value in &*vector {
        largest = largest.max(value.abs());
    }
    for (index, value) in vector.iter_mut().enumerate() {
        *value = *value / largest + T::of((basis.noise * pattern(earlier.len() + index)).into());
    }
    let before = dot::<S, T, false>(simd, vector, vector).max(T::one());
    for _ in 0..2 {
        for other in earlier.chunks_exact(basis.len) {
            let overlap = dot::<S, T, false>(simd, vector, other);
            add_scaled(vector, -overlap, other);
        }
    }
    let after = dot::<S, T, false>(simd, vector, vector);
    let is_new = after > T::of(Basis::LEAST_SHARE.into()) * before;
    let factor = if is_new {
        after.sqrt().recip()
    } else {
        T::zero()
    };
    for value in vector {
        *value *= factor;
    }
}

#[inline(always)]
fn pattern(index: usize) -> f32 {
    let mut bits = (index as u32).wrapping_add(1);
    for mixer in Basis::MIXERS {
        bits = bits.wrapping_mul(mixer);
        bits ^= bits >> 16;
    }
    (bits >> 16) as f32 / 32768.0 - 1.0
}
