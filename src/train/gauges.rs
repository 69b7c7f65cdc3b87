//! The optimizer's statistics, as Burn's metrics.

use std::sync::{Arc, Mutex};

use burn::tensor::TensorReadError;
use burn::train::metric::{
    Metric, MetricAttributes, MetricMetadata, MetricName, Numeric, NumericAttributes, NumericEntry,
    SerializedEntry,
};

use crate::Stats;
use crate::comm::lock;

/// A running total of the whole run. An epoch therefore reports its last value, and not a mean.
#[derive(Clone)]
pub(super) struct Gauge {
    name: &'static str,
    unit: &'static str,
    is_higher_better: bool,
    read: fn(&Stats) -> f64,
    /// The statistics are behind a lock, since metrics run on a thread of their own.
    stats: Arc<Mutex<Stats>>,
    value: f64,
}

impl Gauge {
    pub fn all(stats: &Arc<Mutex<Stats>>) -> [Self; 3] {
        let gauge = |name, unit, is_higher_better, read| Self {
            name,
            unit,
            is_higher_better,
            read,
            stats: Arc::clone(stats),
            value: 0.0,
        };
        let saved = |stats: &Stats| stats.dense_bytes.saturating_sub(stats.bytes_sent) as f64 / 1e6;
        [
            gauge(
                "Compression Ratio",
                "",
                true,
                Stats::compression_ratio as fn(&Stats) -> f64,
            ),
            gauge("Bytes Saved", "MB", true, saved),
            gauge("Time Waiting", "s", false, |stats| {
                stats.exchange_time.as_secs_f64()
            }),
        ]
    }

    fn entry(&mut self, kind: fn(f64) -> NumericEntry) -> Result<SerializedEntry, TensorReadError> {
        self.value = (self.read)(&lock(&self.stats));
        let text = format!("{:.1} {}", self.value, self.unit);
        Ok(SerializedEntry::new(text, kind(self.value).serialize()))
    }
}

impl Metric for Gauge {
    type Input = ();

    fn name(&self) -> MetricName {
        Arc::new(self.name.into())
    }

    fn attributes(&self) -> MetricAttributes {
        NumericAttributes {
            unit: (!self.unit.is_empty()).then(|| self.unit.into()),
            higher_is_better: self.is_higher_better,
        }
        .into()
    }

    fn update(&mut self, (): &(), _: &MetricMetadata) -> Result<SerializedEntry, TensorReadError> {
        self.entry(NumericEntry::Value)
    }

    fn compute(&mut self) -> Result<SerializedEntry, TensorReadError> {
        self.entry(NumericEntry::Final)
    }

    fn clear(&mut self) {}
}

impl Numeric for Gauge {
    fn value(&self) -> Option<NumericEntry> {
        Some(NumericEntry::Value(self.value))
    }

    fn running_value(&self) -> Option<NumericEntry> {
        self.value()
    }

    fn final_value(&self) -> NumericEntry {
        NumericEntry::Final(self.value)
    }
}
