//! Rounds lines of floats to int8 after a [`Rotation`]. The products are those of `matmul`.

// Indexed loops with constant bounds unroll, which keeps the arrays in registers.
#![allow(clippy::needless_range_loop)]

mod columns;
mod product;
mod rows;
mod strip;
mod terms;
#[cfg(test)]
mod tests;
mod vectors;
mod zeros;

use fearless_simd::Level;

pub(crate) use self::product::{Activation, multiply, multiply_rounded};
use self::rows::Rows;
pub(crate) use self::rows::decode;
pub(crate) use self::strip::Matrix;
pub(crate) use self::terms::{mean_magnitudes, weight_terms};
pub(crate) use self::zeros::count_nonzero;
use super::panels::{self, Panels};
use crate::layout::{WeightTerms, Width};

/// Rounds a layer's input, whose rows have a value for each spread.
pub(crate) fn encode_input(level: Level, values: &[f32], terms: WeightTerms) -> Rows {
    rows::encode(level, values, terms.spreads, Some(terms.direction))
}

/// Rounds what the terms leave of a layer's weights, which have a column for each channel.
pub(crate) fn pack_weights(level: Level, matrix: Matrix, terms: WeightTerms) -> (Panels, Vec<f32>) {
    let factors: Vec<f32> = terms.spreads.iter().copied().map(terms::inverse).collect();
    columns::pack(level, matrix, &factors, Some(terms))
}

/// Rounds the columns of `matrix` into panels, after each row is multiplied by its factor.
pub(crate) fn pack_columns(level: Level, matrix: Matrix, factors: &[f32]) -> (Panels, Vec<f32>) {
    match matrix.is_transposed {
        true => rows::pack(level, matrix.values, factors),
        false => columns::pack(level, matrix, factors, None),
    }
}

/// The same, with a row of words for each column.
pub(crate) fn encode_columns(
    level: Level,
    matrix: Matrix,
    factors: &[f32],
) -> (Vec<i32>, Vec<f32>) {
    if matrix.is_transposed {
        let rows = rows::encode(level, matrix.values, factors, None);
        return (rows.words, rows.scales);
    }
    let (mut packed, scales) = columns::pack(level, matrix, factors, None);
    let words = panels::to_rows(packed.steps().as_flattened(), scales.len(), Width::I8);
    (words, scales)
}
