//! What each codec would add to a step, on this model, these devices and this link.

use std::fmt;
use std::time::Duration;

use super::rehearsal::{self, Cost};
use crate::collective::Reducer;
use crate::comm::{Call, LinkSpeed, odd_one_out};
use crate::model::Parameter;
use crate::{Compression, Result, Worker};

/// One of each kind, from the mildest.
const CODECS: [&str; 13] = [
    "none", "bf16", "8bit", "scaled4", "4bit", "scaled3", "scaled2", "2bit", "signs", "1bit",
    "lowrank", "topk", "sparse",
];

/// What [`CompressedOptimizer::forecast`](crate::CompressedOptimizer::forecast) has found. It is the
/// same on every rank, and prints as a table.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Forecast {
    /// How long an exchange takes with nothing in it: the link's latency one way.
    pub delay: Duration,
    /// How fast each rank sends while all do.
    pub bytes_per_second: f64,
    /// One for each codec.
    pub codecs: Vec<CodecForecast>,
}

/// One exchange of the whole model under one codec.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CodecForecast {
    /// The codec.
    pub compression: Compression,
    /// The payload bytes that a rank sends, on average.
    pub bytes: u64,
    /// The time to encode and decode on the slowest rank.
    pub codec_time: Duration,
    /// The link's latencies, and the time for those bytes.
    pub link_time: Duration,
}

impl CodecForecast {
    /// What it adds to a step.
    pub fn time(&self) -> Duration {
        self.codec_time.saturating_add(self.link_time)
    }
}

/// The part of a forecast that holds for any link.
pub(crate) struct Costs(Vec<(Compression, Cost)>);

impl Costs {
    /// Collective. Each cost is the largest that any rank has found.
    pub fn measure(
        compressions: &[Compression],
        reducer: &Reducer,
        parameters: &[Parameter],
        worker: &Worker,
    ) -> Result<Self> {
        // A sum in the background would slow the codecs down.
        worker.wait_idle();
        let own = (reducer.store().check(parameters))
            .and_then(|_| rehearsal::costs(compressions, reducer.policy(), parameters));
        let all = worker.all_gather(Call::Forecast, own)?;
        odd_one_out(&all, Vec::len, |odd, usual| {
            format!("it has timed {odd} codecs, not {usual}")
        })?;
        let larger = |first: Cost, second: Cost| Cost {
            bytes: first.bytes.max(second.bytes),
            codec_time: first.codec_time.max(second.codec_time),
            latencies: first.latencies.max(second.latencies),
        };
        let largest = |(index, &compression): (usize, &Compression)| {
            let costs = all.iter().map(|costs| costs[index]);
            (compression, costs.fold(Cost::default(), larger))
        };
        Ok(Self(compressions.iter().enumerate().map(largest).collect()))
    }

    /// Collective. Times the link.
    pub fn forecast(&self, worker: &Worker) -> Result<Forecast> {
        // A stage carries half of a step's bytes.
        let most = self.0.iter().map(|(_, cost)| cost.bytes / 2).max();
        let LinkSpeed {
            latency,
            bytes_per_second,
        } = worker.probe(most.unwrap_or(0) as usize)?;
        let codec = |&(compression, cost): &(Compression, Cost)| {
            let on_the_wire = Duration::try_from_secs_f64(cost.bytes as f64 / bytes_per_second);
            let latencies = latency.saturating_mul(cost.latencies);
            CodecForecast {
                compression,
                bytes: cost.bytes,
                codec_time: cost.codec_time,
                link_time: latencies.saturating_add(on_the_wire.unwrap_or(Duration::MAX)),
            }
        };
        Ok(Forecast {
            delay: latency,
            bytes_per_second,
            codecs: self.0.iter().map(codec).collect(),
        })
    }
}

impl Forecast {
    /// Collective.
    pub(crate) fn of_every_codec(
        reducer: &Reducer,
        parameters: &[Parameter],
        worker: &Worker,
    ) -> Result<Self> {
        let compressions = CODECS.map(|name| name.parse().expect("it is a codec's name"));
        Costs::measure(&compressions, reducer, parameters, worker)?.forecast(worker)
    }

    pub(crate) fn link(&self) -> String {
        let (rate, delay) = (self.bytes_per_second * 8e-6, self.delay);
        format!("the link carries {rate:.1} Mbit/s, with a delay of {delay:.2?}")
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "For each rank, {}.", self.link())?;
        write!(
            f,
            "{:<14} {:>10} {:>10} {:>10} {:>10}",
            "compression", "sends MB", "codec ms", "link ms", "adds ms"
        )?;
        for codec in &self.codecs {
            let [coding, link, all] = [codec.codec_time, codec.link_time, codec.time()]
                .map(|time| time.as_secs_f64() * 1e3);
            let megabytes = codec.bytes as f64 / 1e6;
            write!(
                f,
                "\n{:<14} {megabytes:>10.3} {coding:>10.1} {link:>10.1} {all:>10.1}",
                codec.compression
            )?;
        }
        Ok(())
    }
}
