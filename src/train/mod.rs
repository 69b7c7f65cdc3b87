//! Runs Burn's `SupervisedTraining` on every rank, over a compressed optimizer.

mod agreement;
mod data;
mod epoch;
mod fit;
mod gauges;
mod learner;
mod loader_check;
mod output_gather;
mod packing;
mod poll;
mod position;
mod probe;
mod rank;
mod resume;
mod schedule;
mod silent;
mod strategy;
#[cfg(unix)]
mod terminal;
mod validation;

pub use data::{DistributedLoader, DistributedLoaderBuilder};
pub use learner::CompressedLearner;
