use std::ffi::c_int;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::backoff::Backoff;
use super::channel::{Channel, Receiving, Sending};
use super::farewell::Farewell;
use super::pieces::{Inbox, pieces};
use super::running::Running;
use crate::comm::{launcher, reason_for_drop};
use crate::{BoxError, CommError, Communicator, Result, Worker};

/// Exchanges take tags 0 and 1 in turn, since no rank can be more than one exchange ahead.
const FAREWELL_TAG: c_int = 2;

/// How long a rank that leaves stays for farewells to cross.
const LINGER: Duration = Duration::from_secs(1);

/// A [`Communicator`] on an MPI communicator that you already have. If you have none,
/// [`run_mpi`](crate::run_mpi) does everything for you.
///
/// After an error, end the process without finalizing MPI, which would wait for a lost rank for
/// ever. If you make a [`Worker`] of it yourself, drop that and its optimizers before MPI ends.
///
/// ```
/// use std::time::Duration;
///
/// use burn_compress::{MpiCommunicator, mpi};
///
/// let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple).unwrap();
/// let result = MpiCommunicator::new(&universe.world(), Duration::from_secs(600))
///     .and_then(|communicator| communicator.run(|worker| Ok(worker.barrier()?)));
/// if let Err(error) = result {
///     eprintln!("{error}");
///     std::process::exit(1);
/// }
/// ```
pub struct MpiCommunicator {
    channel: Channel,
    backoff: Backoff,
    /// For [`run`](Self::run).
    timeout: Duration,
    rank: usize,
    local_rank: usize,
    /// How many this rank has completed.
    exchanges: u64,
    /// By rank, this one included.
    farewells: Vec<Option<Farewell>>,
    farewells_out: Vec<Sending>,
    farewells_in: Vec<Receiving>,
    failure: Option<CommError>,
}

impl MpiCommunicator {
    /// Duplicates `communicator`, so that your own messages on it are safe. Every rank of it must
    /// call this within `timeout`.
    ///
    /// # Errors
    ///
    /// If MPI was not started with `Threading::Multiple`, or a rank does not join in time.
    pub fn new(communicator: &impl mpi::traits::Communicator, timeout: Duration) -> Result<Self> {
        let channel = Channel::open(communicator, timeout)?;
        let (rank, size) = (communicator.rank() as usize, communicator.size() as usize);
        let mut joined = Self {
            channel,
            backoff: Backoff::new(),
            timeout,
            rank,
            local_rank: 0,
            exchanges: 0,
            farewells: vec![None; size],
            farewells_out: Vec::new(),
            farewells_in: Vec::new(),
            failure: None,
        };
        // Splitting by shared memory would tell the same, but it has no deadline.
        let host =
            mpi::environment::processor_name().map_or_else(|odd| odd.into_bytes(), Vec::from);
        let mut hosts = vec![Vec::new(); size];
        joined.exchange(&vec![host.as_slice(); size], &mut hosts, timeout)?;
        let neighbours = hosts[..rank].iter().filter(|&other| *other == host);
        // The launcher also counts the ranks of other communicators, which want GPUs too.
        joined.local_rank = launcher::local_rank().unwrap_or_else(|| neighbours.count());
        Ok(joined)
    }

    /// Runs `work` as [`run_mpi`](crate::run_mpi) does, with the same timeout, and leaves MPI
    /// running. If it succeeds, so has every rank's, and it is safe to finalize.
    pub fn run<T>(self, work: impl FnOnce(Worker) -> Result<T, BoxError>) -> Result<T> {
        let timeout = self.timeout;
        super::world::run_rank(self, timeout, work)
    }

    fn send(&mut self, outgoing: &[&[u8]], tag: c_int) -> Result<Vec<Sending>, CommError> {
        let mut sends = Vec::new();
        // Copied, since MPI keeps the bytes if the deadline passes. One copy serves a broadcast.
        let (mut original, mut copy): (&[u8], Vec<Arc<[u8]>>) = (&[], Vec::new());
        // Each rank starts with its successor, or all would first crowd the link of rank 0.
        for peer in (self.rank + 1..self.size()).chain(0..self.rank) {
            if copy.is_empty() || !std::ptr::eq(original, outgoing[peer]) {
                original = outgoing[peer];
                copy = pieces(original).map(Arc::from).collect();
            }
            for piece in &copy {
                sends.push(self.channel.send(Arc::clone(piece), peer, tag)?);
            }
        }
        Ok(sends)
    }

