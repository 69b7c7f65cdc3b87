//! Keeps the ranks' weights together.
//!
//! All ranks step on the same bytes, but a GPU adds floats in no fixed order, and two kinds of device
//! round differently. So replicas can drift apart in their last bits. A checksum in the agreement
//! finds any difference. The ranks then copy rank 0's weights if rounding explains it, and end with
//! an error if it does not.

mod buffers;
mod check;
mod reconcile;
mod seeds;
pub(crate) mod statistics;
mod tolerance;

pub(crate) use buffers::BufferSync;
pub(crate) use check::ReplicaCheck;
pub(crate) use check::Scope;
pub(crate) use seeds::Seeds;
