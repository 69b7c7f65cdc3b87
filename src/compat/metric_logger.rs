//! The metrics of every rank but the first. Early stopping reads them if a rank takes over from rank 0.
//! The test `a_rank_that_takes_the_place_of_rank_0_stops_early_too` pins that.

use std::collections::HashMap;

use burn::train::logger::{InMemoryMetricLogger, MetricLogger};
use burn::train::metric::store::{EpochSummary, MetricsUpdate, Split};
use burn::train::metric::{MetricDefinition, NumericEntry};

/// Burn's logger in memory takes the first epoch that it sees for epoch 1, so each epoch gets its own logger.
#[derive(Default)]
pub(crate) struct PerEpochLogger {
    definitions: Vec<MetricDefinition>,
    epochs: HashMap<usize, InMemoryMetricLogger>,
}

impl MetricLogger for PerEpochLogger {
    fn log(&mut self, update: MetricsUpdate, epoch: usize, split: &Split) {
        let logger = self.epochs.entry(epoch).or_insert_with(|| {
            let mut logger = InMemoryMetricLogger::new();
            for definition in &self.definitions {
                logger.log_metric_definition(definition.clone());
            }
            logger
        });
        logger.log(update, 1, split);
    }

    fn read_numeric(
        &mut self,
        name: &str,
        epoch: usize,
        split: &Split,
    ) -> Result<Vec<NumericEntry>, String> {
        let logger = self.epochs.get_mut(&epoch);
        logger.map_or(Ok(Vec::new()), |logger| logger.read_numeric(name, 1, split))
    }

    fn log_metric_definition(&mut self, definition: MetricDefinition) {
        self.definitions.push(definition);
    }

    fn log_epoch_summary(&mut self, _: EpochSummary) {}
}
