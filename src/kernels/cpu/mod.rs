//! CPU kernels on slices: vectorised with run-time detection, and threaded by Rayon.
//!
//! Vectors and tasks have fixed sizes, so a result depends on neither the instruction set nor the
//! thread count. Everything under a `dispatch!` is `#[inline(always)]`, closures too: code that
//! is not inlined is compiled without the detected instruction set.

pub(crate) mod bands;
pub(crate) mod bf16;
pub(crate) mod blocks;
pub(crate) mod dense;
mod hadamard;
pub(crate) mod halves;
mod interleave;
pub(crate) mod isa;
mod levels;
pub(crate) mod low_rank;
pub(crate) mod matmul;
mod pages;
pub(crate) mod panels;
mod prefetch;
pub(crate) mod quantize;
mod range;
pub(crate) mod rotated;
pub(crate) mod scan;
mod select;
pub(crate) mod sketch;
pub(crate) mod spare;
pub(crate) mod symmetric;
mod tasks;
mod team;
#[cfg(test)]
mod tests;
pub(crate) mod top_k;
#[cfg(feature = "flex")]
pub(crate) mod transformer;
mod vector;

pub(crate) use range::Input;
pub(crate) use vector::{Real, Word};
