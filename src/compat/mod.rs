//! Everything that relies on how Burn 0.22 behaves in private. Each file has a test that pins it.

mod handover;
mod running_state;

pub(crate) use handover::for_another_thread;
pub(crate) use running_state::apply_running_updates;
