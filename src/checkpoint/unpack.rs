//! Turns a checkpoint's files into one rank's state. Nothing changes until each rank has checked its share.

use burn::module::Module;
use serde::de::DeserializeOwned;

use super::file::from_cbor;
use super::reader::StateReader;
use super::state::inner::{self, OPTIMIZER, optimizer_of};
use super::state::weights::{MODEL, SavedTensors, model_of};
use super::state::{BASE, Layout, Stateful};
use super::{ExtraReader, Job, Snapshot, manifest};
use crate::collective::Policy;
use crate::comm::Call;
use crate::compat::apply_running_updates;
use crate::features::{Features, FrozenChecksums};
use crate::method::delayed::DELAYED;
use crate::model::{parameters, upload_into};
use crate::{Error, Result};

/// Collective. `policy` is for the ranks that are there now.
pub(super) fn unpack<M: Module, P: DeserializeOwned>(
    reader: StateReader,
    job: &Job,
    policy: &Policy,
    model: &M,
) -> Result<Snapshot<M, P>> {
    let (manifest, worker, method) = (
        &reader.manifest,
        reader.worker,
        job.features.settings.method,
    );
    let path = reader.home.join(manifest::NAME);
    if manifest.method != method {
        // The methods' residuals are in different units.
        let reason = format!("its method is {}, not {method}", manifest.method);
        return Err(Error::checkpoint(&path, reason));
    }
    if reader.parts.len() < manifest.ranks && worker.rank() == 0 {
        let (parts, ranks, steps) = (&reader.parts, manifest.ranks, manifest.steps);
        log::warn!("of {ranks} ranks, only {parts:?} have their residuals after step {steps}");
    }
    // A user who has configured another compression wants that one.
    let chosen =
        (manifest.chosen_compression).filter(|_| manifest.compression == policy.compression);
    let (policy, parameters) = (
        policy.after(manifest.warmup_steps, chosen),
        parameters::list(model),
    );
    let layout = Layout {
        slots: policy.slots(&parameters),
        parameters,
        policy,
        worker,
        has_delay: job.state.arrays.iter().any(|&(name, _)| name == DELAYED),
        left_out: None,
    };

    let features = job.features.load(&reader, &layout)?;
    let tensors = read_model(&reader, &features, model)?;
    let restore = |bytes| inner::restore(job.inner, bytes, &tensors.ids, &layout.parameters);
    let inner = if method.is_local() {
        let own = reader.fetch_own(|rank| Some(optimizer_of(reader.part_for(rank))), restore)?;
        own.expect("every rank has a file")
    } else {
        reader.fetch(OPTIMIZER, restore)?
    };
    let state = job.state.load(&reader, &layout)?;
    let reducer = job.reducer.load(&reader, &layout)?;
    let of_another_type =
        |reason| Error::checkpoint(&path, format!("its progress is of another type: {reason}"));
    let progress = worker.all_ok(
        Call::Load,
        from_cbor(&manifest.progress).map_err(of_another_type),
    )?;
    for (name, extra) in job.extras {
        extra.stage(ExtraReader { name, all: &reader })?;
    }

    apply_running_updates(model);
    Ok(Snapshot {
        model: upload_into(model, &mut tensors.into_replacer(), Call::Load, worker)?,
        parameters: layout.parameters,
        inner,
        reducer,
        features,
        state,
        run: manifest.run,
        progress,
    })
}

/// Collective. The shared model, with this rank's own tensors laid over it.
fn read_model(
    reader: &StateReader,
    loaded: &Features,
    model: &impl Module,
) -> Result<SavedTensors> {
    let none = FrozenChecksums::new();
    let left_out = loaded.base.checksums.as_ref().filter(|_| reader.has(BASE));
    let mut tensors = reader.fetch(MODEL, |bytes| {
        SavedTensors::unpack(bytes, model, left_out.or(Some(&none)))
    })?;
    // Today's ranks take the saved ones in turn. Weights with local steps go with their local state.
    let has_own_model = reader.manifest.ranks == reader.worker.size() || reader.has_local_steps();
    let own_model = |rank| {
        let part = reader.part_for(if has_own_model { rank } else { 0 });
        Some(model_of(part)).filter(|name| reader.has(name))
    };
    if let Some(own) =
        reader.fetch_own(own_model, |bytes| SavedTensors::unpack(bytes, model, None))?
    {
        tensors.overlay(own);
    }
    Ok(tensors)
}
