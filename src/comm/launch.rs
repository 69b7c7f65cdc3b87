//! Starts the workers, and finds which one failed first.

use std::thread;
use std::time::Duration;

use super::launcher::refuse_separate_runs;
use super::{LEFT_EARLY, STACK_BYTES, panicked};
use crate::error::culprit;
use crate::{BoxError, Communicator, Error, Result, ThreadCommunicator, Worker};

/// Runs `work` on `workers` threads, and returns their results in rank order.
///
/// Build the model inside `work`. Clones of one model share their autodiff graph and their
/// batch-norm statistics, so they do not train independently.
///
/// After a [recovery](crate::CompressedOptimizer::recover), only the workers that went on count.
///
/// # Errors
///
/// If a worker returns an error or panics, the others' next exchange with it fails, and this
/// function returns [`Error::RankFailed`] with the first cause and the rank at fault.
///
/// As one of several processes of a launcher such as `mpirun`, it returns [`Error::Launch`], since
/// each would train a copy of its own. `BURN_COMPRESS_SEPARATE_RUNS=1` allows that.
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
    refuse_separate_runs(if cfg!(feature = "mpi") {
        "call `run_mpi` in place of `run_threads`"
    } else {
        "build with the `mpi` feature of burn-compress and call `run_mpi`"
    })?;
    let communicators = ThreadCommunicator::group(workers)?;
    let hub = communicators[0].hub();

    let run = |communicator: ThreadCommunicator| {
        let rank = communicator.rank();
        // The worker outlives `work`, so that the peers hear the outcome and not a mere drop.
        let worker = Worker::new(communicator)?;
        let result = worker.run_caught(&work);
        match &result {
            Ok(_) => hub.leave(rank, LEFT_EARLY),
            Err(error) => hub.leave(rank, &error.to_string()),
        }
        result
    };
    let results = on_threads("rank", communicators, |_, one| run(one), BoxError::from);

    let members = hub.members();
    let mut results: Vec<_> = (0..workers)
        .zip(results)
        .filter_map(|(id, result)| members.contains(&id).then_some(result))
        .collect();
    let rank_of = |id: &usize| members.binary_search(id).ok();
    let mut ranks: Vec<usize> = hub.departed().iter().filter_map(rank_of).collect();
    ranks.extend(0..members.len());
    // A worker that only passes on another's failure is not the cause, even if it left first.
    ranks.sort_by_key(|&rank| results[rank].as_ref().err().and_then(culprit).is_some());
    if let Some(rank) = ranks.into_iter().find(|&rank| results[rank].is_err())
        && let Err(cause) = results.swap_remove(rank)
    {
        return Err(Error::blame(rank, cause));
    }
    Ok(results.into_iter().flatten().collect())
}

/// Runs `run` with each of `ranks` and its index, on a thread of its own. `failure` takes the cause if a thread
/// cannot start, or panics.
pub(super) fn on_threads<R: Send, T: Send, E: Send>(
    name: &str,
    ranks: Vec<R>,
    run: impl Fn(usize, R) -> Result<T, E> + Sync,
    failure: impl Fn(String) -> E,
) -> Vec<Result<T, E>> {
    let run = &run;
    thread::scope(|scope| {
        let spawn = |(index, rank)| {
            let builder = thread::Builder::new().name(format!("{name} {index}"));
            (builder.stack_size(STACK_BYTES)).spawn_scoped(scope, move || run(index, rank))
        };
        let threads: Vec<_> = ranks.into_iter().enumerate().map(spawn).collect();
        let join = |thread: std::io::Result<thread::ScopedJoinHandle<_>>| {
            let thread =
                thread.map_err(|error| failure(format!("cannot start a rank: {error}")))?;
            (thread.join()).unwrap_or_else(|panic| Err(failure(panicked(&*panic))))
        };
        threads.into_iter().map(join).collect()
    })
}

/// Runs `work` as this process's rank of an MPI job, as started by `mpirun -np N`. With no
/// launcher it is the only rank.
///
/// `work` is the closure that [`run_threads`] takes. `timeout` bounds every wait for the other
/// ranks: to start, in each exchange, and to finish. Unless you have started MPI yourself, this
/// starts and ends it, which a process can do only once.
///
/// It asks for `Threading::Serialized`. If `work` calls MPI itself while an exchange runs in the
/// background, start MPI with `Threading::Multiple` before this.
///
/// # Errors
///
/// [`Error::Launch`] without the `mpi` feature. Otherwise, if any rank fails or is lost, an error
/// that names it. Let the process exit then: the launcher ends the rest of the job.
///
/// # Example
///
/// ```
/// use std::time::Duration;
///
/// # #[cfg(feature = "mpi")] {
/// let mean = burn_compress::run_mpi(Duration::from_secs(600), |worker| {
///     let [mean] = worker.mean([worker.rank() as f64], 1)?;
///     Ok(mean)
/// })?;
/// assert_eq!(mean, 0.0); // with no launcher
/// # }
/// # Ok::<(), burn_compress::Error>(())
/// ```
pub fn run_mpi<T, F>(timeout: Duration, work: F) -> Result<T>
where
    F: FnOnce(Worker) -> Result<T, BoxError>,
{
    #[cfg(feature = "mpi")]
    return super::mpi::run(timeout, work);
    #[cfg(not(feature = "mpi"))]
    {
        drop((timeout, work));
        Err(Error::launch(
            "this program was built without the `mpi` feature of burn-compress",
        ))
    }
}
