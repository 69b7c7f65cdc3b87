//! Hands a checkpoint out to the ranks. Nothing changes until each has checked its share.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use burn::module::Module;
use burn::optim::ModuleOptimizer;
use serde::de::DeserializeOwned;

use super::drift::{self, StoredDrift};
use super::factors::{self, Factors};
use super::folder::{self, at};
use super::manifest::{self, Manifest};
use super::weights::SavedTensors;
use super::{
    Job, MODEL, OPTIMIZER, arrays, from_cbor, inner, model_of, optimizer_of, residuals_of,
};
use crate::collective::Counts;
use crate::comm::{Call, Receiver, odd_one_out};
use crate::method::State;
use crate::method::delayed::DELAYED;
use crate::model::{Parameter, parameters, upload_into};
use crate::reduce::{Residual, Slot};
use crate::{BoxError, Compression, Error, Residuals, Result, Worker};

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
    pub progress: P,
}

/// Collective. `None` if `root` has no checkpoint.
pub(crate) fn load<M: Module, P: DeserializeOwned>(
    job: &Job,
    root: &Path,
    model: &M,
) -> Result<Option<Snapshot<M, P>>> {
    let source = Source::find(root, job.reducer.id, &job.worker)?;
    source.map(|source| source.read(job, model)).transpose()
}

/// The newest checkpoint on rank 0's disk.
struct Source<'a> {
    folder: PathBuf,
    manifest: Manifest,
    worker: &'a Worker,
}

impl<'a> Source<'a> {
    fn find(root: &Path, optimizer: u32, worker: &'a Worker) -> Result<Option<Self>> {
        let newest = match folder::list(root) {
            Err(_) if worker.rank() > 0 => Ok(None),
            numbers => numbers.map(|numbers| numbers.last().copied()),
        };
        let seen = worker.all_gather(Call::Load, newest.map(|newest| (optimizer, newest)))?;
        odd_one_out(
            &seen,
            |(optimizer, _)| *optimizer,
            |odd, usual| {
                format!("it is loading optimizer {odd}, not {usual}, in order of creation")
            },
        )?;
        // Without a shared disk, rank 0 may have come up on another machine than last time.
        let newest = seen[0].1;
        if let Some(rank) = seen.iter().position(|&(_, other)| other > newest) {
            let path = folder::path_of(root, seen[rank].1.unwrap_or_default());
            let reason = format!(
                "rank {rank} has it and rank 0 does not; copy it to the machine of rank 0, or \
                 delete it if it is from another run"
            );
            return Err(Error::checkpoint(&path, reason));
        }
        let Some(folder) = newest.map(|number| folder::path_of(root, number)) else {
            return Ok(None);
        };
        let path = folder.join(manifest::NAME);
        let bytes = worker.transfer(Call::Load, 0, Receiver::All, || {
            fs::read(&path).map_err(at(&path))
        })?;
        let manifest = Manifest::from_bytes(&bytes.unwrap_or_default()).map_err(at(&path));
        let manifest = worker.together(Call::Load, manifest)?;
        Ok(Some(Self {
            folder,
            manifest,
            worker,
        }))
    }

    /// Collective. The file's bytes, on the receivers.
    fn receive(&self, name: &str, receiver: Receiver) -> Result<Option<Vec<u8>>> {
        let read = || folder::read(&self.folder, name, &self.manifest);
        self.worker.transfer(Call::Load, 0, receiver, read)
    }

    /// Collective. Every rank parses the file, and hears how that went on the others.
    fn fetch<T, E: ToString>(
        &self,
        name: &str,
        parse: impl FnOnce(Vec<u8>) -> Result<T, E>,
    ) -> Result<T> {
        let parsed = parse(self.receive(name, Receiver::All)?.unwrap_or_default());
        self.worker
            .together(Call::Load, parsed.map_err(at(&self.folder.join(name))))
    }

    /// Collective. Each rank gets the file that `name_of` gives it, if any, and all parse at once.
    fn fetch_own<T, E: ToString>(
        &self,
        name_of: impl Fn(usize) -> Option<String>,
        parse: impl FnOnce(Vec<u8>) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let mut own = None;
        for rank in 0..self.worker.size() {
            if let Some(name) = name_of(rank)
                && let Some(bytes) = self.receive(&name, Receiver::Only(rank))?
            {
                own = Some((self.folder.join(name), bytes));
            }
        }
        let parsed = own.map(|(path, bytes)| parse(bytes).map_err(at(&path)));
        self.worker.together(Call::Load, parsed.transpose())
    }

    fn has(&self, name: &str) -> bool {
        self.manifest.files.contains_key(name)
    }

