//! The kinds of extras that a checkpoint can hold: schedulers, modules, optimizers and whole jobs.

use std::collections::HashMap;
use std::path::Path;

use burn::module::Module;
use burn::optim::ModuleOptimizer;
use burn::optim::lr_scheduler::LrSchedulerRecord;
use burn::tensor::Bytes;

use super::file::File;
use super::job::extra_prefix;
use super::manifest::{self, Manifest};
use super::pack::Packer;
use super::reader::StateReader;
use super::state::inner::{self, OPTIMIZER};
use super::state::weights::{self, MODEL, SavedTensors};
use super::unpack::unpack;
use super::{ExtraReader, Job, Snapshot, StateWriter};
use crate::comm::Call;
use crate::compat::apply_running_updates;
use crate::features::FrozenChecksums;
use crate::model::{parameters, upload_into};
use crate::{Error, Result};

const SCHEDULER: &str = "scheduler.bpk";

impl StateWriter<'_> {
    pub fn scheduler(&mut self, record: LrSchedulerRecord) {
        if self.rank.is_none() {
            self.files
                .push(File::new(SCHEDULER, || Ok(record.into_bytes()?)));
        }
    }

    pub fn module(
        &mut self,
        model: &impl Module,
        optimizer: Option<&ModuleOptimizer>,
    ) -> Result<()> {
        if self.rank.is_some() {
            return Ok(());
        }
        apply_running_updates(model);
        // Any rank may write them, and a load may take the two files from different disks.
        let parameters = parameters::list(model);
        let ids = parameters.iter().map(|one| one.id.val());
        let ids: HashMap<u64, u64> = ids.zip(1..).collect();
        // A module with no tensors has a file too, which shows that it was saved.
        let empty = || {
            File::new(MODEL, || {
                Ok(burn_pack::Writer::new(Vec::new()).into_bytes()?)
            })
        };
        self.files
            .push(weights::file(MODEL, model, |_, _| true, &ids)?.unwrap_or_else(empty));
        if let Some(optimizer) = optimizer {
            self.files
                .push(inner::file(OPTIMIZER, optimizer, &parameters, ids, |_| {
                    Ok(())
                }));
        }
        Ok(())
    }

    /// A whole second job.
    pub fn job(&mut self, job: &Job, model: &impl Module) -> Result<()> {
        let (packer, place) = (Packer::new(job, model)?, Path::new(self.extra));
        let files = match self.rank {
            Some(rank) => packer.own_uncompared(rank)?,
            None => {
                packer.refuse_overflow(place)?;
                let manifest = packer.manifest(&(), place)?;
                self.files
                    .push(File::new(manifest::NAME, move || Ok(manifest.to_bytes()?)));
                packer.shared()?
            }
        };
        self.files.extend(files);
        Ok(())
    }
}

impl ExtraReader<'_> {
    /// The files of this extra, under their plain names. `wanted` must be among them.
    fn open(&self, wanted: &str) -> Result<StateReader<'_>> {
        let (reader, prefix) = (self.all, extra_prefix(self.name));
        let own = |(name, file): (&String, &_)| {
            Some((name.strip_prefix(&prefix)?.into(), Clone::clone(file)))
        };
        let inner = StateReader {
            manifest: reader.manifest.clone(),
            home: reader.home.clone(),
            files: reader.files.iter().filter_map(own).collect(),
            parts: reader.parts.clone(),
            read: Box::new(&reader.read),
            worker: reader.worker,
        };
        if !inner.has(wanted) {
            let reason = format!("it was saved with no extra `{}` of this kind", self.name);
            return Err(Error::checkpoint(&reader.home, reason));
        }
        Ok(inner)
    }

    /// `own` is the record of the scheduler that is to take it.
    pub fn scheduler(&self, own: LrSchedulerRecord) -> Result<LrSchedulerRecord> {
        let keys = |bytes: Bytes| {
            let reader = burn_pack::Reader::from_bytes(bytes)?;
            Ok::<Vec<_>, crate::BoxError>(reader.scalars().keys().cloned().collect())
        };
        self.open(SCHEDULER)?.fetch(SCHEDULER, |bytes| {
            let bytes = Bytes::from_bytes_vec(bytes);
            // Burn passes over a record that does not fit, and the schedule would start anew.
            if keys(bytes.clone())? != keys(own.into_bytes()?)? {
                return Err("it is of another kind of scheduler".into());
            }
            Ok::<_, crate::BoxError>(LrSchedulerRecord::from_bytes(bytes)?)
        })
    }

    pub fn module<M: Module>(
        &self,
        model: &M,
        optimizer: Option<&ModuleOptimizer>,
    ) -> Result<(M, Option<ModuleOptimizer>)> {
        let reader = self.open(if optimizer.is_some() {
            OPTIMIZER
        } else {
            MODEL
        })?;
        let whole = FrozenChecksums::new();
        let tensors = reader.fetch(MODEL, |bytes| {
            SavedTensors::unpack(bytes, model, Some(&whole))
        })?;
        let restore = |optimizer| {
            let parameters = parameters::list(model);
            reader.fetch(OPTIMIZER, |bytes| {
                inner::restore(optimizer, inner::read(bytes, &tensors.ids)?, &parameters)
            })
        };
        let optimizer = optimizer.map(restore).transpose()?;
        apply_running_updates(model);
        let model = upload_into(
            model,
            &mut tensors.into_replacer(),
            Call::Load,
            reader.worker,
        )?;
        Ok((model, optimizer))
    }

    pub fn job<M: Module>(&self, job: &Job, model: &M) -> Result<Snapshot<M, ()>> {
        let reader = self.open(manifest::NAME)?;
        let manifest = reader.fetch(manifest::NAME, |bytes| Manifest::from_bytes(&bytes))?;
        unpack(
            StateReader { manifest, ..reader },
            job,
            job.reducer.policy(),
            model,
            false,
        )
    }
}
