//! Runs Burn's `SupervisedTraining` on every rank, over a compressed optimizer.

mod fit;
mod learner;
mod logger;
mod ratio;
mod silent;
mod store;
mod strategy;

pub use learner::CompressedLearner;
