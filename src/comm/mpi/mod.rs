//! The transport between processes, on the system's MPI.

mod backoff;
mod channel;
mod communicator;
mod endpoint;
mod farewell;
mod members;
mod pieces;
mod record;
mod running;
mod ulfm;
mod world;

pub use communicator::MpiCommunicator;
pub(super) use world::run;
