use std::time::Duration;

use bytes::Bytes;

use crate::CommError;

/// One rank's end of a transport. Implement it to train over your own, and hand it to
/// [`Worker::new`](crate::Worker::new).
///
/// Dropping it must fail the other ranks' exchanges, if the transport can tell them.
///
/// ```
/// use std::{thread, time::Duration};
/// use burn_compress::{CommError, Communicator, ThreadCommunicator, Worker};
///
/// /// Another transport, with a millisecond of latency.
/// struct Slow(ThreadCommunicator);
///
/// impl Communicator for Slow {
///     fn rank(&self) -> usize { self.0.rank() }
///     fn size(&self) -> usize { self.0.size() }
///     fn abort(&mut self, reason: &str) { self.0.abort(reason) }
///
///     fn exchange(
///         &mut self,
///         outgoing: &[&[u8]],
///         incoming: &mut [Vec<u8>],
///         timeout: Duration,
///     ) -> Result<(), CommError> {
///         thread::sleep(Duration::from_millis(1));
///         self.0.exchange(outgoing, incoming, timeout)
///     }
/// }
///
/// let start = |end| thread::spawn(|| {
///     let worker = Worker::new(Slow(end))?;
///     worker.mean([worker.rank() as f64], 1)
/// });
/// let threads: Vec<_> = ThreadCommunicator::group(2)?.into_iter().map(start).collect();
/// for thread in threads {
///     assert_eq!(thread.join().unwrap()?, [0.5]);
/// }
/// # Ok::<(), burn_compress::Error>(())
/// ```
pub trait Communicator: Send {
    /// This rank, below [`size`](Self::size). Only [`shrink`](Self::shrink) changes it.
    fn rank(&self) -> usize;

    /// The number of ranks. Only [`shrink`](Self::shrink) changes it.
    fn size(&self) -> usize;

    /// This rank's position among the ranks on its machine.
    fn local_rank(&self) -> usize {
        self.rank()
    }

    /// A number that the ranks on this machine share, and no others. The default is right if each
    /// machine's ranks are consecutive.
    fn host(&self) -> usize {
        self.rank().saturating_sub(self.local_rank())
    }

    /// Sends `outgoing[r]` to every other rank `r`, and replaces `incoming[r]` with what `r` sent.
    ///
    /// Both slices have one entry per rank, and this rank's own entries are to be ignored.
    /// Messages have any length, zero included. The n-th call on one rank pairs with the n-th
    /// call on every other. The caller passes the same `incoming` buffers again, for reuse.
    ///
    /// # Errors
    ///
    /// If a rank is lost, or has sent nothing within `timeout`. An error must not leave calls
    /// paired wrongly: unless the same call failed on every rank, the transport acts as if
    /// [`abort`](Self::abort) had been called.
    fn exchange(
        &mut self,
        outgoing: &[&[u8]],
        incoming: &mut [Vec<u8>],
        timeout: Duration,
    ) -> Result<(), CommError>;

    /// Gives up for good. Later exchanges fail here, and the other ranks fail with `reason` and do
    /// not wait for this one.
    fn abort(&mut self, reason: &str);

    /// A second channel to the same ranks, for gradients. [`Worker::new`](crate::Worker::new) asks
    /// once, and the call must not wait for other ranks. It is used only if every rank has one.
    ///
    /// Without it, a step holds all its messages at once, the codec does not overlap the wire, and
    /// small collectives wait for an exchange in the background.
    fn bulk_channel(&mut self) -> Option<Box<dyn BulkChannel>> {
        None
    }

    /// After a failed exchange, connects the ranks that are left, and numbers them from 0 in their
    /// old order. Each of them calls it, with no exchange under way. The bulk channel follows.
    ///
    /// # Errors
    ///
    /// If this rank has aborted or been left out, or the transport cannot go on. The default cannot.
    fn shrink(&mut self, _timeout: Duration) -> Result<(), CommError> {
        Err(CommError::transport("it cannot go on without a lost rank"))
    }
}

/// A channel on which many exchanges can be under way. See [`Communicator::bulk_channel`].
///
/// Its messages are the [`Bytes`] of the `bytes` crate.
///
/// One thread uses it while another uses the communicator, so neither may block the other. Any
/// error is final, and acts as [`abort`](Self::abort) does.
pub trait BulkChannel: Send {
    /// Starts to send `outgoing[r]` to every other rank `r`, and waits for none of them.
    fn send(&mut self, outgoing: Vec<Bytes>) -> Result<(), CommError>;

    /// Like [`send`](Self::send), where `None` says that this rank and that one have nothing for
    /// each other. Both say so, and neither needs to wait for the other. The default sends an empty
    /// message.
    fn send_to_some(&mut self, outgoing: Vec<Option<Bytes>>) -> Result<(), CommError> {
        self.send(
            outgoing
                .into_iter()
                .map(Option::unwrap_or_default)
                .collect(),
        )
    }

    /// Finishes the oldest exchange that [`send`](Self::send) has started, and returns what each
    /// rank sent in it. This rank's own entry is ignored.
    ///
    /// The caller may stay away for a long time afterwards, so this rank's messages of that
    /// exchange must need no further call to arrive.
    ///
    /// # Errors
    ///
    /// If a rank is lost, or has not sent its message within `timeout`.
    fn receive(&mut self, timeout: Duration) -> Result<Vec<Bytes>, CommError>;

    /// Moves bytes without waiting, and does as [`receive`](Self::receive) if that exchange is
    /// complete. With the default, only the stripes travel during a backward pass, and not their sums.
    fn try_receive(&mut self) -> Result<Option<Vec<Bytes>>, CommError> {
        Ok(None)
    }

    /// Gives up for good, on the communicator too. See [`Communicator::abort`].
    fn abort(&mut self, reason: &str);
}
