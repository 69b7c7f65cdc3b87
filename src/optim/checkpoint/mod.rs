//! Saves and restores a whole job.
//!
//! Only rank 0 touches the disk, and the others' state travels to it and back. So no disk has to
//! be shared, and one rename commits the state of every rank.

mod folder;
mod inner;
mod load;
mod manifest;
mod save;
mod weights;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(super) use load::load;
pub(super) use save::save;

const MODEL: &str = "model.bpk";
const OPTIMIZER: &str = "optimizer.bpk";
const MOMENTS: &str = "moments.cbor";
const DELAYED: &str = "delayed.cbor";

fn residuals_of(rank: usize) -> String {
    format!("residuals-{rank}.cbor")
}

/// The tensors in which a rank's model differs from rank 0's, such as running statistics.
fn model_of(rank: usize) -> String {
    format!("model-{rank}.bpk")
}

/// Only with compressed updates, where each rank has its own.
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
