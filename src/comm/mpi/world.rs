//! Starts MPI, runs one rank's work, and ends MPI if every rank came through.

use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;
use std::{mem, thread};

use mpi::Threading;
use mpi::topology::SimpleCommunicator;

use super::MpiCommunicator;
use super::record::Record;
use crate::comm::launcher::refuse_separate_runs;
use crate::comm::{STACK_BYTES, lock};
use crate::{BoxError, CommError, Communicator, Error, Result, Worker};

/// What a failed job has left for a second try to end.
static LEFT_RUNNING: Mutex<Option<Runtime>> = Mutex::new(None);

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
    let runtime = if mpi::is_initialized() {
        lock(&LEFT_RUNNING).take()
    } else {
        Some(Runtime::start(timeout)?)
    };
    let record = Record::begin()?;
    let (mut timeout_to_end, mut is_stopping) = (timeout, false);
    let result = MpiCommunicator::new(&SimpleCommunicator::world(), timeout).and_then(|world| {
        if world.size() == 1 {
            refuse_separate_runs("use the launcher of the MPI that this program was built with")?;
        }
        world.run(|worker| {
            let result = work(worker.clone());
            (timeout_to_end, is_stopping) = (worker.timeout(), worker.is_stopping());
            result
        })
    });
    let recorded = record.end(&result, is_stopping);
    match runtime {
        Some(runtime) if result.is_ok() => runtime.end(timeout_to_end)?,
        runtime => *lock(&LEFT_RUNNING) = runtime,
    }
    result.and_then(|value| recorded.map(|()| value))
}

/// A thread that starts and ends MPI, because both calls wait for every rank with no deadline.
///
/// If the process exits with MPI running, the launcher takes that for a failure and ends the job.
struct Runtime {
    end: Sender<()>,
    done: Receiver<()>,
}

impl Runtime {
    fn start(timeout: Duration) -> Result<Self> {
        let ((end, must_end), (report, done)) = (channel(), channel());
        let main = move || {
            let universe = mpi::initialize_with_threading(Threading::Serialized);
            if report.send(()).is_ok() && must_end.recv().is_ok() {
                drop(universe)
            } else {
                mem::forget(universe)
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
