//! Reads and writes the tensors of any Burn module.

pub(crate) mod backward;
pub(crate) mod broadcast;
mod outline;
pub(crate) mod parameters;
mod replica_check;
pub(crate) mod tensors;
mod upload;
pub(crate) mod walk;

pub(crate) use parameters::{Devices, Flat, Parameter, are_present};
pub(crate) use replica_check::ReplicaCheck;
pub(crate) use upload::upload_into;
