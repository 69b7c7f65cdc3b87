//! Integer matrix products, for the layers in `nn`.

mod bands;
pub(super) mod operands;
mod packed;
mod straight_through;
mod symmetric;

pub(super) use bands::{in_id_bands, in_row_bands};
pub(crate) use operands::check_range;
pub(crate) use packed::PackedWeights;
pub(super) use packed::{pack, unpack};
pub(crate) use straight_through::{with_input_gradient, with_linear_gradients};
pub use symmetric::{SymmetricQuantizer, SymmetricTensor};
