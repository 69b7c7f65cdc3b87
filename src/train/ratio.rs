//! The compression ratio, as one of Burn's metrics.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::tensor::TensorReadError;
use burn::train::metric::state::{FormatOptions, NumericMetricState};
use burn::train::metric::{
    Metric, MetricAttributes, MetricMetadata, MetricName, Numeric, NumericAttributes, NumericEntry,
    SerializedEntry,
};

#[derive(Clone)]
pub(super) struct RatioMetric {
    /// The bits of an f64, since metrics run on a thread of their own.
    ratio: Arc<AtomicU64>,
    state: NumericMetricState,
}

impl RatioMetric {
    pub fn new(ratio: &Arc<AtomicU64>) -> Self {
        Self {
            ratio: Arc::clone(ratio),
            state: NumericMetricState::new(),
        }
    }

    fn format(&self) -> FormatOptions {
        FormatOptions::new(self.name()).precision(1)
    }
}

impl Metric for RatioMetric {
    type Input = ();

    fn name(&self) -> MetricName {
        Arc::new("Compression Ratio".into())
    }

    fn attributes(&self) -> MetricAttributes {
        NumericAttributes {
            unit: None,
            higher_is_better: true,
        }
        .into()
    }

    fn update(&mut self, (): &(), _: &MetricMetadata) -> Result<SerializedEntry, TensorReadError> {
        self.state
            .update(f64::from_bits(self.ratio.load(Ordering::Relaxed)), 1);
        Ok(self.state.compute_update(self.format()))
    }

    fn compute(&mut self) -> Result<SerializedEntry, TensorReadError> {
        Ok(self.state.compute_final(self.format()))
    }

    fn clear(&mut self) {
        self.state.reset();
    }
}

impl Numeric for RatioMetric {
    fn value(&self) -> Option<NumericEntry> {
        Some(self.state.current_value())
    }

    fn running_value(&self) -> Option<NumericEntry> {
        Some(self.state.running_value())
    }

    fn final_value(&self) -> NumericEntry {
        self.state.final_value()
    }
}
