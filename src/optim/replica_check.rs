//! Catches replicas that have drifted apart, by a checksum of their weights.

use burn::module::Module;

use super::parameters::{self, Parameter};
use super::reducer::Reducer;
use crate::ops::scan::scan;
use crate::{Result, Worker};

/// The most steps between two comparisons.
const INTERVAL: u64 = 256;

/// Only over the `updated` parameters, as running statistics may differ.
pub(super) fn checksum_if_due(
    model: &impl Module,
    parameters: &[Parameter],
    updated: &[bool],
    reducer: &Reducer,
    worker: &Worker,
) -> Result<Option<u64>> {
    // Often at first, since most causes are there from the start.
    let steps = reducer.counts.steps;
    let is_due = steps.is_multiple_of(INTERVAL) || steps < INTERVAL && steps.is_power_of_two();
    let is_wanted = reducer.feedback.config.replica_check && worker.size() > 1;
    if !(is_due
        && is_wanted
        && !parameters.is_empty()
        && parameters::describe(parameters) == reducer.agreed_model)
    {
        return Ok(None);
    }
    let weights = parameters::weights(model, updated, &parameters[0].device);
    let scans = scan(&weights.iter().collect::<Vec<_>>())?;
    Ok(Some(scans.iter().fold(0, |sum: u64, scan| {
        sum.rotate_left(7) ^ scan.checksum
    })))
}
