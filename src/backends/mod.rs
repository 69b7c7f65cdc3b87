//! Thin glue from the extension trait to the kernels.

mod autodiff;
#[cfg(feature = "_cube")]
mod cube;
mod custom_backward;
#[cfg(feature = "flex")]
mod flex;
mod gradient_hook;
#[cfg(any(feature = "flex", feature = "ndarray"))]
mod host;
#[cfg(any(feature = "flex", feature = "ndarray"))]
mod host_blocks;
#[cfg(any(feature = "flex", feature = "ndarray"))]
mod host_integer;
#[cfg(feature = "ndarray")]
mod ndarray;
mod support;

pub(crate) use support::{check_support, is_gpu, len_limit, share_memory};
