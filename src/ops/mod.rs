//! Tensor operations: the backend extension, and the public functions that check arguments.

mod display;
mod extension;
pub(crate) mod flat;
mod matrix;
mod quantize;
mod quantizer;
pub(crate) mod scan;
mod stored;

pub(crate) use extension::CompressionOps;
pub use matrix::QuantizedMatrix;
pub use quantize::{quantize, unquantize, unquantize_add, unquantize_into};
pub use quantizer::Quantizer;
