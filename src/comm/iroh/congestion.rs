//! Cubic, with a floor under its window for links that lose a few packets at random.
//!
//! Cubic takes each loss for congestion, and so uses a tenth of a long link that loses one packet in a thousand.
//! As in BBR, the window here stays at twice what the link has delivered in a round trip, unless over 2% are lost.
//! The BBR of iroh's QUIC is slower on traffic that comes in bursts.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use iroh::endpoint::{Controller, ControllerFactory, RttEstimator};
use noq_proto::congestion::{Cubic, CubicConfig};

/// More than one in so many bytes lost is congestion.
const TOLERATED: u64 = 50;
/// Shorter rounds would have too few packets to judge by.
const SHORTEST_ROUND: Duration = Duration::from_millis(2);

pub(super) struct Tolerant;

impl ControllerFactory for Tolerant {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        let cubic = Cubic::new(Arc::new(CubicConfig::default()), now, mtu);
        Box::new(FlooredCubic {
            cubic,
            pipe: Pipe::new(now),
        })
    }
}

/// How many bytes the link delivers in a round trip with empty queues.
#[derive(Clone, Debug)]
struct Pipe {
    bytes: u64,
    round_start: Instant,
    delivered: u64,
    lost: u64,
    /// A round in which the sender ran out of data says nothing against the link.
    was_idle: bool,
}

impl Pipe {
    fn new(round_start: Instant) -> Self {
        Self {
            bytes: 0,
            round_start,
            delivered: 0,
            lost: 0,
            was_idle: false,
        }
    }

    fn note_ack(&mut self, now: Instant, (bytes, is_idle): (u64, bool), round: Duration) {
        if now >= self.round_start + round.max(SHORTEST_ROUND) {
            let bytes = if self.lost * TOLERATED > self.delivered + self.lost
                && self.lost > self.bytes / TOLERATED
            {
                self.bytes.min(self.delivered) / 2
            } else if self.was_idle || self.delivered > self.bytes {
                self.bytes.max(self.delivered)
            } else {
                self.bytes - (self.bytes - self.delivered) / 16
            };
            *self = Self {
                bytes,
                ..Self::new(now)
            };
        }
        self.delivered += bytes;
        self.was_idle |= is_idle;
    }
}

#[derive(Clone, Debug)]
struct FlooredCubic {
    cubic: Cubic,
    pipe: Pipe,
}

impl Controller for FlooredCubic {
    fn on_ack(
        &mut self,
        now: Instant,
        sent: Instant,
        bytes: u64,
        number: u64,
        is_idle: bool,
        rtt: &RttEstimator,
    ) {
        self.pipe.note_ack(now, (bytes, is_idle), rtt.min());
        self.cubic.on_ack(now, sent, bytes, number, is_idle, rtt);
    }

    fn on_congestion_event(
        &mut self,
        now: Instant,
        sent: Instant,
        is_persistent: bool,
        is_marked: bool,
        lost: u64,
        number: u64,
    ) {
        self.pipe.lost += lost;
        if is_persistent || is_marked {
            self.pipe = Pipe::new(now);
        }
        self.cubic
            .on_congestion_event(now, sent, is_persistent, is_marked, lost, number);
    }

    fn on_spurious_congestion_event(&mut self) {
        self.cubic.on_spurious_congestion_event();
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.cubic.on_mtu_update(mtu);
    }

    fn window(&self) -> u64 {
        self.cubic.window().max(2 * self.pipe.bytes)
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn initial_window(&self) -> u64 {
        self.cubic.initial_window()
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

#[test]
fn the_floor_outlasts_rare_losses_and_pauses_and_gives_way_to_congestion() {
    let (start, round) = (Instant::now(), Duration::from_millis(80));
    let (mut pipe, mut rounds) = (Pipe::new(start), 0..);
    // It returns the estimate from the rounds before this one.
    let mut after = |count, delivered, is_idle, lost| {
        for number in rounds.by_ref().take(count) {
            pipe.note_ack(start + round * number, (delivered, is_idle), round);
            pipe.lost += lost;
        }
        pipe.bytes
    };
    assert_eq!(after(5, 1_000_000, false, 5_000), 1_000_000);
    assert_eq!(after(50, 100, true, 50), 1_000_000);
    assert!(after(60, 400_000, false, 0) < 420_000);
    assert!(after(4, 400_000, false, 20_000) <= 50_000);
}
