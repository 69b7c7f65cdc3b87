//! Gathers every rank's state into one checkpoint.

use std::path::Path;

use burn::module::Module;
use burn::tensor::Tensor;
use serde::Serialize;

use super::folder::{Draft, at};
use super::manifest::Manifest;
use super::{
    DELAYED, MODEL, MOMENTS, OPTIMIZER, inner, model_of, optimizer_of, residuals_of, to_cbor,
    weights,
};
use crate::comm::{Call, Receiver};
use crate::ops::scan::{Scan, scan};
use crate::optim::parameters::{self, Parameter};
use crate::optim::reducer::{Counts, Reducer};
use crate::reduce::Residual;
use crate::{CompressedOptimizer, Error, Method, Residuals, Result, Worker};

pub(in crate::optim) fn save(
    optimizer: &mut CompressedOptimizer,
    root: &Path,
    model: &impl Module,
    progress: &impl Serialize,
) -> Result<()> {
    let CompressedOptimizer {
        inner,
        reducer,
        worker,
        round,
        updated,
    } = optimizer;
    // Counted apart, or it would hide the compression ratio.
    let (worker, parameters) = (&worker.metered(), parameters::list(model));
    reducer.meet(Call::Save, &parameters, worker)?;
    if round.steps > 0 {
        return Err(Error::checkpoint(
            root,
            "the replicas are between two exchanges; call `flush` first",
        ));
    }
    // Applies pending batch-norm updates, as the next forward pass would.
    model.valid();
    let ids: Vec<u64> = parameters
        .iter()
        .map(|parameter| parameter.id.val())
        .collect();
    let summary = refuse_overflow(root, model, &parameters, updated)
        .and_then(|()| Ok((weights::checksums(model)?, ids.clone())));
    let (checksums, all_ids): (Vec<_>, Vec<_>) =
        worker.all_gather(Call::Save, summary)?.into_iter().unzip();
    // Every rank's optimizer is saved under the ids that are in the model's file.
    let ids = ids.into_iter().zip(all_ids[0].iter().copied()).collect();
    let pack_optimizer = || inner::pack(inner, &ids).map_err(at(root));

    let begin = || {
        let moments_age = reducer.moments.of(&parameters).age;
        let manifest = manifest(
            reducer,
            moments_age,
            to_cbor(progress).map_err(at(root))?,
            worker,
        );
        let mut draft = Draft::begin(root, manifest)?;
        draft.write(MODEL, &weights::pack(model, |_| true).map_err(at(root))?)?;
        draft.write(OPTIMIZER, &pack_optimizer()?)?;
        let (late, moments) = (
            reducer.late.as_deref().unwrap_or_default(),
            &reducer.moments,
        );
        for (name, arrays) in [
            (DELAYED, [late, &[]]),
            (MOMENTS, [&moments.first, &moments.second]),
        ] {
            if let Some(stored) = as_residuals(arrays, &parameters, reducer, worker)? {
                draft.write(name, &to_cbor(&stored).map_err(at(root))?)?;
            }
        }
        Ok(draft)
    };
    // `Some` on rank 0. The others hear how each of its steps went.
    let mut writing = worker.together(Call::Save, (worker.rank() == 0).then(begin).transpose())?;

    let mut collect = |rank, name: String, produce: &dyn Fn() -> Result<Vec<u8>>| {
        let bytes = worker.transfer(Call::Save, (rank, Receiver::Only(0)), produce)?;
        let written = writing
            .as_mut()
            .zip(bytes)
            .map(|(draft, bytes)| draft.write(&name, &bytes));
        worker.together(Call::Save, written.transpose())
    };
    for (rank, own) in checksums.iter().enumerate() {
        let residuals = || to_cbor(&reducer.feedback.save(worker)?).map_err(at(root));
        collect(rank, residuals_of(rank), &residuals)?;
        if *own != checksums[0] {
            let differs = |index| own.get(index) != checksums[0].get(index);
            let tensors = || Ok(weights::pack(model, differs).map_err(at(root))?.to_vec());
            collect(rank, model_of(rank), &tensors)?;
        }
        if rank > 0 && reducer.feedback.config.method == Method::Updates {
            collect(rank, optimizer_of(rank), &|| Ok(pack_optimizer()?.to_vec()))?;
        }
    }
    worker.together(Call::Save, writing.map(Draft::commit).transpose())?;
    reducer.saved_at = Some(reducer.counts.steps);
    Ok(())
}

/// A run that has blown up must not replace its last good checkpoint.
fn refuse_overflow(
    root: &Path,
    model: &impl Module,
    parameters: &[Parameter],
    updated: &[bool],
) -> Result<()> {
    let weights = parameters::read(model, parameters, &vec![true; parameters.len()])?;
    let scans = scan(&weights.iter().flatten().collect::<Vec<_>>())?;
    let scanned = (0..weights.len()).filter(|&index| weights[index].is_some());
    // What is not trained may be infinite on purpose, as a mask is.
    let is_spoilt = |&(index, scan): &(usize, Scan)| {
        scan.largest.is_nan() || scan.largest.is_infinite() && updated.get(index) == Some(&true)
    };
    match scanned.zip(scans).find(is_spoilt) {
        Some((index, _)) => Err(Error::checkpoint(
            root,
            format!("the weights of `{}` are not finite", parameters[index].path),
        )),
        None => Ok(()),
    }
}

fn manifest(reducer: &Reducer, moments_age: u64, progress: Vec<u8>, worker: &Worker) -> Manifest {
    let Counts {
        steps,
        skipped_steps,
        non_finite_run,
    } = reducer.counts;
    let feedback = &reducer.feedback;
    Manifest {
        written_by: format!("burn-compress {}", env!("CARGO_PKG_VERSION")),
        run: reducer.run,
        ranks: worker.size(),
        steps,
        skipped_steps,
        non_finite_run,
        warmup_steps: feedback.steps,
        compression: feedback.config.compression,
        chosen_compression: feedback.chosen,
        method: feedback.config.method,
        moments_age,
        progress,
        files: Default::default(),
    }
}

/// Up to two arrays for each parameter, as the `sender` and `velocity` of a residual. `None` if
/// there are none.
fn as_residuals(
    [first, second]: [&[Option<Tensor<1>>]; 2],
    parameters: &[Parameter],
    reducer: &Reducer,
    worker: &Worker,
) -> Result<Option<Residuals>> {
    let mut stored = Residuals::new(worker, 0);
    for (index, slot) in reducer.feedback.slots(parameters).iter().enumerate() {
        let [sender, velocity] = [first, second].map(|arrays| arrays.get(index).cloned().flatten());
        stored.add(
            &parameters[index].path,
            slot,
            Residual {
                sender,
                velocity,
                owner: Vec::new(),
            },
        )?;
    }
    Ok(first
        .iter()
        .chain(second)
        .any(Option::is_some)
        .then_some(stored))
}
