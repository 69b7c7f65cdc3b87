//! Moves bytes between ranks. Knows nothing of tensors.

mod all_gather;
mod batches;
mod bulk;
mod call;
mod channels;
mod communicator;
mod consensus;
mod deals;
mod door;
mod envelope;
mod gather_log;
mod hosts;
mod hub;
#[cfg(feature = "iroh")]
mod iroh;
mod job_queue;
mod joining;
mod launch;
mod launcher;
mod link;
#[cfg(feature = "mpi")]
mod mpi;
mod probe;
mod threads;
mod transfer;
mod worker;

use std::any::Any;
use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(feature = "iroh")]
pub use self::iroh::{Rendezvous, run_iroh};
#[cfg(feature = "mpi")]
pub use self::mpi::MpiCommunicator;
pub(crate) use all_gather::Membership;
pub use batches::Batches;
pub(crate) use batches::FULL_PACE;
#[cfg(feature = "train")]
pub(crate) use batches::paced_share;
pub(crate) use bulk::Bulk;
pub(crate) use call::Call;
pub use communicator::{BulkChannel, Communicator};
pub(crate) use consensus::{Description, odd_one_out};
pub(crate) use deals::{Deal, check_deals};
pub(crate) use door::{Door, Terms};
pub(crate) use envelope::seal;
pub(crate) use gather_log::{GatherLog, WeightRatio, wrong_weights};
pub(crate) use hosts::Hosts;
pub(crate) use job_queue::{JobQueue, Pending};
pub(crate) use joining::OpenDoor;
pub use launch::{run_mpi, run_threads};
#[cfg(all(unix, feature = "train"))]
pub(crate) use launcher::is_launched;
pub(crate) use probe::LinkSpeed;
pub use threads::ThreadCommunicator;
pub(crate) use transfer::Receiver;
pub(crate) use worker::WeakWorker;
pub use worker::Worker;

/// As much as a main thread gets, since our threads run what would otherwise run there.
const STACK_BYTES: usize = 8 << 20;

const LEFT_EARLY: &str = "it finished while the others still had work for it";

/// Why a communicator is being dropped.
fn reason_for_drop() -> &'static str {
    if std::thread::panicking() {
        "it panicked"
    } else {
        LEFT_EARLY
    }
}

pub(crate) fn panicked(panic: &(dyn Any + Send)) -> String {
    format!("panicked: {}", crate::error::message_of(panic))
}

/// Ignores poisoning. State that a panic can damage marks that itself.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
