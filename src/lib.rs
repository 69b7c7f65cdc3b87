//! Gradient compression for Burn.
#![deny(unsafe_code)]
#![warn(missing_docs)]

#[cfg(target_endian = "big")]
compile_error!("burn-compress stores little-endian words and needs a little-endian target");

mod backends;
mod codec;
mod comm;
mod error;
mod kernels;
mod layout;
mod ops;
mod optim;
mod reduce;

pub use codec::Compression;
pub use comm::{Batches, Communicator, ThreadCommunicator, Worker, run_threads};
pub use error::{BoxError, CommError, Error, Result};
pub use layout::{Quantization, RangeRule, Threshold};
pub use ops::{QuantizedMatrix, Quantizer, quantize, unquantize, unquantize_add, unquantize_into};
pub use optim::{
    CompressedOptimizer, CompressedOptimizerConfig, Residuals, Skip, Stats, StepError,
};
