//! Waits for MPI without burning a core.
//!
//! MPI's own waits spin and have no deadline. It also moves bytes only while it is being called,
//! so a rank must poll, and the question is how often.

use std::thread;
use std::time::{Duration, Instant};

use crate::CommError;

/// A nap takes about this long however short it is asked to be, so spinning is quicker.
const SPIN: Duration = Duration::from_micros(60);
/// A poll that lasts this long has copied data, so a transfer is under way.
const BUSY_POLL: Duration = Duration::from_micros(20);
/// A nap is this fraction of the idle time, which bounds the delay that it adds.
const NAP_DIVISOR: u32 = 8;
/// Short enough for a socket's buffers to keep a fast link busy.
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// Calls `is_done` until it says so. The result is false if `timeout` passed first.
pub(super) fn poll(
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
        let now = Instant::now();
        // By `before`, so that a process that was suspended looks once more before it gives up.
        if before - start >= timeout {
            return Ok(false);
        }
        // One slow poll may only have met cold caches after a nap.
        let is_busy = now - before >= BUSY_POLL;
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
