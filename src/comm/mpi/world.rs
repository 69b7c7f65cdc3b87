//! Starts MPI, runs one rank's work, and ends MPI if every rank came through.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{mem, thread};

use mpi::Threading;
use mpi::topology::SimpleCommunicator;

use super::MpiCommunicator;
use super::channel::check_running;
use crate::comm::launch::{blame, run_caught};
use crate::comm::launcher::refuse_separate_runs;
use crate::comm::{LEFT_EARLY, STACK_BYTES, lock};
use crate::{BoxError, CommError, Communicator, Error, Result, Worker};

pub(in crate::comm) fn run<T>(
    timeout: Duration,
    work: impl FnOnce(Worker) -> Result<T, BoxError>,
) -> Result<T> {
    if mpi::is_finalized() {
        return Err(Error::launch(
            "MPI has ended, and a process can start it only once",
        ));
    }
    // If the caller has started MPI, the caller ends it.
    let runtime = match check_running() {
        Ok(()) => None,
        Err(_) => Some(Runtime::start(timeout)?),
    };
    let communicator = MpiCommunicator::new(&SimpleCommunicator::world(), timeout)?;
    if communicator.size() == 1 {
        refuse_separate_runs("use the launcher of the MPI that this program was built with")?;
    }
    let shared = Shared(Arc::new(Mutex::new(communicator)));
    let worker = Worker::new(shared.clone())?;
    worker.set_timeout(timeout);

    let result = run_caught(&worker, work);
    let mut communicator = lock(&shared.0);
    let value = result.map_err(|cause| {
        communicator.abort(&cause.to_string());
        blame(worker.rank(), cause)
    })?;
    communicator.part(LEFT_EARLY, worker.timeout())?;
    runtime.map_or(Ok(()), |runtime| runtime.end(worker.timeout()))?;
    Ok(value)
}

/// Lets the rank leave even if a clone of its worker lives on.
#[derive(Clone)]
struct Shared(Arc<Mutex<MpiCommunicator>>);

impl Communicator for Shared {
    fn rank(&self) -> usize {
        lock(&self.0).rank()
    }

    fn size(&self) -> usize {
        lock(&self.0).size()
    }

    fn local_rank(&self) -> usize {
        lock(&self.0).local_rank()
    }

    fn exchange(
        &mut self,
        outgoing: &[&[u8]],
        incoming: &mut [Vec<u8>],
        timeout: Duration,
    ) -> Result<(), CommError> {
        lock(&self.0).exchange(outgoing, incoming, timeout)
    }

    fn abort(&mut self, reason: &str) {
        lock(&self.0).abort(reason);
    }
}

/// A thread that starts and ends MPI, because both calls wait for every rank with no deadline.
///
/// Dropping it leaves MPI running. The launcher then takes this process's exit for a failure, and
/// ends the job.
struct Runtime {
    end: Sender<()>,
    done: Receiver<()>,
}

impl Runtime {
    fn start(timeout: Duration) -> Result<Self> {
        let ((end, must_end), (report, done)) = (channel(), channel());
        let main = move || {
            let universe = mpi::initialize_with_threading(Threading::Multiple);
            match report.send(()).is_ok() && must_end.recv().is_ok() {
                true => drop(universe),
                false => mem::forget(universe),
            }
            let _ = report.send(());
        };
        let builder = thread::Builder::new().name("mpi".into());
        builder
            .stack_size(STACK_BYTES)
            .spawn(main)
            .map_err(CommError::transport)?;
        let runtime = Self { end, done };
        runtime.wait("start", timeout).map(|()| runtime)
    }

    fn end(self, timeout: Duration) -> Result<()> {
        self.end.send(()).map_err(CommError::transport)?;
        self.wait("end", timeout)
    }

    fn wait(&self, verb: &str, timeout: Duration) -> Result<()> {
        self.done.recv_timeout(timeout).map_err(|_| {
            Error::launch(format!(
                "MPI did not {verb} within {timeout:?}; a rank is stopped, slow or out of reach"
            ))
        })
    }
}
