//! The transport between processes, on the system's MPI.

mod backoff;
mod channel;
mod communicator;
mod endpoint;
mod exit_message;
mod members;
mod mpi_lock;
mod pieces;
mod record;
mod ulfm;
mod world;

pub use communicator::MpiCommunicator;
pub(super) use world::run;
