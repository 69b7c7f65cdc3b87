//! Transports that let a test watch, hold up or damage what the ranks send.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use burn_compress::{BulkChannel, CommError, Communicator, ThreadCommunicator, Worker};
use bytes::Bytes;

/// The exchanges of a step, on a transport with no bulk channel.
#[derive(Clone, Copy, Debug)]
pub enum Phase {
    Agreement,
    Stripes,
    Sums,
}

impl Phase {
    pub const ALL: [Self; 3] = [Self::Agreement, Self::Stripes, Self::Sums];

    /// Its number in a job that makes one optimizer and then takes steps, counted from 0.
    pub fn of_step(self, step: usize) -> usize {
        1 + Self::ALL.len() * step + self as usize
    }
}

/// Unlike `run_threads`, it returns every rank's result, whatever that is.
pub fn run_wrapped<C: Communicator + 'static, S: Send, T: Send>(
    ranks: usize,
    wrap: impl Fn(ThreadCommunicator) -> (C, S),
    work: impl Fn(Worker, S) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let spawn = |inner| {
            let (communicator, state) = wrap(inner);
            let worker = Worker::new(communicator).unwrap();
            scope.spawn(|| work(worker, state))
        };
        let ends = ThreadCommunicator::group(ranks).unwrap();
        let threads: Vec<_> = ends.into_iter().map(spawn).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

/// Sees the messages of one channel.
trait Filter: Send + 'static {
    fn send(&mut self, rank: usize, outgoing: &mut [Vec<u8>]) -> Result<(), CommError>;

    fn receive(&mut self, _message: &mut Vec<u8>) {}
}

struct Filtered<C, F, B = F> {
    inner: C,
    rank: usize,
    filter: F,
    /// Without it there is no bulk channel.
    bulk_filter: Option<B>,
}

impl<F, B> Filtered<ThreadCommunicator, F, B> {
    fn new(inner: ThreadCommunicator, filter: F, bulk_filter: Option<B>) -> Self {
        Self {
            rank: inner.rank(),
            inner,
            filter,
            bulk_filter,
        }
    }
}

impl<F: Filter, B: Filter> Communicator for Filtered<ThreadCommunicator, F, B> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.inner.size()
    }

    fn exchange(
        &mut self,
        outgoing: &[&[u8]],
        incoming: &mut [Vec<u8>],
        timeout: Duration,
    ) -> Result<(), CommError> {
        let mut outgoing: Vec<_> = outgoing.iter().map(|message| message.to_vec()).collect();
        self.filter.send(self.rank, &mut outgoing)?;
        let outgoing: Vec<&[u8]> = outgoing.iter().map(Vec::as_slice).collect();
        self.inner.exchange(&outgoing, incoming, timeout)?;
        incoming[self.rank].clear();
        incoming
            .iter_mut()
            .for_each(|message| self.filter.receive(message));
        Ok(())
    }

    fn abort(&mut self, reason: &str) {
        self.inner.abort(reason);
    }

    fn bulk_channel(&mut self) -> Option<Box<dyn BulkChannel>> {
        Some(Box::new(Filtered::<_, B> {
            filter: self.bulk_filter.take()?,
            inner: self.inner.bulk_channel()?,
            rank: self.rank,
            bulk_filter: None,
        }))
    }
}

impl<F: Filter> BulkChannel for Filtered<Box<dyn BulkChannel>, F> {
    fn send(&mut self, outgoing: Vec<Bytes>) -> Result<(), CommError> {
        let mut outgoing: Vec<Vec<u8>> = outgoing.into_iter().map(Vec::from).collect();
        let filtered = self.filter.send(self.rank, &mut outgoing);
        filtered.inspect_err(|error| self.inner.abort(&error.to_string()))?;
        self.inner
            .send(outgoing.into_iter().map(Bytes::from).collect())
    }

    fn receive(&mut self, timeout: Duration) -> Result<Vec<Bytes>, CommError> {
        let mut inbox: Vec<Vec<u8>> = self
            .inner
            .receive(timeout)?
            .into_iter()
            .map(Vec::from)
            .collect();
        inbox
            .iter_mut()
            .for_each(|message| self.filter.receive(message));
        Ok(inbox.into_iter().map(Bytes::from).collect())
    }

