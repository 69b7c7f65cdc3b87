//! Reads and writes the tensors of any Burn module.

pub(crate) mod broadcast;
pub(crate) mod edits;
mod outline;
pub(crate) mod parameters;
pub(crate) mod probe;
pub(crate) mod tensors;
pub(crate) mod ties;
mod upload;
pub(crate) mod walk;

pub(crate) use parameters::{Devices, Flat, Parameter, are_present};
pub(crate) use upload::upload_into;
