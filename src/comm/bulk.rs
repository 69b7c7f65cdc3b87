//! Exchanges of gradients, of which several can be under way.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::link::Link;
use super::lock;
use crate::{Error, Result};

/// Uses the bulk channel. Without one, an exchange takes place when it is received.
pub(crate) struct Bulk<'a> {
    link: &'a Link,
    rank: usize,
    /// For each exchange under way, the messages that the transport has not taken.
    unsent: VecDeque<Vec<Bytes>>,
    /// Time spent sending, receiving and waiting.
    pub time: Duration,
}

impl<'a> Bulk<'a> {
    pub(super) fn new(link: &'a Link, rank: usize) -> Self {
        Self {
            link,
            rank,
            unsent: VecDeque::new(),
            time: Duration::ZERO,
        }
    }

    /// Whether exchanges that are under way together pay the link's delay only once.
    pub fn overlaps(&self) -> bool {
        self.link.channel().is_some()
    }

    /// Starts an exchange of one message for each rank, this one included.
    pub fn send(&mut self, mut messages: Vec<Bytes>) -> Result<()> {
        let start = Instant::now();
        if let Some(channel) = self.link.channel() {
            let mut own = vec![Bytes::new(); messages.len()];
            std::mem::swap(&mut own[self.rank], &mut messages[self.rank]);
            lock(channel).send(std::mem::replace(&mut messages, own))?;
        }
        self.unsent.push_back(messages);
        self.time += start.elapsed();
        Ok(())
    }

    /// Every rank's message, this one's included, in the oldest exchange under way.
    pub fn receive(&mut self) -> Result<Vec<Bytes>> {
        let start = Instant::now();
        let mut unsent = self.unsent.pop_front().expect("an exchange was started");
        let mut inbox = match self.link.channel() {
            Some(channel) => {
                let timeout = *lock(&self.link.timeout);
                lock(channel).receive(timeout)?
            }
            None => {
                let outgoing: Vec<&[u8]> = unsent.iter().map(Bytes::as_ref).collect();
                let mut incoming = vec![Vec::new(); unsent.len()];
                self.link.exchange(&outgoing, &mut incoming)?;
                incoming.into_iter().map(Bytes::from).collect()
            }
        };
        if inbox.len() != unsent.len() {
            return Err(Error::bytes(
                "the transport did not give one message for each rank".into(),
            ));
        }
        inbox[self.rank] = unsent.swap_remove(self.rank);
        self.time += start.elapsed();
        Ok(inbox)
    }
}

impl Drop for Bulk<'_> {
    /// A panic leaves messages on the channel, which the next sum would take for its own.
    fn drop(&mut self) {
        if let Some(channel) = self.link.channel()
            && std::thread::panicking()
        {
            lock(channel).abort("it panicked while it was exchanging gradients");
        }
    }
}