    fn try_exchange(
        &mut self,
        outgoing: &[&[u8]],
        incoming: &mut [Vec<u8>],
        timeout: Duration,
    ) -> Result<(), CommError> {
        Running::hold()?;
        if outgoing.len() != self.size() || incoming.len() != self.size() {
            return Err(CommError::transport(
                "an exchange takes one buffer per rank",
            ));
        }
        let tag = (self.exchanges % 2) as c_int;
        let mut sends = self.send(outgoing, tag)?;
        let mut inbox = Inbox::new(incoming, self.rank);
        let mut backoff = self.backoff;
        let is_done = backoff.poll(timeout, || {
            inbox.receive(&mut self.channel, tag)?;
            drop_finished(&mut sends)?;
            if sends.is_empty() && inbox.awaited().next().is_none() {
                return Ok(true);
            }
            self.hear_farewells()?;
            // One that left after this exchange has done its part of it.
            let lost = self.lost(|farewell| farewell.exchanges <= self.exchanges);
            lost.map_or(Ok(false), Err)
        })?;
        self.backoff = backoff;
        if !is_done {
            let mut ranks: Vec<usize> = inbox.awaited().collect();
            for send in &mut sends {
                if send.finish()?.is_none() {
                    ranks.push(send.peer);
                }
            }
            ranks.sort_unstable();
            ranks.dedup();
            if !ranks.is_empty() {
                return Err(CommError::Timeout { ranks, timeout });
            }
        }
        self.exchanges += 1;
        Ok(())
    }

    fn hear_farewells(&mut self) -> Result<(), CommError> {
        while let Some(receive) = self.channel.receive(FAREWELL_TAG, |_| Vec::new())? {
            self.farewells_in.push(receive);
        }
        for receive in &mut self.farewells_in {
            if let Some(bytes) = receive.finish()? {
                self.farewells[receive.peer] = Some(Farewell::from_bytes(&bytes, receive.peer));
            }
        }
        Ok(())
    }

    /// Why the first peer went whose farewell `counts`.
    fn lost(&self, counts: impl Fn(&Farewell) -> bool) -> Option<CommError> {
        let mut heard = self
            .farewells_in
            .iter()
            .filter_map(|receive| self.farewells[receive.peer].as_ref());
        heard
            .find(|&farewell| counts(farewell))
            .map(Farewell::error)
    }

    /// Tells the others, once, that this rank makes no more exchanges.
    fn leave(&mut self, cause: &CommError, is_failure: bool) {
        if self.farewells[self.rank].is_some() || Running::hold().is_err() {
            return;
        }
        let farewell = Farewell::new(self.rank, self.exchanges, cause, is_failure);
        let bytes: Arc<[u8]> = farewell.to_bytes().into();
        self.farewells[self.rank] = Some(farewell);
        // A peer that cannot be reached meets its own deadline.
        let send = |peer| {
            self.channel
                .send(Arc::clone(&bytes), peer, FAREWELL_TAG)
                .ok()
        };
        let peers = (0..self.farewells.len()).filter(|&peer| peer != self.rank);
        self.farewells_out = peers.filter_map(send).collect();
        let _ = Backoff::new().poll(LINGER, || {
            drop_finished(&mut self.farewells_out).map(|()| self.farewells_out.is_empty())
        });
    }

    /// Leaves, and waits for the others to do so. It fails as soon as one of them has failed.
    pub(super) fn part(&mut self, reason: &str, timeout: Duration) -> Result<(), CommError> {
        let (rank, reason) = (self.rank, reason.into());
        self.leave(&CommError::RankLost { rank, reason }, false);
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let is_done = Backoff::new().poll(timeout, || {
            drop_finished(&mut self.farewells_out)?;
            self.hear_farewells()?;
            let is_done =
                self.farewells_out.is_empty() && self.farewells.iter().all(Option::is_some);
            self.lost(|farewell| farewell.is_failure)
                .map_or(Ok(is_done), Err)
        })?;
        if !is_done {
            let silent = (0..self.size()).filter(|&rank| self.farewells[rank].is_none());
            return Err(CommError::Timeout {
                ranks: silent.collect(),
                timeout,
            });
        }
        self.failure = Some(CommError::transport("this rank has left"));
        self.channel.free();
        Ok(())
    }
}

fn drop_finished(sends: &mut Vec<Sending>) -> Result<(), CommError> {
    // From the back, and only while they finish, so that a poll stays short with many ranks.
    while let Some(last) = sends.last_mut()
        && last.finish()?.is_some()
    {
        sends.pop();
    }
    Ok(())
}

impl Communicator for MpiCommunicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.farewells.len()
    }

    fn local_rank(&self) -> usize {
        self.local_rank
    }

    fn exchange(
        &mut self,
        outgoing: &[&[u8]],
        incoming: &mut [Vec<u8>],
        timeout: Duration,
    ) -> Result<(), CommError> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        self.try_exchange(outgoing, incoming, timeout)
            .inspect_err(|failure| {
                self.leave(failure, true);
                self.failure = Some(failure.clone());
            })
    }

    fn abort(&mut self, reason: &str) {
        let (rank, reason) = (self.rank, reason.into());
        let failure = CommError::RankLost { rank, reason };
        self.leave(&failure, true);
        self.failure.get_or_insert(failure);
    }
}

impl Drop for MpiCommunicator {
    fn drop(&mut self) {
        // Not for long: the others may drop theirs only after more work with this rank.
        let _ = self.part(reason_for_drop(), LINGER);
    }
}

impl fmt::Debug for MpiCommunicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MpiCommunicator({} of {})", self.rank, self.size())
    }
}
