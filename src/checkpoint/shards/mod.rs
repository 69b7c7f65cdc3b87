//! A checkpoint of which each rank writes its own part, to whatever disk it has.
//!
//! The first rank to ask on each disk also writes the shared files. Nothing commits the whole: a
//! load finds what the ranks' disks have between them.

mod disk;
mod key;
mod save;
mod survey;

pub(crate) use disk::Verdicts;
pub(super) use disk::{refuse_other_run, supersede};
pub(crate) use save::{Save, Written, rescue};
pub(super) use survey::{Survey, look};
