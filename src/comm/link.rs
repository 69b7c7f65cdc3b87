//! One rank's connection: the communicator, its bulk channel, and the deadline of both.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::deals::Deals;
use super::{BulkChannel, Communicator, Door, GatherLog, lock};
use crate::{CommError, Error, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Link {
    communicator: Mutex<Box<dyn Communicator>>,
    channel: Option<Mutex<Box<dyn BulkChannel>>>,
    /// Whether every rank is known to have a bulk channel.
    pub all_have_channels: AtomicBool,
    pub timeout: Mutex<Duration>,
    place: Mutex<Place>,
    pub door: Option<Arc<dyn Door>>,
    /// In how many of `FULL_PACE` steps each rank gets a batch. It is empty while all get one in each.
    pub paces: Mutex<Vec<usize>>,
    pub deals: Deals,
    pub has_failed: AtomicBool,
    /// Whether the ranks have agreed to stop before their work is done.
    pub is_stopping: AtomicBool,
    pub poses_as_gpu: AtomicBool,
    pub has_local_steps: AtomicBool,
    pub gathers: Mutex<GatherLog>,
    /// Each optimizer holds a clone while it lives.
    pub optimizers: Arc<()>,
    /// By a tensor's id, the optimizer that adds up its changes.
    pub sum_owners: Mutex<HashMap<u64, u32>>,
}

/// A copy of what the communicator says, since an exchange holds its lock for long.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub rank: usize,
    pub size: usize,
    pub host: usize,
}

impl Place {
    fn of(communicator: &dyn Communicator) -> Result<Self> {
        let (rank, size) = (communicator.rank(), communicator.size());
        if rank >= size {
            let reason = format!("its rank {rank} is not below its size {size}");
            return Err(Error::setting("communicator", reason));
        }
        let host = communicator.host();
        Ok(Self { rank, size, host })
    }
}

impl Link {
    pub fn new(
        mut communicator: Box<dyn Communicator>,
        door: Option<Arc<dyn Door>>,
    ) -> Result<Self> {
        Ok(Self {
            door,
            paces: Mutex::default(),
            deals: Deals::default(),
            place: Mutex::new(Place::of(&*communicator)?),
            channel: communicator.bulk_channel().map(Mutex::new),
            communicator: Mutex::new(communicator),
            all_have_channels: AtomicBool::new(false),
            timeout: Mutex::new(DEFAULT_TIMEOUT),
            has_failed: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
            poses_as_gpu: AtomicBool::new(false),
            has_local_steps: AtomicBool::new(false),
            gathers: Mutex::default(),
            optimizers: Arc::default(),
            sum_owners: Mutex::default(),
        })
    }

    pub fn place(&self) -> Place {
        *lock(&self.place)
    }

    pub fn has_channel(&self) -> bool {
        self.channel.is_some()
    }

    /// The bulk channel, if the ranks have agreed to use theirs.
    pub fn channel(&self) -> Option<&Mutex<Box<dyn BulkChannel>>> {
        let is_agreed = self.all_have_channels.load(Ordering::Relaxed);
        self.channel.as_ref().filter(|_| is_agreed)
    }

    pub fn exchange(&self, outgoing: &[&[u8]], incoming: &mut [Vec<u8>]) -> Result<(), CommError> {
        if outgoing.len() == 1 {
            return Ok(());
        }
        let timeout = *lock(&self.timeout);
        self.watch(lock(&self.communicator).exchange(outgoing, incoming, timeout))
    }

    /// Every result from the transport passes through here.
    pub fn watch<T>(&self, result: Result<T, CommError>) -> Result<T, CommError> {
        result.inspect_err(|_| self.has_failed.store(true, Ordering::Relaxed))
    }

    /// Goes on with the ranks that are left, if an exchange has failed.
    pub fn mend(&self) -> Result<()> {
        if self.has_failed.load(Ordering::Relaxed) {
            let (timeout, mut communicator) = (*lock(&self.timeout), lock(&self.communicator));
            communicator.shrink(timeout)?;
            *lock(&self.place) = Place::of(&**communicator)?;
            lock(&self.gathers).restart();
            lock(&self.paces).clear();
            self.has_failed.store(false, Ordering::Relaxed);
        }
        Ok(())
    }

    pub fn abort(&self, reason: &str) {
        lock(&self.communicator).abort(reason);
    }
}
