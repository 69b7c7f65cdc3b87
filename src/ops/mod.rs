//! Functions on tensors, which check their arguments and call the ops of `backends`.

mod arguments;
mod blocks;
pub(crate) mod custom_backward;
mod display;
pub(crate) mod flat;
pub(crate) mod gradient_hook;
mod integer;
mod matrix;
mod quantize;
mod quantizer;
mod rotated;
pub(crate) mod scan;
pub(crate) mod sketch;
mod sparse;
mod sparsifier;
mod stored;
mod top_k;
pub(crate) mod transformer;

pub(crate) use blocks::BlockWeights;
pub(crate) use integer::operands::convert;
pub(crate) use integer::{PackedWeights, check_range, with_input_gradient, with_linear_gradients};
pub use integer::{SymmetricQuantizer, SymmetricTensor};
pub use matrix::QuantizedMatrix;
pub use quantize::{quantize, unquantize, unquantize_add, unquantize_into};
pub use quantizer::Quantizer;
pub(crate) use rotated::{RotatedWeights, SharedInput, TransposedWeights, weight_product};
pub use sparse::SparseTensor;
pub use sparsifier::Sparsifier;
pub use top_k::{scatter, scatter_add, scatter_into, top_k};
