//! Products with weights in rotated blocks, for the layers in `nn`.

mod extension;
mod terms;
mod weights;

pub(crate) use extension::{BlockOps, ThroughBlocks};
pub(crate) use weights::BlockWeights;
