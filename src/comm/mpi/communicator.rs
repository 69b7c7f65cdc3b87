use std::fmt;
use std::time::Duration;

use mpi::topology::SimpleCommunicator;

use super::channel::Channel;
use super::endpoint::{Endpoint, LINGER};
use super::mpi_lock::MpiGuard;
use crate::comm::channels::{BULK, exchange_on};
use crate::comm::{LEFT_EARLY, launcher, reason_for_drop};
use crate::{BoxError, BulkChannel, CommError, Communicator, Error, Result, Worker};

/// A [`Communicator`] on an MPI communicator that you already have. If you have none,
/// [`run_mpi`](crate::run_mpi) does everything for you.
///
/// Exchanges in the background call MPI from a thread of their own, one call at a time. If you call
/// MPI yourself meanwhile, start it with `Threading::Multiple`.
///
/// After an error, end the process without finalizing MPI, which would wait for a lost rank for
/// ever. If you make a [`Worker`] of it yourself, drop that and its optimizers before MPI ends.
///
/// ```
/// use std::time::Duration;
///
/// use burn_compress::{MpiCommunicator, mpi};
///
/// let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Serialized).unwrap();
/// let result = MpiCommunicator::new(&universe.world(), Duration::from_secs(600))
///     .and_then(|communicator| communicator.run(|worker| Ok(worker.barrier()?)));
/// if let Err(error) = result {
///     eprintln!("{error}");
///     std::process::exit(1);
/// }
/// ```
pub struct MpiCommunicator {
    endpoint: Endpoint,
    /// The deadline that [`run`](Self::run) gives its worker.
    timeout: Duration,
    rank: usize,
    size: usize,
    local_rank: usize,
    host: usize,
}

impl MpiCommunicator {
    /// Duplicates `communicator`, so that your own messages on it are safe. Every rank of it must
    /// call this within `timeout`.
    ///
    /// # Errors
    ///
    /// If MPI was started with less than `Threading::Serialized`, or a rank does not join in time.
    pub fn new(communicator: &impl mpi::traits::Communicator, timeout: Duration) -> Result<Self> {
        let channel = Channel::open(communicator, timeout)?;
        let neighbours = channel.neighbours(timeout)?;
        let guard = MpiGuard::hold()?;
        let (rank, size) = (communicator.rank() as usize, communicator.size() as usize);
        let is_a_part =
            communicator.size() < mpi::traits::Communicator::size(&SimpleCommunicator::world());
        let name =
            mpi::environment::processor_name().map_or_else(|odd| odd.into_bytes(), Vec::from);
        drop(guard);
        // The ranks outside want GPUs too, and MPI could count them only if they made this call.
        let among_all = launcher::local_rank().filter(|_| is_a_part);
        let mut joined = Self {
            endpoint: Endpoint::new(channel, rank, size),
            timeout,
            rank,
            size,
            local_rank: among_all.unwrap_or(neighbours.partition_point(|&other| other < rank)),
            host: neighbours[0],
        };
        let mut names = vec![Vec::new(); size];
        joined.exchange(&vec![name.as_slice(); size], &mut names, timeout)?;
        names[rank] = name;
        let names = names
            .iter()
            .map(|name| String::from_utf8_lossy(name).into());
        joined.endpoint.name_hosts(names.collect());
        Ok(joined)
    }

    /// Runs `work` as [`run_mpi`](crate::run_mpi) does, with the same timeout, and leaves MPI
    /// running. If it succeeds, so has every rank's, and it is safe to finalize.
    pub fn run<T>(self, work: impl FnOnce(Worker) -> Result<T, BoxError>) -> Result<T> {
        // Through this endpoint, the rank leaves even if a clone of its worker lives on.
        let (mut endpoint, timeout) = (self.endpoint.clone(), self.timeout);
        let worker = Worker::new(self)?;
        worker.set_timeout(timeout);

        let result = worker.run_caught(work);
        let value = result.inspect_err(|cause| endpoint.abort(&cause.to_string()));
        let closed = value.and_then(|value| {
            endpoint
                .close(LEFT_EARLY, worker.timeout())
                .map_err(Error::from)?;
            Ok(value)
        });
        closed.map_err(|cause| Error::blame(worker.rank(), cause))
    }
}

impl Communicator for MpiCommunicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn local_rank(&self) -> usize {
        self.local_rank
    }

    fn host(&self) -> usize {
        self.host
    }

    fn exchange(
        &mut self,
        outgoing: &[&[u8]],
        incoming: &mut [Vec<u8>],
        timeout: Duration,
    ) -> Result<(), CommError> {
        exchange_on(&mut self.endpoint, self.rank, outgoing, incoming, timeout)
    }

    fn abort(&mut self, reason: &str) {
        self.endpoint.abort(reason);
    }

    fn bulk_channel(&mut self) -> Option<Box<dyn BulkChannel>> {
        Some(Box::new(self.endpoint.on(BULK)))
    }

    /// It takes Open MPI 5 with ULFM, and ranks whose processes have ended.
    fn shrink(&mut self, timeout: Duration) -> Result<(), CommError> {
        (self.rank, self.size) = self.endpoint.shrink(timeout)?;
        Ok(())
    }
}

impl Drop for MpiCommunicator {
    fn drop(&mut self) {
        // The wait is short, since the others may have more work before they drop theirs.
        let _ = self.endpoint.close(reason_for_drop(), LINGER);
    }
}

impl fmt::Debug for MpiCommunicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MpiCommunicator({} of {})", self.rank, self.size())
    }
}
