//! The traits that add our ops to Burn's backends.

// The generated dispatch names NdArray, which Burn has deprecated.
#![cfg_attr(feature = "ndarray", allow(deprecated))]

pub(super) mod blocks;
pub(super) mod compression;
pub(super) mod gradients;
pub(super) mod integer;
pub(super) mod rotated;
#[cfg(feature = "flex")]
pub(super) mod transformer;

#[cfg(feature = "_cube")]
use burn::{backend::fusion::custom::TensorSpec, tensor::DType, tensor::Shape};

#[cfg(feature = "_cube")]
fn flat(len: usize, dtype: DType) -> TensorSpec {
    TensorSpec::new(Shape::new([len]), dtype)
}
