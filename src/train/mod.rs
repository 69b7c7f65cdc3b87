//! Runs Burn's `SupervisedTraining` on every rank, over a compressed optimizer.

mod course;
mod cursor;
mod dealer;
mod epoch;
mod fit;
mod gauges;
mod learner;
mod logger;
mod outputs;
mod poll;
mod position;
mod post;
mod records;
mod schedule;
mod silent;
mod strategy;
#[cfg(unix)]
mod terminal;
mod validation;

pub use learner::CompressedLearner;
