//! Hands a checkpoint out to the ranks. Nothing changes until each has checked its share.

use std::fs;
use std::path::{Path, PathBuf};

use burn::module::Module;
use burn::optim::ModuleOptimizer;
use serde::de::DeserializeOwned;

use super::folder::{self, at};
use super::manifest::{self, Manifest};
use super::weights::Weights;
use super::{
    DELAYED, MODEL, MOMENTS, OPTIMIZER, from_cbor, inner, model_of, optimizer_of, residuals_of,
};
use crate::comm::{Call, Receiver, odd_one_out};
use crate::optim::moments::Moments;
use crate::optim::parameters::{self, Flat, Parameter};
use crate::optim::reducer::{Counts, Reducer};
use crate::optim::upload::upload_into;
use crate::reduce::Residual;
use crate::{
    BoxError, CompressedOptimizer, Compression, Error, Method, Residuals, Result, StepError, Worker,
};

pub(in crate::optim) fn load<M: Module, P: DeserializeOwned>(
    optimizer: &mut CompressedOptimizer,
    root: &Path,
    model: M,
) -> Result<(M, Option<P>), StepError<M>> {
    let CompressedOptimizer {
        inner: optimizer,
        reducer,
        worker,
        round,
        updated,
    } = optimizer;
    let worker = &worker.metered();
    let read = |source: Source| source.read(&model, optimizer, reducer);
    let found = Source::find(root, reducer.id, worker);
    let mut share = match found.and_then(|source| source.map(read).transpose()) {
        Ok(Some(share)) => share,
        Ok(None) => return Ok((model, None)),
        Err(error) => return Err(StepError::new(error, model)),
    };
    // Applies pending batch-norm updates, which would otherwise replace the restored statistics.
    model.valid();
    let model = upload_into(&model, &mut share.weights, Call::Load, worker)
        .map_err(|error| StepError::new(error, model))?;
    *optimizer = share.optimizer;
    (reducer.run, reducer.counts) = (share.run, share.counts);
    reducer.saved_at = Some(share.counts.steps);
    reducer.last_skip = None;
    (reducer.feedback.steps, reducer.feedback.chosen) = (share.warmup_steps, share.chosen);
    reducer.replace_residuals(&share.parameters, share.residuals, worker);
    reducer.late = share.late;
    *reducer.moments.of(&share.parameters) = share.moments;
    (*round, *updated) = Default::default();
    Ok((model, Some(share.progress)))
}

