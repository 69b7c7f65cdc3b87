//! Catches replicas that have drifted apart, by a checksum of their weights.

use burn::module::Module;

use super::parameters::{self, Parameter};
use crate::ops::scan::scan;
use crate::{CompressedOptimizer, Result};

/// The most exchanges between two comparisons.
const INTERVAL: u64 = 256;

impl CompressedOptimizer {
    /// Only over the parameters that were last updated, as running statistics may differ.
    pub(super) fn checksum_if_due(
        &self,
        model: &impl Module,
        parameters: &[Parameter],
        exchanges: u64,
    ) -> Result<Option<u64>> {
        // Often at first, since most causes are there from the start.
        let is_due = exchanges.is_multiple_of(INTERVAL)
            || exchanges < INTERVAL && exchanges.is_power_of_two();
        let is_wanted = self.reducer.feedback.config.replica_check && self.worker.size() > 1;
        if !(is_due && is_wanted && parameters::describe(parameters) == self.reducer.agreed_model) {
            return Ok(None);
        }
        let weights = parameters::read(model, parameters, &self.updated)?;
        let scans = scan(&weights.iter().flatten().collect::<Vec<_>>())?;
        Ok(Some(scans.iter().fold(0, |sum: u64, scan| {
            sum.rotate_left(7) ^ scan.checksum
        })))
    }
}
