//! One rank's connection: the communicator, its bulk channel, and the deadline of both.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::{BulkChannel, Communicator, lock};
use crate::CommError;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Link {
    communicator: Mutex<Box<dyn Communicator>>,
    channel: Option<Mutex<Box<dyn BulkChannel>>>,
    /// Whether every rank is known to have a bulk channel.
    pub all_have_channels: AtomicBool,
    pub timeout: Mutex<Duration>,
}

impl Link {
    pub fn new(mut communicator: Box<dyn Communicator>) -> Self {
        Self {
            channel: communicator.bulk_channel().map(Mutex::new),
            communicator: Mutex::new(communicator),
            all_have_channels: AtomicBool::new(false),
            timeout: Mutex::new(DEFAULT_TIMEOUT),
        }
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
        lock(&self.communicator).exchange(outgoing, incoming, timeout)
    }

    pub fn abort(&self, reason: &str) {
        lock(&self.communicator).abort(reason);
    }
}
