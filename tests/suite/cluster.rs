//! Threads that stand for a cluster: they are on hosts, count what leaves those, and can die.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use burn_compress::{BulkChannel, CommError, Communicator, ThreadCommunicator, Worker};
use bytes::Bytes;

use crate::transports::run_wrapped;

/// The end of one rank, counted in the exchanges that it finishes after [`Node::arm_if`].
#[derive(Clone, Copy, Debug)]
pub struct Death {
    pub rank: usize,
    pub after: usize,
    /// A rank that its last message does not reach, though the others get theirs.
    pub unreached: Option<usize>,
}

#[derive(Clone, Default)]
pub struct Cluster {
    /// Of each rank.
    pub hosts: Vec<usize>,
    pub deaths: Vec<Death>,
    pub lacks_bulk_channel: bool,
}

/// One thread's place in it.
pub struct Node {
    /// Its first rank.
    pub id: usize,
    cluster: Cluster,
    is_armed: AtomicBool,
    exchanges: AtomicUsize,
    bytes_to_other_hosts: AtomicUsize,
}

impl Cluster {
    pub fn of(hosts: &[usize]) -> Self {
        Self {
            hosts: hosts.into(),
            ..Self::default()
        }
    }

    /// Every rank's result, whatever that is.
    pub fn run<T: Send>(&self, work: impl Fn(Worker, Arc<Node>) -> T + Sync) -> Vec<T> {
        let wrap = |inner: ThreadCommunicator| {
            let node = Arc::new(Node {
                id: inner.rank(),
                cluster: self.clone(),
                is_armed: false.into(),
                exchanges: 0.into(),
                bytes_to_other_hosts: 0.into(),
            });
            (Wired(inner, Arc::clone(&node)), node)
        };
        run_wrapped(self.hosts.len(), wrap, work)
    }
}

impl Node {
    pub fn host(&self) -> usize {
        self.cluster.hosts[self.id]
    }

    pub fn arm_if(&self, is_time: bool) {
        self.is_armed.fetch_or(is_time, SeqCst);
    }

    pub fn exchanges(&self) -> usize {
        self.exchanges.load(SeqCst)
    }

    /// It is right only until a rank is lost.
    pub fn bytes_to_other_hosts(&self) -> usize {
        self.bytes_to_other_hosts.load(SeqCst)
    }

    fn count(&self, lens: impl Iterator<Item = usize>) {
        let far = lens
            .zip(&self.cluster.hosts)
            .filter(|&(_, &host)| host != self.host());
        let bytes = far.map(|(len, _)| len).sum();
        self.bytes_to_other_hosts.fetch_add(bytes, SeqCst);
    }

    /// What becomes of an exchange that has come through.
    fn finish(&self, abort: impl FnOnce()) -> Result<(), CommError> {
        if !self.is_armed.load(SeqCst) {
            return Ok(());
        }
        let number = self.exchanges.fetch_add(1, SeqCst);
        let is_struck = |death: &&Death| {
            death.after == number && [Some(death.rank), death.unreached].contains(&Some(self.id))
        };
        let Some(death) = self.cluster.deaths.iter().find(is_struck) else {
            return Ok(());
        };
        if death.rank == self.id {
            abort();
        }
        Err(CommError::rank_lost(death.rank, "it was killed"))
    }
}

struct Wired<C>(C, Arc<Node>);

impl Communicator for Wired<ThreadCommunicator> {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn host(&self) -> usize {
        self.1.host()
    }

    fn exchange(
        &mut self,
        outgoing: &[&[u8]],
        incoming: &mut [Vec<u8>],
        timeout: Duration,
    ) -> Result<(), CommError> {
        self.1.count(outgoing.iter().map(|message| message.len()));
        self.0.exchange(outgoing, incoming, timeout)?;
        self.1.finish(|| self.0.abort("it was killed"))
    }

    fn abort(&mut self, reason: &str) {
        self.0.abort(reason);
    }

    fn bulk_channel(&mut self) -> Option<Box<dyn BulkChannel>> {
        if self.1.cluster.lacks_bulk_channel {
            return None;
        }
        Some(Box::new(Wired(self.0.bulk_channel()?, Arc::clone(&self.1))))
    }

    fn shrink(&mut self, timeout: Duration) -> Result<(), CommError> {
        self.0.shrink(timeout)
    }
}

impl BulkChannel for Wired<Box<dyn BulkChannel>> {
    fn send(&mut self, outgoing: Vec<Bytes>) -> Result<(), CommError> {
        self.send_to_some(outgoing.into_iter().map(Some).collect())
    }

    fn send_to_some(&mut self, outgoing: Vec<Option<Bytes>>) -> Result<(), CommError> {
        (self.1).count(
            outgoing
                .iter()
                .map(|message| message.as_ref().map_or(0, Bytes::len)),
        );
        self.0.send_to_some(outgoing)
    }

    fn receive(&mut self, timeout: Duration) -> Result<Vec<Bytes>, CommError> {
        let inbox = self.0.receive(timeout)?;
        self.1
            .finish(|| self.0.abort("it was killed"))
            .map(|()| inbox)
    }

    fn try_receive(&mut self) -> Result<Option<Vec<Bytes>>, CommError> {
        let inbox = self.0.try_receive()?;
        let finish = |inbox| {
            self.1
                .finish(|| self.0.abort("it was killed"))
                .map(|()| inbox)
        };
        inbox.map(finish).transpose()
    }

    fn abort(&mut self, reason: &str) {
        self.0.abort(reason);
    }
}
