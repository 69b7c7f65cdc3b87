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
    /// This rank, below [`size`](Self::size). It never changes.
    fn rank(&self) -> usize;

    /// The number of ranks. It never changes.
    fn size(&self) -> usize;

    /// This rank's position among the ranks on its machine.
    fn local_rank(&self) -> usize {
        self.rank()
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

    /// Gives up for good, on the communicator too. See [`Communicator::abort`].
    fn abort(&mut self, reason: &str);
}
