use std::collections::HashMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use super::bulk::Bulk;
use super::job_queue::{JobQueue, Pending};
use super::link::Link;
use super::{Batches, Call, Communicator, Door, FULL_PACE, GatherLog, lock, odd_one_out, panicked};
use crate::{BoxError, Error, Result};

/// One rank of a data-parallel job, with what a training loop needs beside the optimizer.
///
/// [`barrier`](Self::barrier), [`mean`](Self::mean) and the optimizer's exchanges are
/// *collective*: every rank makes the same calls in the same order. A rank that strays is named
/// in an error on all of them. Clones share one connection.
///
/// ```
/// let data = [1.0, 2.0, 3.0, 4.0, 10.0];
/// let means = burn_compress::run_threads(2, |worker| {
///     let own: Vec<usize> = worker.batches(data.len(), 2)?.flatten().collect();
///     let sum: f64 = own.iter().map(|&index| data[index]).sum();
///     Ok(worker.mean([sum / own.len() as f64], own.len())?)
/// })?;
/// assert_eq!(means, [[4.0]; 2]);
/// # Ok::<(), burn_compress::Error>(())
/// ```
#[derive(Clone)]
pub struct Worker {
    local_rank: usize,
    /// The background threads. A job's own worker lacks those that it must not wait for. They come
    /// before the link, so that they are the first to be dropped.
    agreements: Option<Arc<JobQueue>>,
    sums: Option<Arc<JobQueue>>,
    pub(super) link: Arc<Link>,
    traffic: Arc<Mutex<Traffic>>,
    /// The ids handed out so far.
    ids: Arc<AtomicU32>,
}

/// A worker that does not keep its job alive, for what may outlive the job.
#[derive(Clone, Debug)]
pub(crate) struct WeakWorker {
    local_rank: usize,
    queues: [Option<Weak<JobQueue>>; 2],
    link: Weak<Link>,
    ids: Arc<AtomicU32>,
}

impl WeakWorker {
    pub fn upgrade(&self) -> Option<Worker> {
        let [agreements, sums] = self
            .queues
            .each_ref()
            .map(|queue| queue.as_ref()?.upgrade());
        Some(Worker {
            local_rank: self.local_rank,
            agreements,
            sums,
            link: self.link.upgrade()?,
            traffic: Arc::default(),
            ids: Arc::clone(&self.ids),
        })
    }
}

/// Running totals for one rank.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub bytes_sent: u64,
    pub time: Duration,
}

impl Worker {
    /// A worker on any transport. [`run_threads`](crate::run_threads) and
    /// [`run_mpi`](crate::run_mpi) make theirs for you.
    pub fn new(communicator: impl Communicator + 'static) -> Result<Self> {
        Self::with_door(communicator, None)
    }

    pub(super) fn with_door(
        communicator: impl Communicator + 'static,
        door: Option<Arc<dyn Door>>,
    ) -> Result<Self> {
        let rank = communicator.rank();
        Ok(Self {
            local_rank: communicator.local_rank(),
            agreements: Some(Arc::new(JobQueue::new(format!("agree {rank}")))),
            sums: Some(Arc::new(JobQueue::new(format!("reduce {rank}")))),
            link: Arc::new(Link::new(Box::new(communicator), door)?),
            traffic: Arc::default(),
            ids: Arc::default(),
        })
    }

    /// This worker's number, from 0. A [recovery](crate::CompressedOptimizer::recover) can change it.
    pub fn rank(&self) -> usize {
        self.link.place().rank
    }

    /// This worker's number among those on its machine, from 0.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// The number of workers. A [recovery](crate::CompressedOptimizer::recover) can change it.
    pub fn size(&self) -> usize {
        self.link.place().size
    }

    /// This worker's device among those of its machine, such as
    /// `Device::enumerate(DeviceType::Cuda)`. Workers share only if there are too few.
    pub fn pick_device<D: Clone>(&self, devices: &[D]) -> Result<D> {
        match devices.len() {
            0 => Err(Error::setting("device list", "it is empty")),
            count => Ok(devices[self.local_rank % count].clone()),
        }
    }

    /// Sets how long this worker waits for the others in one exchange. It starts at ten minutes,
    /// or at what [`run_mpi`](crate::run_mpi) was given.
    pub fn set_timeout(&self, timeout: Duration) {
        *lock(&self.link.timeout) = timeout;
    }

    /// This worker's batches for one pass over `samples` samples, as lists of indices.
    ///
    /// Every sample goes to exactly one worker, and all workers get the same number of batches.
    /// The last ones share what is left, so they can be short or empty.
    ///
    /// ```
    /// let shards = burn_compress::run_threads(2, |worker| {
    ///     Ok(worker.batches(7, 3)?.collect::<Vec<_>>())
    /// })?;
    /// assert_eq!(shards[0], [vec![0, 1, 2], vec![6]]);
    /// assert_eq!(shards[1], [vec![3, 4, 5], vec![]]);
    /// # Ok::<(), burn_compress::Error>(())
    /// ```
    pub fn batches(&self, samples: usize, batch_size: usize) -> Result<Batches> {
        let paces = vec![FULL_PACE; self.size()];
        let step_len = batch_size.saturating_mul(self.size());
        let dealer = (self.rank(), self.link.deals.clone());
        Batches::new(dealer, [samples, batch_size], step_len, paces)
    }

