//! What a transformer does between its linear layers, in f32.

// Indexed loops with constant bounds unroll, which keeps the arrays in registers.
#![allow(clippy::needless_range_loop)]

mod activation;
mod attention;
mod exp;
mod few_queries;
mod many_queries;
mod rows;
#[cfg(test)]
mod tests;

pub(crate) use activation::activate;
pub(crate) use attention::{Floats, Heads, Operands, attend};
pub(crate) use rows::{normalise_rms, rotate_halves};
