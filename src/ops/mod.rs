//! Tensor operations: the backend extension, and the public functions that check arguments.

mod arguments;
mod blocks;
pub(crate) mod custom_backward;
pub(crate) mod device;
mod display;
mod extension;
pub(crate) mod flat;
pub(crate) mod gradient_hook;
mod integer;
mod matrix;
mod quantize;
mod quantizer;
pub(crate) mod scan;
mod sparse;
mod sparsifier;
mod stored;
mod top_k;

pub(crate) use blocks::{BlockOps, BlockWeights, ThroughBlocks};
pub(crate) use extension::CompressionOps;
pub(crate) use integer::{
    IntegerOps, PackedWeights, StraightThrough, check_range, with_linear_gradients,
};
pub use integer::{SymmetricQuantizer, SymmetricTensor};
pub use matrix::QuantizedMatrix;
pub use quantize::{quantize, unquantize, unquantize_add, unquantize_into};
pub use quantizer::Quantizer;
pub use sparse::SparseTensor;
pub use sparsifier::Sparsifier;
pub use top_k::{scatter, scatter_add, scatter_into, top_k};