/// What one rank is about to take over.
struct Share<P> {
    weights: Weights,
    optimizer: ModuleOptimizer,
    parameters: Vec<Parameter>,
    residuals: Vec<Residual>,
    late: Option<Flat>,
    moments: Moments,
    run: u64,
    counts: Counts,
    warmup_steps: u64,
    chosen: Option<Compression>,
    progress: P,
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
        let bytes = worker.transfer(Call::Load, (0, Receiver::All), || {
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

    /// Collective. The receivers `parse` the file, and every rank hears how that went.
    fn fetch<T, E: ToString>(
        &self,
        name: &str,
        receiver: Receiver,
        parse: impl FnOnce(Vec<u8>) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let read = || folder::read(&self.folder, name, &self.manifest);
        let bytes = self.worker.transfer(Call::Load, (0, receiver), read)?;
        let parsed = bytes
            .map(parse)
            .transpose()
            .map_err(at(&self.folder.join(name)));
        self.worker.together(Call::Load, parsed)
    }

    fn fetch_for_all<T, E: ToString>(
        &self,
        name: &str,
        parse: impl FnOnce(Vec<u8>) -> Result<T, E>,
    ) -> Result<T> {
        Ok(self
            .fetch(name, Receiver::All, parse)?
            .expect("every rank receives"))
    }

    fn read<P: DeserializeOwned>(
        self,
        model: &impl Module,
        optimizer: &ModuleOptimizer,
        reducer: &Reducer,
    ) -> Result<Share<P>> {
        let Self {
            manifest, worker, ..
        } = &self;
        let (path, config) = (self.folder.join(manifest::NAME), &reducer.feedback.config);
        if manifest.method != config.method {
            // Their residuals are in other units.
            let reason = format!("its method is {}, not {}", manifest.method, config.method);
            return Err(Error::checkpoint(&path, reason));
        }
        let parameters = parameters::list(model);
        let mut weights = self.fetch_for_all(MODEL, |bytes| Weights::unpack(bytes, model, true))?;
        for rank in (0..worker.size()).filter(|_| manifest.ranks == worker.size()) {
            let unpack = |bytes| Weights::unpack(bytes, model, false);
            if manifest.files.contains_key(&model_of(rank))
                && let Some(own) = self.fetch(&model_of(rank), Receiver::Only(rank), unpack)?
            {
                weights.overlay(own);
            }
        }
        let optimizer =
            self.read_optimizer(|bytes| inner::restore(optimizer, bytes, &weights.ids))?;
        let moments = self.read_moments(&parameters, reducer)?;

        let (residuals, late) = self.read_residuals(&parameters, reducer)?;

        let progress = from_cbor(&manifest.progress).map_err(|reason| {
            Error::checkpoint(&path, format!("its progress is of another type: {reason}"))
        });
        // Whoever configures another compression wants that one.
        let chosen = manifest
            .chosen_compression
            .filter(|_| manifest.compression == config.compression);
        Ok(Share {
            progress: worker.together(Call::Load, progress)?,
            weights,
            optimizer,
            parameters,
            residuals,
            late,
            moments,
            run: manifest.run,
            counts: Counts {
                steps: manifest.steps,
                skipped_steps: manifest.skipped_steps,
                non_finite_run: manifest.non_finite_run,
            },
            warmup_steps: manifest.warmup_steps,
            chosen,
        })
    }

    /// Where each rank had its own, today's ranks take the saved ones in turn.
    fn read_optimizer(
        &self,
        restore: impl Fn(Vec<u8>) -> Result<ModuleOptimizer, BoxError>,
    ) -> Result<ModuleOptimizer> {
        if self.manifest.method != Method::Updates {
            return self.fetch_for_all(OPTIMIZER, restore);
        }
        let mut own = None;
        for rank in 0..self.worker.size() {
            let name = optimizer_of(rank % self.manifest.ranks);
            own = self.fetch(&name, Receiver::Only(rank), &restore)?.or(own);
        }
        Ok(own.expect("every rank has had its turn"))
    }

    fn read_moments(&self, parameters: &[Parameter], reducer: &Reducer) -> Result<Moments> {
        let mut moments = Moments::default();
        moments.of(parameters).age = self.manifest.moments_age;
        if self.manifest.files.contains_key(MOMENTS) {
            let arrays = self.fetch_arrays(MOMENTS, parameters, reducer)?.into_iter();
            (moments.first, moments.second) = arrays
                .map(|arrays| (arrays.sender, arrays.velocity))
                .unzip();
        }
        Ok(moments)
    }

    /// Arrays that are the same on every rank, and are stored as residuals.
    fn fetch_arrays(
        &self,
        name: &str,
        parameters: &[Parameter],
        reducer: &Reducer,
    ) -> Result<Vec<Residual>> {
        let slots = reducer.feedback.slots(parameters);
        self.fetch_for_all(name, |bytes| {
            let mut arrays = Residuals::new(self.worker, 0);
            arrays.absorb(from_cbor(&bytes)?, parameters, &slots)?;
            Ok::<_, BoxError>(arrays.upload(parameters, &slots, self.worker)?)
        })
    }

    /// The saved ranks' residuals go round today's ranks, which keeps their sum.
    fn read_residuals(
        &self,
        parameters: &[Parameter],
        reducer: &Reducer,
    ) -> Result<(Vec<Residual>, Option<Flat>)> {
        let worker = self.worker;
        let slots = reducer.feedback.slots(parameters);
        let fetch_into = |own: &mut Residuals, name: &str, receiver| {
            self.fetch(name, receiver, |bytes| {
                let saved = from_cbor(&bytes)?;
                drop(bytes);
                own.absorb(saved, parameters, &slots)
                    .map_err(|error| error.to_string())
            })
        };
        let (mut own, mut late) = (Residuals::new(worker, 0), None);
        for saved_rank in 0..self.manifest.ranks {
            fetch_into(
                &mut own,
                &residuals_of(saved_rank),
                Receiver::Only(saved_rank % worker.size()),
            )?;
        }
        match self.manifest.files.contains_key(DELAYED) {
            true if reducer.feedback.config.delay => {
                let means = self.fetch_arrays(DELAYED, parameters, reducer)?.into_iter();
                late = Some(means.map(|mean| mean.sender).collect());
            }
            // As a residual it goes out with the next step.
            true => drop(fetch_into(&mut own, DELAYED, Receiver::Only(0))?),
            false => {}
        }
        let uploaded = own
            .upload(parameters, &slots, worker)
            .map_err(at(&self.folder));
        Ok((worker.together(Call::Load, uploaded)?, late))
    }
}
