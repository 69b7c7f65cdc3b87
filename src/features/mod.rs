//! What a step does beside its method. Each feature is one type that owns its state.

mod base;
mod clipping;
mod decay;
mod seeds;
mod set;
mod widening;

pub(crate) use base::{FrozenBase, FrozenChecksums, checksum};
pub(crate) use decay::DecayCheck;
pub(crate) use seeds::Seeds;
pub(crate) use set::{FeatureSettings, Features};
