//! What a checkpoint holds beside its job. The files of an extra have its name in front of theirs.

use std::collections::HashMap;
use std::path::Path;

use burn::module::Module;
use burn::optim::ModuleOptimizer;
use burn::optim::lr_scheduler::LrSchedulerRecord;
use burn::tensor::Bytes;

use super::manifest::{self, Manifest};
use super::pack::{File, Packer};
use super::source::Source;
use super::weights::{self, SavedTensors};
use super::{Base, Job, MODEL, OPTIMIZER, Snapshot, inner};
use crate::comm::Call;
use crate::compat::apply_running_updates;
use crate::model::tensors::for_each;
use crate::model::{parameters, upload_into};
use crate::{Error, Result};

const SCHEDULER: &str = "scheduler.bpk";

pub(crate) trait Extra {
    /// Collective, before a save. Not before a rescue.
    fn meet(&mut self) -> Result<()> {
        Ok(())
    }

    /// Before any save.
    fn prepare(&mut self) -> Result<()> {
        Ok(())
    }

    fn pack(&self, writer: ExtraWriter) -> Result<()>;

    /// Collective. Reads and checks its files, and keeps what they hold for [`end_load`](Self::end_load).
    fn stage(&self, reader: ExtraReader) -> Result<()>;

    fn end_load(&mut self, has_succeeded: bool);
}

fn prefix(name: &str) -> String {
    format!("extra.{name}.")
}

/// Takes the files of one extra.
pub(crate) struct ExtraWriter<'a> {
    pub(super) name: &'a str,
    /// The rank whose own files are wanted, or `None` for the shared ones.
    pub(super) rank: Option<usize>,
    pub(super) files: &'a mut Vec<File>,
}

impl ExtraWriter<'_> {
    fn add(&mut self, mut file: File) {
        file.name.insert_str(0, &prefix(self.name));
        self.files.push(file);
    }

    pub fn scheduler(mut self, record: LrSchedulerRecord) {
        if self.rank.is_none() {
            self.add(File::new(SCHEDULER, || Ok(record.into_bytes()?)));
        }
    }

    pub fn module(
        mut self,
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
        let tensors = weights::copy(model, |_, _| true, &ids)?;
        self.add(File::new(MODEL, || {
            Ok(burn_pack::Writer::new(tensors).into_bytes()?)
        }));
        if let Some(optimizer) = optimizer {
            self.add(inner::file(OPTIMIZER, optimizer, &parameters, ids)?);
        }
        Ok(())
    }

    /// A whole second job.
    pub fn job(mut self, job: &Job, model: &impl Module) -> Result<()> {
        let (packer, place) = (Packer::new(job, model), Path::new(self.name));
        let files = match self.rank {
            Some(rank) => {
                let is_trained = for_each(model, |_, tensor| tensor.is_trained());
                packer.own(rank, |position| job.is_adrift || !is_trained[position])?
            }
            None => {
                packer.refuse_overflow(place)?;
                let manifest = packer.manifest(&(), place)?;
                self.add(File::new(manifest::NAME, move || Ok(manifest.to_bytes()?)));
                packer.shared()?
            }
        };
        files.into_iter().for_each(|file| self.add(file));
        Ok(())
    }
}

/// Gives one extra its files. All its calls are collective.
pub(crate) struct ExtraReader<'a> {
    pub(super) name: &'a str,
    pub(super) source: &'a Source<'a>,
}

impl ExtraReader<'_> {
    /// The files of this extra, under their plain names. It must have `wanted`.
    fn open(&self, wanted: &str) -> Result<Source<'_>> {
        let (source, prefix) = (self.source, prefix(self.name));
        let own = |(name, file): (&String, &_)| {
            Some((name.strip_prefix(&prefix)?.into(), Clone::clone(file)))
        };
        let inner = Source {
            manifest: source.manifest.clone(),
            home: source.home.clone(),
            files: source.files.iter().filter_map(own).collect(),
            parts: source.parts.clone(),
            read: Box::new(&source.read),
            worker: source.worker,
        };
        if !inner.has(wanted) {
            let reason = format!("it was saved with no extra `{}` of this kind", self.name);
            return Err(Error::checkpoint(&source.home, reason));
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
        let source = self.open(if optimizer.is_some() {
            OPTIMIZER
        } else {
            MODEL
        })?;
        let whole = Base::default();
        let tensors = source.fetch(MODEL, |bytes| {
            SavedTensors::unpack(bytes, model, Some(&whole))
        })?;
        let restore = |optimizer| {
            let parameters = parameters::list(model);
            source.fetch(OPTIMIZER, |bytes| {
                inner::restore(optimizer, bytes, &tensors.ids, &parameters)
            })
        };
        let optimizer = optimizer.map(restore).transpose()?;
        apply_running_updates(model);
        let model = upload_into(
            model,
            &mut tensors.into_replacer(),
            Call::Load,
            source.worker,
        )?;
        Ok((model, optimizer))
    }

    pub fn job<M: Module>(&self, job: &Job, model: &M) -> Result<Snapshot<M, ()>> {
        let source = self.open(manifest::NAME)?;
        let manifest = source.fetch(manifest::NAME, |bytes| Manifest::from_bytes(&bytes))?;
        Source { manifest, ..source }.into_snapshot(job, &job.reducer.policy, model)
    }
}
