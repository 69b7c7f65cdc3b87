//! The files of each part of a job's state. `docs/formats.md` has their layouts.

pub(super) mod adapters;
pub(super) mod arrays;
mod clipper;
mod factors;
mod features;
pub(super) mod inner;
pub(super) mod method;
mod reducer;
pub(super) mod share;
mod stateful;
pub(super) mod weights;

pub(super) use features::{BASE, ledger_of};
pub(crate) use stateful::StateWriter;
pub(super) use stateful::{Layout, Stateful};
