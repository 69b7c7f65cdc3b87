//! Waits for MPI without burning a core.
//!
//! MPI's own waits spin and have no deadline. It also moves bytes only while it is being called,
//! so a rank must poll, and the question is how often.

use std::thread;
use std::time::{Duration, Instant};

use crate::CommError;

/// A nap takes about this long however short it is asked to be, so spinning is quicker.
const SPIN: Duration = Duration::from_micros(60);
/// A poll that lasts this long, and several times the quickest, has copied data. So a transfer is
/// under way. An idle poll can be slow too, since it grows with the number of ranks.
const BUSY_POLL: Duration = Duration::from_micros(20);
const BUSY_FACTOR: u32 = 4;
/// A nap is this fraction of the idle time, which bounds the delay that it adds.
const NAP_DIVISOR: u32 = 8;
/// Short enough for a socket's buffers to keep a fast link busy.
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// Paces polls that all cost the same when there is nothing to do.
#[derive(Clone, Copy)]
pub(super) struct Backoff {
    quickest_poll: Duration,
}

impl Backoff {
    pub fn new() -> Self {
        Self {
            quickest_poll: Duration::MAX,
        }
    }

    /// Calls `is_done` until it says so. The result is false if `timeout` passed first.
    pub fn poll(
        &mut self,
        timeout: Duration,
        mut is_done: impl FnMut() -> Result<bool, CommError>,
    ) -> Result<bool, CommError> {
        let start = Instant::now();
        let (mut last_work, mut was_busy) = (start, false);
        loop {
            let before = Instant::now();
            if is_done()? {
                return Ok(true);
            }
            // The time before the poll counts, so that a suspended process looks once more.
            if before - start >= timeout {
                return Ok(false);
            }
            let (now, spent) = (Instant::now(), before.elapsed());
            self.quickest_poll = self.quickest_poll.min(spent);
            let is_busy = spent >= BUSY_POLL.max(BUSY_FACTOR * self.quickest_poll);
            // One slow poll may only have met cold caches after a nap.
            if is_busy && was_busy {
                last_work = now;
            }
            was_busy = is_busy;
            match now - last_work {
                idle if is_busy || idle < SPIN => std::hint::spin_loop(),
                idle => thread::sleep(LONGEST_NAP.min(idle / NAP_DIVISOR)),
            }
        }
    }
}
