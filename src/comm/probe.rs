//! Times the link with exchanges of filler, in the pattern that gradients take.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::Call;
use crate::{Result, Worker};

const FEWEST_BYTES: usize = 1 << 14;
const MOST_BYTES: usize = 1 << 25;
/// Bytes that take this long, and twice the latency, stand out from the noise of both.
const MEASURABLE_TIME: Duration = Duration::from_millis(25);
/// Exchanges that are timed in series, which evens out when the ranks started.
const SERIES: u32 = 2;

/// The link's speed, as the slowest rank sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LinkSpeed {
    /// The latency, which is the time of an empty exchange.
    pub latency: Duration,
    /// What one rank sends to all the others together, while they send as much.
    pub bytes_per_second: f64,
}

impl Worker {
    /// Times the link, with one result on all ranks. Messages grow until they take a measurable time,
    /// or until a rank sends `enough` bytes, which must be the same on all.
    pub(crate) fn probe(&self, enough: usize) -> Result<LinkSpeed> {
        // The first exchange may have to connect, or to wait for a sum in the background.
        let latency = self.time(0)?.min(self.time(0)?).min(self.time(0)?);
        let measurable = latency.saturating_add(MEASURABLE_TIME.max(latency.saturating_mul(2)));
        let most = enough.clamp(FEWEST_BYTES, MOST_BYTES);
        let mut bytes = FEWEST_BYTES;
        loop {
            let mut time = self.time(bytes)?;
            if time >= measurable || bytes == most {
                // One slow exchange may be a hiccup.
                time = time.min(self.time(bytes)?);
            }
            if time >= measurable || bytes == most {
                let on_the_wire = time.saturating_sub(latency).max(Duration::from_micros(1));
                return Ok(LinkSpeed {
                    latency,
                    bytes_per_second: bytes as f64 / on_the_wire.as_secs_f64(),
                });
            }
            bytes = most.min(4 * bytes);
        }
    }

    /// How long an exchange takes in which each rank sends `bytes`.
    fn time(&self, bytes: usize) -> Result<Duration> {
        let others = self.size() - 1;
        let message = Bytes::from(vec![0; bytes.checked_div(others).unwrap_or(0)]);
        // This barrier keeps one rank's clock from running while another prepares.
        self.all_gather(Call::Forecast, Ok(()))?;
        let (mut bulk, start) = (self.bulk(), Instant::now());
        for _ in 0..SERIES {
            self.abort_on_error(bulk.send(vec![message.clone(); self.size()]))?;
            self.abort_on_error(bulk.receive())?;
        }
        let own = start.elapsed();
        self.count(SERIES as usize * others * message.len(), own);
        let all = self.all_gather(Call::Forecast, Ok(own / SERIES))?;
        Ok(all.into_iter().max().unwrap_or_default())
    }
}