    /// Like [`batches`](Self::batches), where `total_size` is the batch of all workers together. Each
    /// step then has the same samples on any number of workers, as a run that may lose some needs.
    /// Under [pacing](crate::TrainingLoop::with_pacing), a slow worker's batch is empty in some steps.
    ///
    /// ```
    /// let first = |worker: burn_compress::Worker| Ok(worker.shared_batches(20, 6)?.next().unwrap());
    /// assert_eq!(burn_compress::run_threads(3, first)?, [[0, 1], [2, 3], [4, 5]]);
    /// assert_eq!(burn_compress::run_threads(2, first)?, [[0, 1, 2], [3, 4, 5]]);
    /// # Ok::<(), burn_compress::Error>(())
    /// ```
    pub fn shared_batches(&self, samples: usize, total_size: usize) -> Result<Batches> {
        let dealer = (self.rank(), self.link.deals.clone());
        Batches::new(dealer, [samples, total_size], total_size, self.paces())
    }

    pub(crate) fn deals(&self) -> Vec<super::Deal> {
        self.link.deals.to_compare()
    }

    /// In how many of `FULL_PACE` steps each rank gets a share of the batch.
    pub(crate) fn paces(&self) -> Vec<usize> {
        let mut paces = lock(&self.link.paces).clone();
        paces.resize(self.size(), FULL_PACE);
        paces
    }

    /// All ranks must set the same, and one of those must be full.
    pub(crate) fn set_paces(&self, paces: Vec<usize>) {
        *lock(&self.link.paces) = paces;
    }

    /// Waits until every worker has called it.
    pub fn barrier(&self) -> Result<()> {
        self.all_gather(Call::Barrier, Ok(())).map(drop)
    }

    /// The mean over all workers of each metric, weighted by `samples`.
    ///
    /// Every worker gets the same bits. One with no samples is left out, even if its metrics are
    /// NaN. If none has samples the result is NaN.
    pub fn mean<const N: usize>(&self, metrics: [f64; N], samples: usize) -> Result<[f64; N]> {
        let shares = self.all_gather(Call::Mean, Ok((metrics.to_vec(), samples as u64)))?;
        odd_one_out(
            &shares,
            |(metrics, _)| metrics.len(),
            |odd, usual| format!("it averages {odd} metrics, not {usual}"),
        )?;
        let (mut sums, mut total) = ([0.0; N], 0.0);
        for (metrics, samples) in shares.iter().filter(|(_, samples)| *samples > 0) {
            total += *samples as f64;
            for (sum, metric) in sums.iter_mut().zip(metrics) {
                *sum += metric * *samples as f64;
            }
        }
        Ok(sums.map(|sum| sum / total))
    }

    /// For the crate's tests, and no part of its API. This rank then plans its sums as a GPU does.
    #[doc(hidden)]
    pub fn pose_as_gpu(&self) {
        self.link.poses_as_gpu.store(true, Ordering::Relaxed);
    }

    pub(crate) fn poses_as_gpu(&self) -> bool {
        self.link.poses_as_gpu.load(Ordering::Relaxed)
    }

    /// Notes that some optimizer of this job lets the replicas differ between its exchanges.
    pub(crate) fn note_local_steps(&self) {
        self.link.has_local_steps.store(true, Ordering::Relaxed);
    }

    pub(crate) fn has_local_steps(&self) -> bool {
        self.link.has_local_steps.load(Ordering::Relaxed)
    }

