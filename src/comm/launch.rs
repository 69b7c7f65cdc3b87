//! Starts the workers as threads, and finds which one failed first.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use super::threads::LEFT_EARLY;
use crate::{BoxError, CommError, Communicator, Error, Result, ThreadCommunicator, Worker};

/// As much as a main thread gets, since a worker runs what would otherwise run there.
const STACK_BYTES: usize = 8 << 20;

/// Runs `work` on `workers` threads, and returns their results in rank order.
///
/// Build the model inside `work`. Clones of one model share their autodiff graph and their
/// batch-norm statistics, so they do not train independently.
///
/// # Errors
///
/// If a worker returns an error or panics, the others' next exchange with it fails, and this
/// function returns [`Error::RankFailed`] with the first cause and the rank at fault.
///
/// # Example
///
/// ```
/// let means = burn_compress::run_threads(3, |worker| {
///     let [mean] = worker.mean([worker.rank() as f64], 1)?;
///     Ok(mean)
/// })?;
/// assert_eq!(means, [1.0, 1.0, 1.0]);
/// # Ok::<(), burn_compress::Error>(())
/// ```
pub fn run_threads<T, F>(workers: usize, work: F) -> Result<Vec<T>>
where
    T: Send,
    F: Fn(Worker) -> Result<T, BoxError> + Sync,
{
    let communicators = ThreadCommunicator::group(workers)?;
    let hub = communicators[0].hub();

    let run = |communicator: ThreadCommunicator| {
        let rank = communicator.rank();
        // Outlives `work`, so that the peers hear the outcome and not a mere drop.
        let worker = Worker::new(communicator)?;
        let result = catch_unwind(AssertUnwindSafe(|| work(worker.clone())))
            .unwrap_or_else(|panic| Err(format!("panicked: {}", panic_text(&*panic)).into()));
        match &result {
            Ok(_) => hub.leave(rank, LEFT_EARLY),
            Err(error) => hub.leave(rank, &error.to_string()),
        }
        result
    };
    let mut results: Vec<Result<T, BoxError>> = thread::scope(|scope| {
        let spawn = |communicator: ThreadCommunicator| {
            let builder = thread::Builder::new().name(format!("rank {}", communicator.rank()));
            builder
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, || run(communicator))
        };
        let threads: Vec<_> = communicators.into_iter().map(spawn).collect();
        let join = |thread: std::io::Result<thread::ScopedJoinHandle<_>>| {
            thread?
                .join()
                .unwrap_or_else(|panic| Err(panic_text(&*panic).into()))
        };
        threads.into_iter().map(join).collect()
    });

    let mut ranks = hub.departed();
    ranks.extend(0..workers);
    // A worker that only passes on another's failure is not the cause, even if it left first.
    ranks.sort_by_key(|&rank| results[rank].as_ref().err().and_then(culprit).is_some());
    if let Some(rank) = ranks.into_iter().find(|&rank| results[rank].is_err())
        && let Err(cause) = results.swap_remove(rank)
    {
        return Err(Error::rank_failed(culprit(&cause).unwrap_or(rank), cause));
    }
    Ok(results.into_iter().flatten().collect())
}

/// The rank that a worker's error lays the fault on, if it names one.
fn culprit(error: &BoxError) -> Option<usize> {
    let error: &(dyn std::error::Error + 'static) = &**error;
    let mut chain = std::iter::successors(Some(error), |error| error.source());
    chain.find_map(|error| match error.downcast_ref()? {
        Error::RankFailed { rank, .. }
        | Error::RankMismatch { rank, .. }
        | Error::Comm(CommError::RankLost { rank, .. }) => Some(*rank),
        Error::Diverged { ranks, .. } | Error::Comm(CommError::Timeout { ranks, .. }) => {
            ranks.first().copied()
        }
        _ => None,
    })
}

fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned
        .or(panic.downcast_ref::<&str>().copied())
        .unwrap_or("no message")
}
