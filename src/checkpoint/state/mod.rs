//! The files of each part of a job's state. `docs/formats.md` has their layouts.

mod arrays;
mod factors;
mod features;
pub(super) mod inner;
mod method;
mod reducer;
mod stateful;
pub(super) mod weights;

pub(super) use features::BASE;
pub(crate) use stateful::StateWriter;
pub(super) use stateful::{Layout, Stateful};
