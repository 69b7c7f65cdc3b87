//! Moves bytes between ranks. Knows nothing of tensors.

mod batches;
mod communicator;
mod consensus;
mod launch;
mod threads;
mod worker;

pub use batches::Batches;
pub use communicator::Communicator;
pub(crate) use consensus::{Description, odd_one_out};
pub use launch::run_threads;
pub use threads::ThreadCommunicator;
pub use worker::Worker;
pub(crate) use worker::{Call, Traffic};
