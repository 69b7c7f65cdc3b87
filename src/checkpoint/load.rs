//! Hands a checkpoint out to the ranks. Nothing changes until each has checked its share.

use std::collections::BTreeMap;
use std::path::Path;

use burn::module::Module;
use burn::optim::ModuleOptimizer;
use serde::de::DeserializeOwned;

use super::base::{self, Base};
use super::drift::{self, StoredDrift};
use super::extra::ExtraReader;
use super::factors::{self, Factors};
use super::folder::at;
use super::seed::{self, StoredSeed};
use super::shards::{self, Survey, Verdicts};
use super::source::{Source, heir};
use super::weights::SavedTensors;
use super::{
    Job, MODEL, OPTIMIZER, arrays, from_cbor, gathered, inner, manifest, model_of, optimizer_of,
    residuals_of,
};
use crate::collective::{Counts, Policy};
use crate::comm::{Call, odd_one_out};
use crate::compat::apply_running_updates;
use crate::method::State;
use crate::method::delayed::DELAYED;
use crate::model::{Parameter, parameters, upload_into};
use crate::reduce::{Residual, Slot};
use crate::{BoxError, Compression, Error, Residuals, Result};

/// All that one rank takes over from a checkpoint, on its device.
pub(crate) struct Snapshot<M, P> {
    pub model: M,
    pub inner: ModuleOptimizer,
    pub parameters: Vec<Parameter>,
    pub residuals: Vec<Residual>,
    pub state: State,
    pub run: u64,
    pub counts: Counts,
    pub exchanges: u64,
    pub chosen: Option<Compression>,
    pub seed: Option<u64>,
    /// The tensors that it has left out.
    pub base: Option<Base>,
    pub progress: P,
}

/// How a load may go on when the newest checkpoint is not whole.
#[derive(Default)]
pub(crate) struct LoadOptions {
    /// Whether it may do without the files of some ranks.
    pub lacks_parts: bool,
    /// If it may take an older one, it says here what was wrong with each newer one.
    pub passed_over: Option<Vec<Error>>,
    pub verdicts: Verdicts,
}

/// Collective. `None` if `root` has no checkpoint.
pub(crate) fn load<M: Module, P: DeserializeOwned>(
    job: &Job,
    root: &Path,
    model: &M,
    options: &mut LoadOptions,
) -> Result<Option<Snapshot<M, P>>> {
    let worker = &job.worker;
    let own =
        gathered::newest(root, worker).map(|newest| (job.reducer.id, (newest, shards::look(root))));
    let seen = worker.all_gather(Call::Load, own)?;
    odd_one_out(
        &seen,
        |(optimizer, _)| *optimizer,
        |odd, usual| format!("it is loading optimizer {odd}, not {usual}, in order of creation"),
    )?;
    let (newest, sightings): (Vec<_>, Vec<_>) = seen.into_iter().map(|(_, seen)| seen).unzip();
    let gathered = gathered::open(root, &newest, worker)?;
    let read = |source: Source| source.into_snapshot(job, &job.reducer.policy, model);

    let floor = gathered.as_ref().map_or(0, |source| source.manifest.steps);
    let mut faults = Vec::new();
    let mut snapshot = None;
    let (surveys, mut verdicts) = (
        Survey::newest_first(sightings, options.lacks_parts),
        Verdicts::default(),
    );
    for survey in surveys.iter().take_while(|survey| survey.steps() >= floor) {
        match survey.load(root, worker, &mut verdicts, read) {
            Ok(None) => continue,
            Ok(found) => snapshot = found,
            Err(fault @ Error::Checkpoint { .. }) if options.passed_over.is_some() => {
                faults.push(fault);
                continue;
            }
            Err(error) => return Err(error),
        }
        break;
    }
    if snapshot.is_none() {
        snapshot = gathered.map(read).transpose()?;
    }
    if snapshot.is_none() && !faults.is_empty() {
        return Err(faults.remove(0));
    }
    (options.passed_over, options.verdicts) = (Some(faults), verdicts);
    Ok(snapshot)
}