    fn read<M: Module, P: DeserializeOwned>(self, job: &Job, model: &M) -> Result<Snapshot<M, P>> {
        let Self {
            manifest, worker, ..
        } = &self;
        let path = self.folder.join(manifest::NAME);
        if manifest.method != job.method {
            // Their residuals are in other units.
            let reason = format!("its method is {}, not {}", manifest.method, job.method);
            return Err(Error::checkpoint(&path, reason));
        }
        let parameters = parameters::list(model);
        let mut tensors = self.fetch(MODEL, |bytes| SavedTensors::unpack(bytes, model, true))?;
        // Today's ranks take the saved ones in turn. Weights that have drifted go with their drift.
        let has_own_model = manifest.ranks == worker.size() || manifest.is_adrift();
        let own_model = |rank| {
            Some(model_of(rank % manifest.ranks)).filter(|name| has_own_model && self.has(name))
        };
        if let Some(own) =
            self.fetch_own(own_model, |bytes| SavedTensors::unpack(bytes, model, false))?
        {
            tensors.overlay(own);
        }
        let restore = |bytes| inner::restore(job.inner, bytes, &tensors.ids);
        let inner = if job.steps_alone {
            let own = self.fetch_own(|rank| Some(optimizer_of(rank % manifest.ranks)), restore)?;
            own.expect("every rank has a file")
        } else {
            self.fetch(OPTIMIZER, restore)?
        };
        let policy = &job.reducer.policy;
        // Whoever configures another compression wants that one.
        let is_configured_alike = manifest.compression == policy.compression;
        let chosen = manifest.chosen_compression.filter(|_| is_configured_alike);
        let slots = policy.slots_after(manifest.warmup_steps, chosen, &parameters);
        let state = self.read_state(&job.state, &parameters, &slots)?;
        let mut residuals = self.read_residuals(&state, &parameters, &slots)?;
        if self.has(factors::NAME) {
            let upload = |bytes: Vec<u8>| {
                Ok::<_, BoxError>(from_cbor::<Factors>(&bytes)?.upload(&parameters, &slots)?)
            };
            for (residual, factor) in residuals.iter_mut().zip(self.fetch(factors::NAME, upload)?) {
                residual.factor = factor;
            }
        }
        let progress = from_cbor(&manifest.progress).map_err(|reason| {
            Error::checkpoint(&path, format!("its progress is of another type: {reason}"))
        });
        let progress = worker.together(Call::Load, progress)?;

        // Applies pending batch-norm updates, which would otherwise replace the restored statistics.
        model.valid();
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
            progress,
        })
    }

    /// The arrays that `wanted` names. One that was not saved is empty.
    fn read_state(
        &self,
        wanted: &State,
        parameters: &[Parameter],
        slots: &[Slot],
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
                        self.worker,
                    )?)
                };
                files.insert(file.clone(), self.fetch(&file, upload)?);
            }
            let array = files.get(&file).map(|arrays| arrays[place].clone());
            arrays.push((name, array.unwrap_or_else(|| vec![None; parameters.len()])));
        }
        let upload = |bytes: Vec<u8>| {
            let stored: StoredDrift = from_cbor(&bytes)?;
            Ok::<_, BoxError>(stored.upload(parameters, slots, self.worker)?)
        };
        let own_drift = |rank| Some(drift::name_of(rank % self.manifest.ranks));
        Ok(State {
            age: self.manifest.moments_age,
            arrays,
            drift: match wanted.drift {
                Some(_) => self.fetch_own(own_drift, upload)?,
                None => None,
            },
        })
    }

    /// The saved ranks' residuals go round today's ranks, which keeps their sum.
    fn read_residuals(
        &self,
        state: &State,
        parameters: &[Parameter],
        slots: &[Slot],
    ) -> Result<Vec<Residual>> {
        let (worker, saved_ranks) = (self.worker, self.manifest.ranks);
        let mut own = Residuals::new(worker, 0);
        let mut absorb = |bytes: Vec<u8>| {
            let saved = from_cbor(&bytes)?;
            drop(bytes);
            own.absorb(saved, parameters, slots)
                .map_err(|error| error.to_string())
        };
        for first in (0..saved_ranks).step_by(worker.size()) {
            let name_of = |rank| (rank < saved_ranks - first).then(|| residuals_of(first + rank));
            self.fetch_own(name_of, &mut absorb)?;
        }
        // With the delay turned off, a delayed mean goes out with the next step, as a residual.
        let (delayed, _) = arrays::place_of(DELAYED);
        if self.has(&delayed) && state.arrays.iter().all(|&(name, _)| name != DELAYED) {
            self.fetch_own(|rank| (rank == 0).then(|| delayed.clone()), &mut absorb)?;
        }
        let uploaded = own
            .upload(parameters, slots, worker)
            .map_err(at(&self.folder));
        worker.together(Call::Load, uploaded)
    }
}
