//! Exchanges of gradients, of which several can be under way.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::link::Link;
use super::lock;
use crate::{BulkChannel, CommError, Error, Result};

/// The exchanges of one sum. Without a bulk channel, an exchange takes place when it is received.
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

    /// Whether exchanges that are under way together pay the link's latency only once.
    pub fn overlaps(&self) -> bool {
        self.link.channel().is_some()
    }

    /// Starts an exchange of one message for each rank, this one included.
    pub fn send(&mut self, messages: Vec<Bytes>) -> Result<()> {
        self.start(messages, |channel, messages| channel.send(messages))
    }

    /// Starts an exchange with only the `partners`, each of which has this rank for one too.
    pub fn send_among(&mut self, messages: Vec<Bytes>, partners: &[bool]) -> Result<()> {
        self.start(messages, |channel, messages| {
            let chosen = |(message, &is_partner): (Bytes, &bool)| is_partner.then_some(message);
            channel.send_to_some(messages.into_iter().zip(partners).map(chosen).collect())
        })
    }

    fn start(
        &mut self,
        mut messages: Vec<Bytes>,
        send: impl FnOnce(&mut dyn BulkChannel, Vec<Bytes>) -> Result<(), CommError>,
    ) -> Result<()> {
        let start = Instant::now();
        if let Some(channel) = self.link.channel() {
            let mut own = vec![Bytes::new(); messages.len()];
            std::mem::swap(&mut own[self.rank], &mut messages[self.rank]);
            let others = std::mem::replace(&mut messages, own);
            self.link.watch(send(&mut **lock(channel), others))?;
        }
        self.unsent.push_back(messages);
        self.time += start.elapsed();
        Ok(())
    }

    /// Every rank's message, this one's included, in the oldest exchange under way.
    pub fn receive(&mut self) -> Result<Vec<Bytes>> {
        let start = Instant::now();
        let inbox = match self.link.channel() {
            Some(channel) => {
                let timeout = *lock(&self.link.timeout);
                self.link.watch(lock(channel).receive(timeout))?
            }
            None => {
                let unsent = self.unsent.front().expect("an exchange was started");
                let outgoing: Vec<&[u8]> = unsent.iter().map(Bytes::as_ref).collect();
                let mut incoming = vec![Vec::new(); unsent.len()];
                self.link.exchange(&outgoing, &mut incoming)?;
                incoming.into_iter().map(Bytes::from).collect()
            }
        };
        self.time += start.elapsed();
        self.complete(inbox)
    }

    /// Like [`receive`](Self::receive), if that would not wait.
    pub fn try_receive(&mut self) -> Result<Option<Vec<Bytes>>> {
        let Some(channel) = self.link.channel().filter(|_| !self.unsent.is_empty()) else {
            return Ok(None);
        };
        let inbox = self.link.watch(lock(channel).try_receive())?;
        inbox.map(|inbox| self.complete(inbox)).transpose()
    }

    fn complete(&mut self, mut inbox: Vec<Bytes>) -> Result<Vec<Bytes>> {
        let mut unsent = self.unsent.pop_front().expect("an exchange was started");
        if inbox.len() != unsent.len() {
            return Err(Error::bytes(
                "the transport did not give one message for each rank".into(),
            ));
        }
        inbox[self.rank] = unsent.swap_remove(self.rank);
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