    fn abort(&mut self, reason: &str) {
        self.inner.abort(reason);
    }
}

/// Takes the rank, the number of the exchange on its channel, and the messages.
pub trait Tap:
    Fn(usize, usize, &mut [Vec<u8>]) -> Result<(), CommError> + Clone + Send + 'static
{
}
impl<F: Fn(usize, usize, &mut [Vec<u8>]) -> Result<(), CommError> + Clone + Send + 'static> Tap
    for F
{
}

struct Numbered<F>(F, usize);

impl<F: Tap> Filter for Numbered<F> {
    fn send(&mut self, rank: usize, outgoing: &mut [Vec<u8>]) -> Result<(), CommError> {
        self.1 += 1;
        (self.0)(rank, self.1 - 1, outgoing)
    }
}

pub fn untouched(_: usize, _: usize, _: &mut [Vec<u8>]) -> Result<(), CommError> {
    Ok(())
}

/// Fails one exchange on every rank.
pub fn cut_at(failing: usize) -> impl Tap {
    move |_, exchange, _: &mut [Vec<u8>]| {
        if exchange == failing {
            return Err(CommError::transport("cable cut"));
        }
        Ok(())
    }
}

/// Threads with no bulk channel, whose messages pass through `tap`.
pub fn run_tapped<T: Send, F>(ranks: usize, tap: F, work: impl Fn(Worker) -> T + Sync) -> Vec<T>
where
    F: Fn(usize, usize, &mut [Vec<u8>]) -> Result<(), CommError> + Clone + Send + 'static,
{
    let wrap = |inner| {
        (
            Filtered::<_, _>::new(inner, Numbered(tap.clone(), 0), None),
            (),
        )
    };
    run_wrapped(ranks, wrap, |worker, ()| work(worker))
}

/// Threads with a bulk channel, and a tap for each channel.
pub fn run_with_two_taps<T: Send>(
    ranks: usize,
    small: impl Tap,
    bulk: impl Tap,
    work: impl Fn(Worker) -> T + Sync,
) -> Vec<T> {
    let wrap = |inner| {
        (
            Filtered::new(
                inner,
                Numbered(small.clone(), 0),
                Some(Numbered(bulk.clone(), 0)),
            ),
            (),
        )
    };
    run_wrapped(ranks, wrap, |worker, ()| work(worker))
}

/// The time on one rank, where every message takes 1 and all else takes none.
#[derive(Clone, Default)]
pub struct Clock(Arc<AtomicU32>);

impl Clock {
    /// How many delays in series `work` has paid.
    pub fn delays_in(&self, work: impl FnOnce()) -> u32 {
        let before = self.0.load(Ordering::Relaxed);
        work();
        self.0.load(Ordering::Relaxed) - before
    }
}

impl Filter for Clock {
    fn send(&mut self, _: usize, outgoing: &mut [Vec<u8>]) -> Result<(), CommError> {
        let arrival = self.0.load(Ordering::Relaxed) + 1;
        outgoing
            .iter_mut()
            .for_each(|message| message.extend(arrival.to_le_bytes()));
        Ok(())
    }

    fn receive(&mut self, message: &mut Vec<u8>) {
        if let Some((rest, &arrival)) = message.split_last_chunk() {
            message.truncate(rest.len());
            self.0
                .fetch_max(u32::from_le_bytes(arrival), Ordering::Relaxed);
        }
    }
}

/// Threads with clocks. The ranks that `has_channel` picks have a bulk channel.
pub fn run_clocked<T: Send>(
    ranks: usize,
    has_channel: fn(usize) -> bool,
    work: impl Fn(Worker, Clock) -> T + Sync,
) -> Vec<T> {
    let wrap = |inner: ThreadCommunicator| {
        let clock = Clock::default();
        let bulk = has_channel(inner.rank()).then(|| clock.clone());
        (Filtered::new(inner, clock.clone(), bulk), clock)
    };
    run_wrapped(ranks, wrap, work)
}
