//! The transport between processes, on the system's MPI.

mod backoff;
mod channel;
mod communicator;
mod endpoint;
mod farewell;
mod pieces;
mod running;
mod world;

pub use communicator::MpiCommunicator;
pub(super) use world::run;
