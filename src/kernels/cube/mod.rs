//! CubeCL kernels for every GPU runtime.
//!
//! Sizes are run-time arguments, so a new shape seldom compiles anything. Nothing here reads back
//! to the host. The kernels that pass over whole tensors are launched without bounds checks.

#![allow(unsafe_code)]
// A kernel's buffers and sizes cannot be grouped as freely as a function's arguments.
#![allow(clippy::too_many_arguments)]
// Nor does a kernel have iterator adapters.
#![allow(clippy::needless_range_loop)]

pub(crate) mod bands;
pub(crate) mod basis;
pub(crate) mod bf16;
pub(crate) mod blocks;
mod columns;
mod cube_shape;
pub(crate) mod dense;
mod floats;
mod launch;
mod levels;
pub(crate) mod low_rank;
pub(crate) mod matmul;
mod quads;
pub(crate) mod quantize;
mod range;
pub(crate) mod rotated;
pub(crate) mod scan;
mod select_long;
mod select_short;
pub(crate) mod sketch;
pub(crate) mod symmetric;
#[cfg(all(test, feature = "_checks"))]
mod targets;
mod tiles;
pub(crate) mod top_k;
pub(crate) mod unquantize;
