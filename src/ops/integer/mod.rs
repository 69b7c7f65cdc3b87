//! Integer matrix products, for the layers in `nn`.

mod bands;
mod extension;
mod packed;
mod straight_through;
mod symmetric;

pub(crate) use extension::IntegerOps;
pub(crate) use packed::PackedWeights;
pub(crate) use straight_through::{StraightThrough, with_linear_gradients};
pub use symmetric::{SymmetricQuantizer, SymmetricTensor};
