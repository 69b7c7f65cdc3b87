//! Which codec to take, and when to time the link again. It reads no clock, and all ranks give it
//! the same figures, so they decide alike.

use std::time::Duration;

use crate::Forecast;

/// An exchange may add one part in this many to a step.
const BUDGET_DIVISOR: u32 = 10;
/// A time within this factor of what was expected is no news.
const TOLERANCE: f64 = 1.3;
/// Reviews in a row that must doubt the pick. It doubles with each look that confirms the pick.
const LEAST_PATIENCE: u32 = 2;
/// A faster link can hide behind the codec's own time, so it looks after this many in any case.
const MOST_REVIEWS: u32 = 64;

/// The usual times of the steps since the last review.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub compute: Duration,
    pub exchange: Duration,
}

pub(super) struct CodecSelector {
    /// Whether the exchange runs while the next step computes.
    is_delayed: bool,
    /// For the candidates, at the last look. A resumed run has none.
    forecast: Option<Forecast>,
    reviews: u32,
    doubts: u32,
    patience: u32,
}

impl CodecSelector {
    pub fn new(is_delayed: bool) -> Self {
        Self {
            is_delayed,
            forecast: None,
            reviews: 0,
            doubts: 0,
            patience: LEAST_PATIENCE,
        }
    }

    /// Whether it is time for a look at the link.
    pub fn review(&mut self, pick: Option<usize>, pace: Pace) -> bool {
        let Some(pick) = pick else {
            return true;
        };
        self.reviews += 1;
        self.doubts = if self.doubts(pick, pace) {
            self.doubts + 1
        } else {
            0
        };
        self.doubts >= self.patience || self.reviews >= MOST_REVIEWS
    }

    fn doubts(&self, pick: usize, Pace { compute, exchange }: Pace) -> bool {
        let Some(forecast) = &self.forecast else {
            return true;
        };
        let added = self.added(forecast, compute);
        let is_slower = exchange.div_f64(TOLERANCE) > compute / BUDGET_DIVISOR;
        let is_faster = exchange < added[pick].div_f64(TOLERANCE);
        is_slower && pick + 1 < added.len()
            || is_faster && pick > 0
            || best(&added, compute) != pick
    }

    /// The candidate to take after a look, and the reason.
    pub fn choose(
        &mut self,
        old: Option<usize>,
        forecast: Forecast,
        compute: Duration,
    ) -> (usize, String) {
        let added = self.added(&forecast, compute);
        let (pick, name) = (best(&added, compute), |index: usize| {
            forecast.codecs[index].compression
        });
        let adds = format!("adds {:.1?} to a step of {compute:.1?}", added[pick]);
        let reason = match pick.checked_sub(1) {
            _ if added[pick] > compute / BUDGET_DIVISOR => {
                format!("no codec stays within a tenth, and this strongest safe one {adds}")
            }
            Some(milder) => format!(
                "it {adds}, and {} would add {:.1?}",
                name(milder),
                added[milder]
            ),
            None => format!("it {adds}"),
        };
        let reason = format!("auto takes {}: {reason}; {}", name(pick), forecast.link());

        let is_confirmed = old == Some(pick) && self.forecast.is_some();
        self.patience = match is_confirmed {
            true if self.doubts >= self.patience => (2 * self.patience).min(MOST_REVIEWS),
            _ => LEAST_PATIENCE,
        };
        (self.forecast, self.reviews, self.doubts) = (Some(forecast), 0, 0);
        (pick, reason)
    }

    fn added(&self, forecast: &Forecast, compute: Duration) -> Vec<Duration> {
        let hidden = compute * u32::from(self.is_delayed);
        let times = forecast.codecs.iter().map(|codec| codec.time());
        times.map(|time| time.saturating_sub(hidden)).collect()
    }
}

/// The mildest candidate within the budget, or else the strongest.
fn best(added: &[Duration], compute: Duration) -> usize {
    let fits = |&added: &Duration| added <= compute / BUDGET_DIVISOR;
    added.iter().position(fits).unwrap_or(added.len() - 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CodecForecast, Compression};

    const SIGNS: usize = 5;
    const THREE_BITS: usize = 3;

    fn ms(milliseconds: u64) -> Duration {
        Duration::from_millis(milliseconds)
    }

    /// A link on which the candidates take 320, 160, 80, 40, 20 and 10 ms.
    fn forecast() -> Forecast {
        let codec = |(compression, time): (_, u64)| CodecForecast {
            compression,
            bytes: 0,
            codec_time: ms(1),
            link_time: ms(time - 1),
        };
        let times = Compression::candidates()
            .into_iter()
            .zip([320, 160, 80, 40, 20, 10]);
        Forecast {
            delay: ms(2),
            bytes_per_second: 1.25e8,
            codecs: times.map(codec).collect(),
        }
    }

    /// How many reviews at this pace it takes to look again, after picking 3 bits for 500 ms steps.
    fn reviews_to_look(selector: &mut CodecSelector, compute: u64, exchange: u64) -> usize {
        let pace = Pace {
            compute: ms(compute),
            exchange: ms(exchange),
        };
        assert_eq!(
            selector.choose(Some(THREE_BITS), forecast(), ms(500)).0,
            THREE_BITS
        );
        (1..)
            .find(|_| selector.review(Some(THREE_BITS), pace))
            .unwrap()
    }

    #[test]
    fn it_takes_the_mildest_within_a_tenth_or_else_signs() {
        let choose = |is_delayed, compute| {
            CodecSelector::new(is_delayed).choose(None, forecast(), ms(compute))
        };
        let picks = [3200, 3199, 800, 400, 399, 99].map(|compute| choose(false, compute).0);
        assert_eq!(picks, [0, 1, 2, THREE_BITS, 4, SIGNS]);
        assert_eq!(
            [300, 100, 5].map(|compute| choose(true, compute).0),
            [0, 2, SIGNS]
        );
        assert_eq!(
            choose(false, 500).1,
            "auto takes scaled3: it adds 40.0ms to a step of 500.0ms, and scaled4 would add 80.0ms; \
             the link carries 1000.0 Mbit/s, with a delay of 2.00ms"
        );
        assert!(
            choose(false, 99)
                .1
                .contains("no codec stays within a tenth")
        );
    }

    #[test]
    fn it_looks_again_after_a_lasting_change_of_link_or_compute() {
        let reviews = |(compute, exchange)| {
            reviews_to_look(&mut CodecSelector::new(false), compute, exchange)
        };
        let paces = [(500, 45), (500, 100), (500, 20), (900, 40), (300, 40)];
        assert_eq!(paces.map(reviews), [64, 2, 2, 2, 2]);
    }

    #[test]
    fn a_short_change_is_ignored_and_false_alarms_grow_rare() {
        let mut selector = CodecSelector::new(false);
        selector.choose(None, forecast(), ms(500));
        for exchange in [400, 40, 400, 40] {
            let (compute, exchange) = (ms(500), ms(exchange));
            assert!(!selector.review(Some(THREE_BITS), Pace { compute, exchange }));
        }
        let gaps = [(); 7].map(|()| reviews_to_look(&mut selector, 500, 100));
        assert_eq!(gaps, [2, 4, 8, 16, 32, 64, 64]);
    }
}
