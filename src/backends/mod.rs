//! The backend-extension traits, their glue to the kernels, and the backward passes.

mod autodiff;
#[cfg(feature = "_cube")]
mod cube;
mod extension;
#[cfg(feature = "flex")]
mod flex;
#[cfg(feature = "flex")]
mod flex_transformer;
#[cfg(any(feature = "flex", feature = "ndarray"))]
mod host;
#[cfg(any(feature = "flex", feature = "ndarray"))]
mod host_blocks;
#[cfg(any(feature = "flex", feature = "ndarray"))]
mod host_integer;
#[cfg(any(feature = "flex", feature = "ndarray"))]
mod host_rotated;
#[cfg(feature = "ndarray")]
mod ndarray;
mod support;

pub(crate) use extension::gradients::{CustomBackward, GradientOps, GradientProduct};
pub(crate) use extension::rotated::RotatedOps;
#[cfg(feature = "flex")]
pub(crate) use extension::transformer::TransformerOps;
pub(crate) use extension::{blocks::BlockOps, compression::CompressionOps, integer::IntegerOps};
pub(crate) use support::{check_support, is_gpu, len_limit, share_memory};
