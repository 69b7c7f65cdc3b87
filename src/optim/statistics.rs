//! Averages the tensors that ranks change without a gradient, such as batch-norm statistics.

use burn::module::Module;

use super::feedback::Feedback;
use super::parameters::{self, Flat, Parameter};
use crate::comm::{Call, odd_one_out};
use crate::ops::scan::scan;
use crate::{CompressedOptimizerConfig, Compression, Result, Worker};

/// The mean of each `eligible` tensor that differs among the ranks.
///
/// A rank whose statistics a NaN has spoilt is left out, so the mean mends them.
pub(super) fn means(
    model: &impl Module,
    parameters: &[Parameter],
    eligible: &[bool],
    worker: &Worker,
) -> Result<Flat> {
    if worker.size() == 1 {
        return Ok(Flat::new());
    }
    // Applies pending batch-norm updates.
    model.valid();
    let mut own = Flat::new();
    let summaries = parameters::read(model, parameters, eligible).and_then(|tensors| {
        own = tensors;
        let mut scans = scan(&own.iter().flatten().collect::<Vec<_>>())?
            .into_iter()
            .map(|scan| (scan.checksum, scan.largest.is_finite()));
        let summary = |tensor: &Option<_>| tensor.as_ref().and_then(|_| scans.next());
        Ok(own.iter().map(summary).collect::<Vec<_>>())
    });
    let all = worker.all_gather(Call::Flush, summaries)?;
    odd_one_out(&all, Vec::len, |odd, usual| {
        format!("it has {odd} parameters, not {usual}")
    })?;

    let differs = |index: usize| {
        all.iter().all(|rank| rank[index].is_some())
            && all.iter().any(|rank| rank[index] != all[0][index])
    };
    let active: Vec<bool> = (0..parameters.len()).map(differs).collect();
    let is_sound = |rank: &Vec<Option<(u64, bool)>>| {
        rank.iter()
            .zip(&active)
            .all(|(summary, &is_active)| !is_active || matches!(summary, Some((_, true))))
    };
    let sound = all.iter().filter(|rank| is_sound(rank)).count();
    if sound == 0 || !active.contains(&true) {
        return Ok(Flat::new());
    }
    for (tensor, is_active) in own.iter_mut().zip(&active) {
        tensor.take_if(|_| !is_active || !is_sound(&all[worker.rank()]));
    }
    let mut dense = Feedback::new(
        CompressedOptimizerConfig::new(Compression::none()).0,
        worker.size(),
    );
    Ok(dense
        .begin(parameters, (own, active), 1.0 / sound as f64)
        .run(worker)?
        .0)
}
