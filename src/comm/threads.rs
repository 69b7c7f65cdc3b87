//! The transport between threads of one process.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::channels::{BULK, SMALL, exchange_on};
use super::hub::Hub;
use super::reason_for_drop;
use crate::{BulkChannel, CommError, Communicator, Error, Result};

/// A [`Communicator`] between threads, for when you spawn them yourself or wrap the transport.
/// [`run_threads`](crate::run_threads) does the rest for you.
#[derive(Debug)]
pub struct ThreadCommunicator {
    end: Endpoint,
    rank: usize,
    size: usize,
}

/// One thread's end of one channel.
#[derive(Debug)]
struct Endpoint {
    id: usize,
    channel: usize,
    hub: Arc<Hub>,
}

impl BulkChannel for Endpoint {
    fn send(&mut self, outgoing: Vec<Bytes>) -> Result<(), CommError> {
        self.send_to_some(outgoing.into_iter().map(Some).collect())
    }

    fn send_to_some(&mut self, outgoing: Vec<Option<Bytes>>) -> Result<(), CommError> {
        self.hub.send(self.channel, self.id, outgoing)
    }

    fn receive(&mut self, timeout: Duration) -> Result<Vec<Bytes>, CommError> {
        self.hub.receive(self.channel, self.id, timeout)
    }

    fn try_receive(&mut self) -> Result<Option<Vec<Bytes>>, CommError> {
        let is_ready = self.hub.is_ready(self.channel, self.id);
        is_ready.then(|| self.receive(Duration::ZERO)).transpose()
    }

    fn abort(&mut self, reason: &str) {
        self.hub.leave(self.id, reason);
    }
}

impl ThreadCommunicator {
    /// `size` connected communicators, in rank order. Move each to its own thread.
    pub fn group(size: usize) -> Result<Vec<Self>> {
        if size == 0 {
            return Err(Error::setting("worker count", "it must be at least 1"));
        }
        let hub = Arc::new(Hub::new(size));
        let communicator = |rank| Self {
            end: Endpoint {
                id: rank,
                channel: SMALL,
                hub: Arc::clone(&hub),
            },
            rank,
            size,
        };
        Ok((0..size).map(communicator).collect())
    }

    pub(super) fn hub(&self) -> Arc<Hub> {
        Arc::clone(&self.end.hub)
    }
}

impl Communicator for ThreadCommunicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn exchange(
        &mut self,
        outgoing: &[&[u8]],
        incoming: &mut [Vec<u8>],
        timeout: Duration,
    ) -> Result<(), CommError> {
        exchange_on(&mut self.end, self.rank, outgoing, incoming, timeout)
    }

    fn abort(&mut self, reason: &str) {
        self.end.abort(reason);
    }

    fn bulk_channel(&mut self) -> Option<Box<dyn BulkChannel>> {
        Some(Box::new(Endpoint {
            id: self.end.id,
            channel: BULK,
            hub: self.hub(),
        }))
    }

    fn shrink(&mut self, timeout: Duration) -> Result<(), CommError> {
        (self.rank, self.size) = self.end.hub.shrink(self.end.id, timeout)?;
        Ok(())
    }
}

impl Drop for ThreadCommunicator {
    fn drop(&mut self) {
        self.end.abort(reason_for_drop());
    }
}
