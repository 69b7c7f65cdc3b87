//! Int8 products of rotated lines: a layer's weights, and its backward pass.

mod backward;
mod masked;
mod shared;
mod together;
mod weights;

pub(crate) use backward::{TransposedWeights, weight_product};
pub(crate) use shared::SharedInput;
pub(crate) use weights::RotatedWeights;
