//! One rank's connection, and exchanges that run while their caller computes.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::lane::{Lane, Pending};
use super::{Communicator, lock};
use crate::{CommError, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Link {
    communicator: Mutex<Box<dyn Communicator>>,
    pub timeout: Mutex<Duration>,
}

impl Link {
    pub fn new(communicator: Box<dyn Communicator>) -> Self {
        Self {
            communicator: Mutex::new(communicator),
            timeout: Mutex::new(DEFAULT_TIMEOUT),
        }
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

pub(crate) enum Outgoing {
    /// One message per rank.
    Each(Vec<Vec<u8>>),
    /// One message for all.
    Same(Vec<u8>),
}

/// Exchanges that run on the wire's thread, in the order they were posted.
pub(crate) struct Exchanges<'a> {
    wire: &'a Lane,
    link: &'a Arc<Link>,
    place: (usize, usize),
    posted: VecDeque<Pending<Result<Vec<Vec<u8>>, CommError>>>,
    progress: Arc<Mutex<Progress>>,
}

#[derive(Default)]
struct Progress {
    time: Duration,
    /// Cancels the later exchanges. Timing must not decide which of them a rank still makes.
    failure: Option<CommError>,
}

impl<'a> Exchanges<'a> {
    pub(super) fn new(wire: &'a Lane, link: &'a Arc<Link>, place: (usize, usize)) -> Self {
        Self {
            wire,
            link,
            place,
            posted: VecDeque::new(),
            progress: Arc::default(),
        }
    }

    pub fn post(&mut self, outgoing: Outgoing) -> Result<()> {
        let (link, progress) = (Arc::clone(self.link), Arc::clone(&self.progress));
        let (rank, size) = self.place;
        let exchange = move || {
            let mut progress = lock(&progress);
            if let Some(failure) = &progress.failure {
                return Err(failure.clone());
            }
            let messages = match &outgoing {
                Outgoing::Each(messages) => messages.iter().map(Vec::as_slice).collect(),
                Outgoing::Same(message) => vec![message.as_slice(); size],
            };
            let (start, mut incoming) = (Instant::now(), vec![Vec::new(); size]);
            // Failed until proven otherwise, in case the transport panics.
            progress.failure = Some(CommError::transport("it panicked"));
            let exchanged = link.exchange(&messages, &mut incoming);
            progress.time += start.elapsed();
            progress.failure = exchanged.clone().err();
            exchanged?;
            incoming[rank] = match outgoing {
                Outgoing::Each(mut messages) => messages.swap_remove(rank),
                Outgoing::Same(message) => message,
            };
            Ok(incoming)
        };
        self.posted.push_back(self.wire.submit(exchange)?);
        Ok(())
    }

    /// Every rank's message, this one's included, from the oldest exchange not yet collected.
    pub fn collect(&mut self) -> Result<Vec<Vec<u8>>> {
        let oldest = self.posted.pop_front().expect("an exchange was posted");
        Ok(oldest.wait()?)
    }

    /// Time spent on the wire.
    pub fn time(&self) -> Duration {
        lock(&self.progress).time
    }
}

impl Drop for Exchanges<'_> {
    /// After an early return, the next collective must not overtake what is still posted.
    fn drop(&mut self) {
        self.wire.settle();
    }
}
