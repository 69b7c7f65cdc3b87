//! What a transformer does between its linear layers, in f32.

// Indexed loops with constant bounds unroll, which keeps the arrays in registers.
#![allow(clippy::needless_range_loop)]

mod activation;
mod exp;
mod few_queries;
mod many_queries;
mod operands;
mod rows;
#[cfg(test)]
mod tests;

use fearless_simd::Level;

pub(crate) use activation::{activate, activation};
pub(crate) use operands::{Floats, Heads, Operands};
pub(crate) use rows::{normalise_rms, rotate_halves};

/// Attention that holds the scores of only a few keys at a time. Returns `[batch, positions, heads * width]`.
pub(crate) fn attend(level: Level, operands: &Operands) -> Vec<f32> {
    match few_queries::suits(operands) {
        true => few_queries::attend(level, operands),
        false => many_queries::attend(level, operands),
    }
}
