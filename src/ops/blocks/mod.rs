//! Products with weights in rotated blocks, for the layers in `nn`.

mod terms;
mod weights;

pub(crate) use weights::BlockWeights;
