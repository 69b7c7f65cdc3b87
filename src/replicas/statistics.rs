//! Averages the tensors that ranks change without a gradient, such as batch-norm statistics.

use burn::module::Module;

use crate::collective::{Summation, plans_for_gpu};
use crate::comm::{Call, odd_one_out};
use crate::compat::apply_running_updates;
use crate::model::{Flat, Parameter, parameters};
use crate::ops::scan::checksums_and_finiteness;
use crate::reduce::{Sizes, Slot, TensorSpec};
use crate::{Compression, Result, Worker};

/// Every tensor goes whole, and is cut evenly.
const SIZES: Sizes = Sizes {
    block: 1,
    dense_below: usize::MAX,
    bucket: 1 << 20,
};

pub(crate) fn is_of_batch_norm(path: &str) -> bool {
    matches!(
        path.rsplit('.').next(),
        Some("running_mean" | "running_var")
    )
}

/// The mean of each `eligible` tensor that differs among the ranks.
///
/// A rank whose statistics a NaN has spoilt is left out, so the mean mends them.
pub(crate) fn means(
    model: &impl Module,
    parameters: &[Parameter],
    eligible: &[bool],
    worker: &Worker,
) -> Result<Flat> {
    if worker.size() == 1 {
        return Ok(Flat::new());
    }
    apply_running_updates(model);
    let mut own = Flat::new();
    let summaries = parameters::read(model, parameters, eligible).and_then(|tensors| {
        own = tensors;
        Ok((
            checksums_and_finiteness(&own)?,
            plans_for_gpu(&parameters[0].device, worker),
        ))
    });
    let (all, on_gpu): (Vec<_>, Vec<bool>) = worker
        .all_gather(Call::Flush, summaries)?
        .into_iter()
        .unzip();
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
    let spec = |parameter: &Parameter| TensorSpec {
        shape: parameter.shape.clone(),
        precision: parameter.precision(),
        codecs: [Compression::none().plain(parameter.precision()); 2],
    };
    let slots = Slot::list(parameters.iter().map(spec), SIZES, worker.size());
    let mut summation = Summation::new(own, slots, SIZES.bucket, parameters[0].device.clone());
    (summation.schedule.active, summation.schedule.has_gpu) = (active, on_gpu.contains(&true));
    summation.weighting.scale = 1.0 / sound as f64;
    Ok(summation.run(worker)?.results.unwrap_or_default())
}
