//! Gathers every rank's state into one checkpoint.

use std::path::Path;

use burn::module::Module;
use burn::optim::ModuleOptimizer;
use serde::Serialize;

use super::folder::{Draft, at};
use super::manifest::Manifest;
use super::{DELAYED, MODEL, OPTIMIZER, inner, model_of, residuals_of, to_cbor, weights};
use crate::comm::{Call, Receiver};
use crate::ops::scan::scan;
use crate::optim::parameters::{self, Parameter};
use crate::optim::reducer::{Counts, Reducer};
use crate::reduce::Residual;
use crate::{Error, Residuals, Result, Worker};

pub(in crate::optim) fn save(
    root: &Path,
    (model, inner, reducer): (&impl Module, &ModuleOptimizer, &mut Reducer),
    (updated, progress): (&[bool], &impl Serialize),
    worker: &Worker,
) -> Result<()> {
    let parameters = parameters::list(model);
    reducer.meet(Call::Save, &parameters, worker)?;
    // Applies pending batch-norm updates, as the next forward pass would.
    model.valid();
    let checksums =
        refuse_overflow(root, model, &parameters, updated).and_then(|()| weights::checksums(model));
    let checksums = worker.all_gather(Call::Save, checksums)?;

    let begin = || {
        let manifest = manifest(reducer, to_cbor(progress).map_err(at(root))?, worker);
        let mut draft = Draft::begin(root, manifest)?;
        draft.write(MODEL, &weights::pack(model, |_| true).map_err(at(root))?)?;
        draft.write(OPTIMIZER, &inner::pack(inner).map_err(at(root))?)?;
        if let Some(late) = delayed(reducer, &parameters, worker)? {
            draft.write(DELAYED, &to_cbor(&late).map_err(at(root))?)?;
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
    let weights = parameters::weights(model, updated, &parameters[0].device);
    match scan(&weights.iter().collect::<Vec<_>>())?
        .iter()
        .all(|scan| scan.largest.is_finite())
    {
        true => Ok(()),
        false => Err(Error::checkpoint(
            root,
            "the trained weights are not finite",
        )),
    }
}

fn manifest(reducer: &Reducer, progress: Vec<u8>, worker: &Worker) -> Manifest {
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
        compression: feedback.config.compression.to_string(),
        chosen_compression: feedback.chosen.map(|chosen| chosen.to_string()),
        progress,
        files: Default::default(),
    }
}

/// A delayed mean is stored like a residual, being what the model has yet to receive.
fn delayed(
    reducer: &Reducer,
    parameters: &[Parameter],
    worker: &Worker,
) -> Result<Option<Residuals>> {
    let Some(late) = &reducer.late else {
        return Ok(None);
    };
    let mut stored = Residuals::new(worker, 0);
    for ((parameter, slot), mean) in parameters
        .iter()
        .zip(reducer.feedback.slots(parameters))
        .zip(late)
    {
        let residual = Residual {
            sender: mean.clone(),
            ..Residual::default()
        };
        stored.add(&parameter.path, &slot, residual)?;
    }
    Ok(Some(stored))
}