impl Source<'_> {
    /// Collective. `policy` is for the ranks that are there now.
    pub fn into_snapshot<M: Module, P: DeserializeOwned>(
        self,
        job: &Job,
        policy: &Policy,
        model: &M,
    ) -> Result<Snapshot<M, P>> {
        let Self {
            manifest, worker, ..
        } = &self;
        let path = self.home.join(manifest::NAME);
        if manifest.method != job.method {
            // Their residuals are in other units.
            let reason = format!("its method is {}, not {}", manifest.method, job.method);
            return Err(Error::checkpoint(&path, reason));
        }
        if self.parts.len() < manifest.ranks && worker.rank() == 0 {
            let (parts, ranks, steps) = (&self.parts, manifest.ranks, manifest.steps);
            log::warn!("of {ranks} ranks, only {parts:?} have their residuals after step {steps}");
        }
        let parameters = parameters::list(model);
        let base = self
            .has(base::NAME)
            .then(|| self.fetch(base::NAME, |bytes| from_cbor::<Base>(&bytes)));
        let (base, none) = (base.transpose()?, Base::default());
        let unpack = |bytes| SavedTensors::unpack(bytes, model, base.as_ref().or(Some(&none)));
        let mut tensors = self.fetch(MODEL, unpack)?;
        // Today's ranks take the saved ones in turn. Weights that have drifted go with their drift.
        let is_adrift = job.steps_alone && manifest.moments_age > 0;
        let has_own_model = manifest.ranks == worker.size() || is_adrift;
        let own_model = |rank| {
            let part = self.part_for(if has_own_model { rank } else { 0 });
            Some(model_of(part)).filter(|name| self.has(name))
        };
        if let Some(own) =
            self.fetch_own(own_model, |bytes| SavedTensors::unpack(bytes, model, None))?
        {
            tensors.overlay(own);
        }
        let restore = |bytes| inner::restore(job.inner, bytes, &tensors.ids, &parameters);
        let inner = if job.steps_alone {
            let own = self.fetch_own(|rank| Some(optimizer_of(self.part_for(rank))), restore)?;
            own.expect("every rank has a file")
        } else {
            self.fetch(OPTIMIZER, restore)?
        };
        // Whoever configures another compression wants that one.
        let is_configured_alike = manifest.compression == policy.compression;
        let chosen = manifest.chosen_compression.filter(|_| is_configured_alike);
        let slots = policy.slots_after(manifest.warmup_steps, chosen, &parameters);
        let mut state = self.read_state(&job.state, &parameters, &slots, policy)?;
        if is_adrift {
            let upload = |bytes: Vec<u8>| {
                let stored: StoredDrift = from_cbor(&bytes)?;
                Ok::<_, BoxError>(stored.upload(&parameters, &slots, policy)?)
            };
            state.drift =
                self.fetch_own(|rank| Some(drift::name_of(self.part_for(rank))), upload)?;
        }
        let mut residuals = self.read_residuals(&state, &parameters, &slots, policy)?;
        if self.has(factors::NAME) {
            let upload = |bytes: Vec<u8>| {
                Ok::<_, BoxError>(from_cbor::<Factors>(&bytes)?.upload(&parameters, &slots)?)
            };
            for (residual, factor) in residuals.iter_mut().zip(self.fetch(factors::NAME, upload)?) {
                residual.factor = factor;
            }
        }
        let own_seed =
            |rank| Some(seed::name_of(self.part_for(rank))).filter(|name| self.has(name));
        let has_seeds = (0..worker.size()).any(|rank| own_seed(rank).is_some());
        let seed =
            has_seeds.then(|| self.fetch_own(own_seed, |bytes| from_cbor::<StoredSeed>(&bytes)));
        let seed = seed.transpose()?.flatten().map(|stored| stored.key);
        let progress = from_cbor(&manifest.progress).map_err(|reason| {
            Error::checkpoint(&path, format!("its progress is of another type: {reason}"))
        });
        let progress = worker.all_ok(Call::Load, progress)?;
        for (name, extra) in job.extras {
            extra.stage(ExtraReader {
                name,
                source: &self,
            })?;
        }

        apply_running_updates(model);
        Ok(Snapshot {
            model: upload_into(model, &mut tensors.into_replacer(), Call::Load, worker)?,
            inner,
            parameters,
            residuals,
            state,
            run: manifest.run,
            counts: Counts {
                steps: manifest.steps,
                skipped_steps: manifest.skipped_steps,
                non_finite_run: manifest.non_finite_run,
            },
            exchanges: manifest.warmup_steps,
            chosen,
            seed,
            base,
            progress,
        })
    }

    /// The arrays that `wanted` names. One that was not saved is empty.
    fn read_state(
        &self,
        wanted: &State,
        parameters: &[Parameter],
        slots: &[Slot],
        policy: &Policy,
    ) -> Result<State> {
        let (mut files, mut arrays) = (BTreeMap::new(), Vec::new());
        for &(name, _) in &wanted.arrays {
            let (file, place) = arrays::place_of(name);
            if self.has(&file) && !files.contains_key(&file) {
                let upload = |bytes: Vec<u8>| {
                    Ok::<_, BoxError>(arrays::upload(
                        from_cbor(&bytes)?,
                        parameters,
                        slots,
                        policy,
                    )?)
                };
                files.insert(file.clone(), self.fetch(&file, upload)?);
            }
            let array = files.get(&file).map(|arrays| arrays[place].clone());
            arrays.push((name, array.unwrap_or_else(|| vec![None; parameters.len()])));
        }
        Ok(State {
            age: self.manifest.moments_age,
            arrays,
            drift: None,
        })
    }

    /// The saved ranks' residuals go round today's ranks, which keeps their sum.
    fn read_residuals(
        &self,
        state: &State,
        parameters: &[Parameter],
        slots: &[Slot],
        policy: &Policy,
    ) -> Result<Vec<Residual>> {
        let (worker, saved_ranks) = (self.worker, self.manifest.ranks);
        let mut own = Residuals::new(policy, 0);
        let mut absorb = |bytes: Vec<u8>| {
            let saved = from_cbor(&bytes)?;
            drop(bytes);
            own.absorb(saved, parameters, slots)
                .map_err(|error| error.to_string())
        };
        for parts in self.parts.chunks(worker.size()) {
            let name_of = |rank| {
                let mut parts = parts.iter().enumerate();
                let is_heir = |&(position, &saved): &_| {
                    heir(position, (saved, saved_ranks), worker.size()) == rank
                };
                parts.find(is_heir).map(|(_, &saved)| residuals_of(saved))
            };
            self.fetch_own(name_of, &mut absorb)?;
        }
        // With the delay turned off, a delayed mean goes out with the next step, as a residual.
        let (delayed, _) = arrays::place_of(DELAYED);
        if self.has(&delayed) && state.arrays.iter().all(|&(name, _)| name != DELAYED) {
            self.fetch_own(|rank| (rank == 0).then(|| delayed.clone()), &mut absorb)?;
        }
        let uploaded = own
            .upload(parameters, slots, policy)
            .map_err(at(&self.home));
        worker.all_ok(Call::Load, uploaded)
    }
}
