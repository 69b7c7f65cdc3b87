//! Keeps the ranks' weights and buffers together.
//!
//! All ranks step on the same bytes, but a GPU adds floats in no fixed order, and two kinds of device
//! round differently. So replicas can drift apart in their last bits. A checksum in the agreement
//! finds any difference. The ranks then copy rank 0's weights if rounding explains it, and end with
//! an error if it does not.

mod buffers;
mod check;
mod reconcile;
pub(crate) mod statistics;
mod tolerance;

pub(crate) use buffers::BufferSync;
pub(crate) use check::{ReplicaCheck, Scope};
