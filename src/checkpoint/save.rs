//! Gathers every rank's state into one checkpoint.

use std::path::Path;
use std::thread;

use burn::module::Module;
use serde::Serialize;

use super::drift::{self, StoredDrift};
use super::factors::{self, Factors};
use super::folder::{Draft, at};
use super::manifest::Manifest;
use super::writer::Writer;
use super::{
    Job, MODEL, OPTIMIZER, arrays, inner, model_of, optimizer_of, residuals_of, to_cbor, weights,
};
use crate::collective::Counts;
use crate::comm::{Call, Receiver};
use crate::model::{Parameter, parameters};
use crate::ops::scan::{Scan, scan};
use crate::{Error, Result};

/// Collective. The ranks must have met. `updated` marks the parameters that are being trained.
pub(crate) fn save(
    job: &Job,
    root: &Path,
    model: &impl Module,
    updated: &[bool],
    progress: &impl Serialize,
) -> Result<()> {
    let (
        Job {
            inner,
            reducer,
            worker,
            ..
        },
        parameters,
    ) = (job, parameters::list(model));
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
    let slots = reducer.policy.slots(&parameters);

    thread::scope(|scope| {
        let begin = || {
            let draft = Draft::begin(root, manifest(job, to_cbor(progress).map_err(at(root))?))?;
            let writer = Writer::start(draft, root, scope)?;
            writer.write(MODEL, weights::pack(model, |_| true).map_err(at(root))?);
            writer.write(OPTIMIZER, pack_optimizer()?);
            for (file, arrays) in arrays::by_file(&job.state) {
                let stored = arrays::download(&arrays, &parameters, &slots, worker)?;
                writer.write(file, to_cbor(&stored).map_err(at(root))?);
            }
            if let Some(stored) = Factors::download(reducer.factors(worker)?, &parameters)? {
                writer.write(factors::NAME, to_cbor(&stored).map_err(at(root))?);
            }
            Ok(writer)
        };
        // The other ranks pack their residuals meanwhile.
        let packed = (worker.rank() == 0)
            .then(begin)
            .transpose()
            .and_then(|writer| {
                Ok((
                    writer,
                    to_cbor(&reducer.residuals(worker)?).map_err(at(root))?,
                ))
            });
        let (writer, mut residuals) = worker.together(Call::Save, packed)?;

        let collect = |rank, name: String, produce: &mut dyn FnMut() -> Result<Vec<u8>>| {
            let bytes = worker.transfer(Call::Save, rank, Receiver::Only(0), produce)?;
            if let Some((writer, bytes)) = writer.as_ref().zip(bytes) {
                writer.write(name, bytes);
            }
            Ok::<_, Error>(())
        };
        for (rank, own) in checksums.iter().enumerate() {
            collect(rank, residuals_of(rank), &mut || {
                Ok(std::mem::take(&mut residuals))
            })?;
            if *own != checksums[0] {
                let differs = |index| own.get(index) != checksums[0].get(index);
                let mut tensors = || Ok(weights::pack(model, differs).map_err(at(root))?.to_vec());
                collect(rank, model_of(rank), &mut tensors)?;
            }
            if let Some(own) = &job.state.drift {
                collect(rank, drift::name_of(rank), &mut || {
                    to_cbor(&StoredDrift::download(own, &parameters, &slots, worker)?)
                        .map_err(at(root))
                })?;
            }
            if rank > 0 && job.steps_alone {
                collect(rank, optimizer_of(rank), &mut || {
                    Ok(pack_optimizer()?.to_vec())
                })?;
            }
        }
        worker.together(Call::Save, writer.map_or(Ok(()), Writer::commit))
    })
}

/// A run that has blown up must not replace its last good checkpoint.
fn refuse_overflow(
    root: &Path,
    model: &impl Module,
    parameters: &[Parameter],
    updated: &[bool],
) -> Result<()> {
    let weights = parameters::read(model, parameters, &vec![true; parameters.len()])?;
    // What is not trained may be infinite on purpose, as a mask is.
    let is_spoilt = |(index, scan): (usize, Option<Scan>)| {
        let largest = scan.map_or(0.0, |scan| scan.largest);
        largest.is_nan() || largest.is_infinite() && updated.get(index) == Some(&true)
    };
    match scan(&weights)?.into_iter().enumerate().position(is_spoilt) {
        Some(index) => Err(Error::checkpoint(
            root,
            format!("the weights of `{}` are not finite", parameters[index].path),
        )),
        None => Ok(()),
    }
}

fn manifest(job: &Job, progress: Vec<u8>) -> Manifest {
    let Counts {
        steps,
        skipped_steps,
        non_finite_run,
    } = job.reducer.counts;
    let policy = &job.reducer.policy;
    Manifest {
        written_by: format!("burn-compress {}", env!("CARGO_PKG_VERSION")),
        run: job.run,
        ranks: job.worker.size(),
        steps,
        skipped_steps,
        non_finite_run,
        warmup_steps: policy.exchanges,
        compression: policy.compression,
        chosen_compression: policy.chosen,
        method: job.method,
        moments_age: job.state.age,
        progress,
        files: Default::default(),
    }
}
