//! Keeps the ranks' weights and buffers together.
//!
//! All ranks step on the same bytes, but a GPU adds floats in no fixed order, and two kinds of device
//! round differently. So replicas can drift apart in their last bits. A checksum in the agreement
//! finds any difference. The ranks then copy rank 0's weights if rounding explains it, and end with
//! an error if it does not.

mod buffers;
mod check;
mod committed;
mod ledger;
mod merge;
mod reconcile;
mod rule;
mod tolerance;

pub(crate) use buffers::{Buffer, BufferSync, Effort, Meaning};
pub(crate) use check::{ReplicaCheck, Scope};
pub(crate) use ledger::Ledger;
pub use rule::StateRule;
