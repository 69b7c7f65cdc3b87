//! Thin glue from the extension trait to the kernels.

#[cfg(feature = "_cube")]
mod cube;
#[cfg(feature = "flex")]
mod flex;
#[cfg(any(feature = "flex", feature = "ndarray"))]
mod host;
#[cfg(feature = "ndarray")]
mod ndarray;
mod support;

pub(crate) use support::check_support;
