//! Saves and restores a whole job.
//!
//! A job's state is a set of files: those that all ranks share, and each rank's own. `pack` makes
//! them, and `load` takes them from whichever ranks have them. In between they are gathered on the
//! disk of rank 0, written as `shards`, or only handed over.

mod arrays;
mod base;
mod drift;
mod extra;
mod factors;
mod folder;
mod gathered;
mod handover;
mod inner;
mod load;
mod manifest;
mod pack;
mod seed;
pub(crate) mod shards;
mod source;
mod weights;
mod writer;

use burn::optim::ModuleOptimizer;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use base::Base;
pub(crate) use extra::{Extra, ExtraReader, ExtraWriter};
pub(crate) use gathered::save;
pub(crate) use handover::Handover;
pub(crate) use inner::state_types;
pub(crate) use load::{LoadOptions, Snapshot, load};

use crate::collective::Reducer;
use crate::method::State;
use crate::{Method, Worker};

const MODEL: &str = "model.bpk";
const OPTIMIZER: &str = "optimizer.bpk";

/// One rank's side of a job, apart from its model.
pub(crate) struct Job<'a> {
    pub inner: &'a ModuleOptimizer,
    pub reducer: &'a Reducer,
    pub method: Method,
    /// The method's state. A load reads only the names in it.
    pub state: State,
    /// Whether each rank has an inner optimizer of its own.
    pub steps_alone: bool,
    /// Whether each rank's trained weights are its own.
    pub is_adrift: bool,
    /// Which parameters are being trained.
    pub updated: &'a [bool],
    /// Tells this run's checkpoints from those of others. A resumed run inherits it.
    pub run: u64,
    /// What this rank's next random numbers follow from.
    pub seed: Option<u64>,
    /// The tensors that need no saving while they stay as they are.
    pub base: Option<&'a Base>,
    pub extras: &'a [(String, Box<dyn Extra + 'a>)],
    /// Its traffic is counted apart, or it would hide the compression ratio.
    pub worker: Worker,
}

fn residuals_of(rank: usize) -> String {
    format!("residuals-{rank}.cbor")
}

/// The tensors in which a rank's model differs from the shared one, such as running statistics.
fn model_of(rank: usize) -> String {
    format!("model-{rank}.bpk")
}

/// Only under the methods in which each rank has its own.
fn optimizer_of(rank: usize) -> String {
    match rank {
        0 => OPTIMIZER.into(),
        _ => format!("optimizer-{rank}.bpk"),
    }
}

fn to_cbor(value: &impl Serialize) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).map_err(|error| error.to_string())?;
    Ok(bytes)
}

fn from_cbor<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    ciborium::from_reader(bytes).map_err(|error| match error {
        ciborium::de::Error::Semantic(_, reason) => reason,
        other => other.to_string(),
    })
}
