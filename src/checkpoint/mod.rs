//! Saves and restores a whole job.
//!
//! A job's state is a set of files: those that all ranks share, and each rank's own. `pack` makes
//! them, and `unpack` takes them from whichever ranks have them. In between they are `gathered` on the
//! disk of rank 0, written as `shards`, or only handed over. `state` has the layout of each file.

mod draft;
mod extra;
mod file;
mod folder;
mod gathered;
mod handover;
mod job;
mod load;
mod manifest;
mod mark;
mod mean_steps;
mod pack;
mod reader;
mod regroup;
pub(crate) mod shards;
mod state;
mod switch;
mod unpack;

pub(crate) use gathered::save;
pub(crate) use handover::Handover;
pub(crate) use job::{Extra, ExtraReader, Job, Snapshot};
pub(crate) use load::{LoadOptions, load};
pub(crate) use state::StateWriter;
