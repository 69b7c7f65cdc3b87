//! Turns a checkpoint's files into one rank's state. Nothing changes until each rank has checked its share.

use std::collections::HashMap;

use burn::module::Module;
use burn::optim::ModuleOptimizer;
use serde::de::DeserializeOwned;

use super::file::from_cbor;
use super::mean_steps::MeanSteps;
use super::reader::StateReader;
use super::regroup::regroup;
use super::state::inner::{self, OPTIMIZER, optimizer_of};
use super::state::share::{self, Arrays};
use super::state::weights::{MODEL, SavedTensors, model_of};
use super::state::{BASE, Layout, Stateful, adapters};
use super::{ExtraReader, Job, Snapshot, manifest, switch};
use crate::collective::Policy;
use crate::comm::Call;
use crate::compat::{FloatSnapshot, apply_running_updates};
use crate::features::{Features, FrozenChecksums};
use crate::method::delayed::DELAYED;
use crate::model::{parameters, ties, upload_into};
use crate::{Error, Method, Result};

/// Collective. `policy` is for the ranks that are there now. A rank that `keeps_own` has no files here, and
/// still has its own state in `model`.
pub(super) fn unpack<M: Module, P: DeserializeOwned>(
    reader: StateReader,
    job: &Job,
    policy: &Policy,
    model: &M,
    keeps_own: bool,
) -> Result<Snapshot<M, P>> {
    let (manifest, worker, method) = (
        &reader.manifest,
        reader.worker,
        job.features.settings.method,
    );
    let path = reader.home.join(manifest::NAME);
    switch::refuse_impossible(&reader, method)?;
    // A user who has configured another compression wants that one.
    let chosen =
        (manifest.chosen_compression).filter(|_| manifest.compression == policy.compression);
    let is_switch = manifest.method != method;
    // 1-bit Adam must learn its variance in a warm-up of its own.
    let mut policy = match is_switch && method == Method::OneBitAdam {
        true => policy.after(0, None),
        false => policy.after(manifest.warmup_steps, chosen),
    };
    let parameters = parameters::list(model);
    policy.shares = policy.shares_of(&parameters, job.inner);
    let layout = Layout {
        slots: policy.slots(&parameters),
        parameters,
        policy,
        worker,
        has_delay: job.state.arrays.iter().any(|&(name, _)| name == DELAYED),
        left_out: None,
    };

    let mut features = job.features.load(&reader, &layout)?;
    let (mut tensors, mut steps) = read_model(&reader, &mut features, model, is_switch, &layout)?;
    adapters::check(&reader, model)?;
    if keeps_own {
        features
            .buffers
            .own(model)
            .into_iter()
            .for_each(|position| tensors.tensors[position] = None);
    }
    let (inner, mut arrays) = read_inner(&reader, job, &tensors.ids, &layout)?;
    features.decay.compare(job.inner, &reader, &layout)?;
    let mut reducer = job.reducer.load(&reader, &layout)?;
    reducer.clipper.deferred =
        arrays.deferred(std::mem::take(&mut reducer.clipper.deferred), &layout);
    let (mut state, unsent) = match is_switch {
        true => switch::switch(
            &reader,
            &job.state,
            method.is_local(),
            &mut reducer,
            &layout,
        )?,
        false => (job.state.load(&reader, &layout)?, Vec::new()),
    };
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
    let before = FloatSnapshot::of(model);
    let loaded = upload_into(model, &mut tensors.into_replacer(), Call::Load, worker)?;
    let finish = || {
        let weights = if is_switch && manifest.method.is_local() {
            switch::settled_weights(&reader, &loaded, unsent, steps, &layout)?
        } else if let Some(MeanSteps { weights, local }) = steps.take() {
            state.local = Some(local);
            weights
        } else if layout.policy.is_sharded {
            state.exact = worker.abort_on_error(arrays.exact(&loaded, &layout))?;
            Vec::new()
        } else {
            worker.abort_on_error(arrays.exact(&loaded, &layout))?
        };
        let buffers = features.buffers.list(&loaded, &[]);
        let started = features.buffers.start_sums(&loaded, &buffers);
        worker.abort_on_error(started.and(parameters::send_home(weights, &layout.parameters)))
    };
    let weights = { finish }().inspect_err(|_| before.put_back(model))?;
    let is_written = weights.iter().any(Option::is_some);
    let loaded = parameters::write(loaded, &layout.parameters, weights);
    Ok(Snapshot {
        model: if is_written {
            ties::restore(loaded, &layout.parameters)
        } else {
            loaded
        },
        parameters: layout.parameters,
        inner,
        reducer,
        features,
        state,
        run: manifest.run,
        progress,
    })
}

/// Collective. The inner optimizer with its saved state, and what shares hold beside that.
fn read_inner(
    reader: &StateReader,
    job: &Job,
    ids: &HashMap<u64, u64>,
    layout: &Layout,
) -> Result<(ModuleOptimizer, Arrays)> {
    let (was_local, shares) = (reader.manifest.method.is_local(), share::names_in(reader));
    let whole = if was_local {
        optimizer_of(reader.parts[0])
    } else {
        OPTIMIZER.into()
    };
    if !shares.is_empty() || layout.policy.is_sharded {
        let names = if shares.is_empty() {
            vec![&*whole]
        } else {
            shares
        };
        return share::load(job.inner, (reader, &names), ids, layout);
    }
    let restore = |bytes| inner::restore(job.inner, inner::read(bytes, ids)?, &layout.parameters);
    let inner = if was_local && job.features.settings.method.is_local() {
        let own = reader.fetch_own(|rank| Some(optimizer_of(reader.part_for(rank))), restore)?;
        own.expect("every rank has a file")
    } else {
        reader.fetch(&whole, restore)?
    };
    Ok((inner, Arrays::default()))
}

/// Collective. The shared model with this rank's own tensors laid over it. On other ranks than were saved,
/// or for a switch of the method, also the mean of any local steps.
fn read_model(
    reader: &StateReader,
    loaded: &mut Features,
    model: &impl Module,
    is_switch: bool,
    layout: &Layout,
) -> Result<(SavedTensors, Option<MeanSteps>)> {
    let none = FrozenChecksums::new();
    let left_out = loaded.base.checksums.as_ref().filter(|_| reader.has(BASE));
    let mut tensors = reader.fetch(MODEL, |bytes| {
        SavedTensors::unpack(bytes, model, left_out.or(Some(&none)))
    })?;
    let must_regroup = !reader.is_of_these_ranks() || is_switch && reader.has_local_steps();
    let shared = must_regroup.then(|| tensors.clone());
    let own_model = |rank| Some(model_of(reader.part_for(rank)));
    if let Some(own) =
        reader.fetch_any(own_model, |bytes| SavedTensors::unpack(bytes, model, None))?
    {
        tensors.overlay(own);
    }
    let steps = shared.map(|shared| {
        regroup(
            reader,
            (&shared, &mut tensors),
            &mut loaded.buffers,
            model,
            layout,
        )
    });
    let steps = steps.transpose()?.flatten();
    Ok((tensors, steps))
}
