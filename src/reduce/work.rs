//! The time and the bytes that sums have cost one rank.

use std::ops::AddAssign;
use std::time::Duration;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work {
    pub encode_time: Duration,
    pub exchange_time: Duration,
    pub decode_time: Duration,
    pub payload_bytes: u64,
    /// What the payloads would have been without compression.
    pub dense_payload_bytes: u64,
}

impl AddAssign for Work {
    fn add_assign(&mut self, more: Self) {
        self.encode_time += more.encode_time;
        self.exchange_time += more.exchange_time;
        self.decode_time += more.decode_time;
        self.payload_bytes += more.payload_bytes;
        self.dense_payload_bytes += more.dense_payload_bytes;
    }
}