    pub(crate) fn sum_owners(&self) -> MutexGuard<'_, HashMap<u64, u32>> {
        lock(&self.link.sum_owners)
    }

    pub(crate) fn gathers(&self) -> MutexGuard<'_, GatherLog> {
        lock(&self.link.gathers)
    }

    /// Whether an exchange has failed since the last recovery.
    pub(crate) fn has_failed(&self) -> bool {
        self.link.has_failed.load(Ordering::Relaxed)
    }

    /// If an exchange has failed, goes on with the ranks that are left. All of them must call it.
    pub(crate) fn shrink(&self) -> Result<()> {
        self.wait_idle();
        self.link.mend()
    }

    pub(crate) fn has_bulk_channel(&self) -> bool {
        self.link.channel().is_some()
    }

    /// Notes for the job's record that it ends before its work is done.
    pub(crate) fn note_stop(&self) {
        self.link.is_stopping.store(true, Ordering::Relaxed);
    }

    #[cfg(feature = "mpi")]
    pub(super) fn is_stopping(&self) -> bool {
        self.link.is_stopping.load(Ordering::Relaxed)
    }

    /// Makes a [`Communicator::exchange`] and counts it. The ranks must agree on what comes next.
    pub(crate) fn exchange(&self, outgoing: &[&[u8]], incoming: &mut [Vec<u8>]) -> Result<()> {
        match (self.link.channel(), &self.agreements) {
            (None, _) => self.wait_idle(),
            (Some(_), Some(agreements)) => agreements.wait_idle(),
            (Some(_), None) => {}
        }
        let start = Instant::now();
        let exchanged = self.link.exchange(outgoing, incoming);
        let bytes: usize = outgoing.iter().map(|message| message.len()).sum();
        let sent = exchanged
            .as_ref()
            .map(|()| bytes - outgoing[self.rank()].len());
        self.count(sent.unwrap_or(0), start.elapsed());
        Ok(exchanged?)
    }

    pub(super) fn count(&self, bytes: usize, time: Duration) {
        let mut traffic = lock(&self.traffic);
        traffic.bytes_sent += bytes as u64;
        traffic.time += time;
    }

    /// Waits for any sum in the background, and opens the next sum's exchanges, which are not counted.
    pub(crate) fn bulk(&self) -> Bulk<'_> {
        self.wait_idle();
        Bulk::new(&self.link, self.rank())
    }

    /// Runs a job of small collectives in the background, after earlier ones and before any later
    /// collective. The job must use only the worker that it is given, or it would wait for itself.
    pub(crate) fn spawn_agreement<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Worker) -> T + Send + 'static,
    ) -> Result<Pending<T>> {
        let mut worker = self.clone();
        let queue = worker
            .agreements
            .take()
            .expect("no agreement starts another");
        self.submit(&queue, worker, job)
    }

    /// Runs a job of [bulk](Self::bulk) exchanges in the background, after earlier ones. Its
    /// agreement must have come just before, which puts every rank's sums in one order.
    pub(crate) fn spawn_sum<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Worker) -> T + Send + 'static,
    ) -> Result<Pending<T>> {
        let mut worker = self.clone();
        worker.agreements = None;
        let queue = worker.sums.take().expect("no sum starts another");
        self.submit(&queue, worker, job)
    }

    fn submit<T: Send + 'static>(
        &self,
        queue: &JobQueue,
        worker: Worker,
        job: impl FnOnce(&Worker) -> T + Send + 'static,
    ) -> Result<Pending<T>> {
        let pending = queue.submit(move || {
            catch_unwind(AssertUnwindSafe(|| job(&worker))).unwrap_or_else(|panic| {
                // The other ranks wait now, and the caller may not look at the result for long.
                worker.leave(&panicked(&*panic));
                resume_unwind(panic)
            })
        });
        pending.inspect_err(|error| self.leave(&error.to_string()))
    }

    /// Runs this rank's work and its background exchanges to their end. A panic becomes an error.
    pub(super) fn run_caught<T>(
        &self,
        work: impl FnOnce(Worker) -> Result<T, BoxError>,
    ) -> Result<T, BoxError> {
        let result = catch_unwind(AssertUnwindSafe(|| work(self.clone())));
        self.wait_idle();
        result.unwrap_or_else(|panic| Err(panicked(&*panic).into()))
    }

    /// Waits for all jobs in the background.
    pub(crate) fn wait_idle(&self) {
        // Agreements come first, since an agreement starts its sum.
        for queue in self.agreements.iter().chain(&self.sums) {
            queue.wait_idle();
        }
    }

    /// Leaves the job after a local error, since the other ranks would otherwise wait for this one.
    pub(crate) fn abort(&self, error: &Error) {
        if !matches!(error, Error::Comm(_)) {
            self.leave(&error.to_string());
        }
    }

    fn leave(&self, reason: &str) {
        match self.link.channel() {
            // The caller may hold the communicator, and wait there for a rank that waits for this sum.
            Some(channel) if self.sums.is_none() => lock(channel).abort(reason),
            _ => self.link.abort(reason),
        }
    }

    /// Numbers something that all ranks have just made together, so the id is the same on each.
    pub(crate) fn new_id(&self) -> u32 {
        self.ids.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// An optimizer counts as one of this worker's for as long as it holds the token.
    pub(crate) fn optimizer_token(&self) -> Arc<()> {
        Arc::clone(&self.link.optimizers)
    }

    pub(crate) fn has_several_optimizers(&self) -> bool {
        Arc::strong_count(&self.link.optimizers) > 2
    }

    /// Aborts if work failed on this rank alone, with no exchange after it to tell the others.
    pub(crate) fn abort_on_error<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.abort(error))
    }

    /// A clone whose traffic is counted apart.
    pub(crate) fn metered(&self) -> Self {
        Self {
            traffic: Arc::default(),
            ..self.clone()
        }
    }

    pub(crate) fn downgrade(&self) -> WeakWorker {
        WeakWorker {
            local_rank: self.local_rank,
            queues: [&self.agreements, &self.sums].map(|queue| queue.as_ref().map(Arc::downgrade)),
            link: Arc::downgrade(&self.link),
            ids: Arc::clone(&self.ids),
        }
    }

    pub(crate) fn traffic(&self) -> Traffic {
        *lock(&self.traffic)
    }

    #[cfg(any(feature = "iroh", feature = "mpi"))]
    pub(super) fn timeout(&self) -> Duration {
        *lock(&self.link.timeout)
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker({} of {})", self.rank(), self.size())
    }
}
