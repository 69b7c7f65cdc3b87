//! Runs Burn's `SupervisedTraining` on every rank, over a compressed optimizer.

mod cursor;
mod data_plan;
mod epoch;
mod fit;
mod gauges;
mod learner;
mod output_gather;
mod packing;
mod poll;
mod position;
mod rank;
mod schedule;
mod sharder;
mod silent;
mod strategy;
#[cfg(unix)]
mod terminal;
mod validation;

pub use learner::CompressedLearner;
