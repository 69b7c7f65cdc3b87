//! Turns one rank's state into files. It copies at once, and leaves the encoding to whoever writes.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Deref;
use std::path::Path;

use burn::module::Module;
use serde::Serialize;

use super::base::{self, Base};
use super::drift::{self, StoredDrift};
use super::extra::ExtraWriter;
use super::factors::{self, Factors};
use super::folder::at;
use super::manifest::Manifest;
use super::seed::{self, StoredSeed};
use super::{
    Job, MODEL, OPTIMIZER, arrays, inner, model_of, optimizer_of, residuals_of, to_cbor, weights,
};
use crate::collective::Counts;
use crate::compat::apply_running_updates;
use crate::layout::Version;
use crate::model::{Parameter, parameters};
use crate::ops::scan::largest;
use crate::reduce::Slot;
use crate::{BoxError, Error, Result};

pub(super) type Content = Box<dyn Deref<Target = [u8]> + Send>;

/// A file that is yet to be encoded, on any thread.
pub(super) struct File {
    pub name: String,
    encode: Box<dyn FnOnce() -> Result<Content, BoxError> + Send>,
}

impl File {
    pub fn new<B: Deref<Target = [u8]> + Send + 'static>(
        name: impl Into<String>,
        encode: impl FnOnce() -> Result<B, BoxError> + Send + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            encode: Box::new(|| Ok(Box::new(encode()?))),
        }
    }

    fn cbor(name: impl Into<String>, value: impl Serialize + Send + 'static) -> Self {
        Self::new(name, move || Ok(to_cbor(&value)?))
    }

    /// An error names `folder`.
    pub fn encode(self, folder: &Path) -> Result<Content> {
        (self.encode)().map_err(at(folder))
    }
}

pub(super) struct Packer<'a, M> {
    job: &'a Job<'a>,
    model: &'a M,
    pub parameters: Vec<Parameter>,
    slots: Vec<Slot>,
    /// From each parameter's id to the one that it is stored under, which all ranks must share.
    ids: HashMap<u64, u64>,
    left_out: OnceCell<Base>,
}

impl<'a, M: Module> Packer<'a, M> {
    pub fn new(job: &'a Job<'a>, model: &'a M) -> Self {
        let parameters = parameters::list(model);
        apply_running_updates(model);
        let packer = Self {
            job,
            model,
            slots: job.reducer.policy.slots(&parameters),
            parameters,
            ids: HashMap::new(),
            left_out: OnceCell::new(),
        };
        packer.under_ids((0..).map(|position| job.run.wrapping_add(position)))
    }

    pub fn under_ids(mut self, ids: impl Iterator<Item = u64>) -> Self {
        let own = self.parameters.iter().map(|parameter| parameter.id.val());
        self.ids = own.zip(ids).collect();
        self
    }

    /// A run that has blown up must not replace its last good checkpoint.
    pub fn refuse_overflow(&self, root: &Path) -> Result<()> {
        let all = vec![true; self.parameters.len()];
        let weights = parameters::read(self.model, &self.parameters, &all)?;
        // What is not trained may be infinite on purpose, as a mask is.
        let is_spoilt = |(index, largest): (usize, Option<f64>)| {
            let largest = largest.unwrap_or(0.0);
            largest.is_nan() || largest.is_infinite() && self.job.updated.get(index) == Some(&true)
        };
        let Some(index) = largest(&weights)?
            .into_iter()
            .enumerate()
            .position(is_spoilt)
        else {
            return Ok(());
        };
        let reason = format!(
            "the weights of `{}` are not finite",
            self.parameters[index].path
        );
        Err(Error::checkpoint(root, reason))
    }

    /// It lists no files yet.
    pub fn manifest(&self, progress: &impl Serialize, root: &Path) -> Result<Manifest> {
        let (job, policy) = (self.job, &self.job.reducer.policy);
        let Counts {
            steps,
            skipped_steps,
            non_finite_run,
        } = job.reducer.counts;
        Ok(Manifest {
            written_by: format!("burn-compress {}", env!("CARGO_PKG_VERSION")),
            run: job.run,
            ranks: policy.ranks,
            steps,
            skipped_steps,
            non_finite_run,
            warmup_steps: policy.exchanges,
            compression: policy.compression,
            chosen_compression: policy.chosen,
            method: job.method,
            moments_age: job.state.age,
            progress: to_cbor(progress).map_err(at(root))?,
            files: Default::default(),
        })
    }

    /// What is the same on all ranks.
    pub fn shared(&self) -> Result<Vec<File>> {
        let Job {
            reducer, worker, ..
        } = self.job;
        let mut files = Vec::from_iter(self.weights(MODEL.into(), |_| true)?);
        if !self.job.steps_alone {
            files.push(self.optimizer(OPTIMIZER.into())?);
        }
        for (name, arrays) in arrays::by_file(&self.job.state) {
            let stored = arrays::download(&arrays, &self.parameters, &self.slots, &reducer.policy)?;
            files.push(File::cbor(name, stored));
        }
        let stored = Factors::download(reducer.factors(worker)?, &self.parameters)?;
        files.extend(stored.map(|stored| File::cbor(factors::NAME, stored)));
        if self.job.base.is_some() {
            files.push(File::cbor(base::NAME, self.left_out()?.clone()));
        }
        self.add_extras(None, &mut files)?;
        Ok(files)
    }

    /// What is this rank's alone, named for `rank`, with the model's tensors at the positions that `differ`.
    pub fn own(&self, rank: usize, differs: impl Fn(usize) -> bool) -> Result<Vec<File>> {
        let Job {
            reducer, worker, ..
        } = self.job;
        let mut files = vec![File::cbor(residuals_of(rank), reducer.residuals(worker)?)];
        files.extend(self.weights(model_of(rank), differs)?);
        if let Some(own) = &self.job.state.drift {
            let stored =
                StoredDrift::download(own, &self.parameters, &self.slots, &reducer.policy)?;
            files.push(File::cbor(drift::name_of(rank), stored));
        }
        if self.job.steps_alone {
            files.push(self.optimizer(optimizer_of(rank))?);
        }
        if let Some(key) = self.job.seed {
            let version = Version;
            files.push(File::cbor(seed::name_of(rank), StoredSeed { version, key }));
        }
        self.add_extras(Some(rank), &mut files)?;
        Ok(files)
    }

    fn add_extras(&self, rank: Option<usize>, files: &mut Vec<File>) -> Result<()> {
        for (name, extra) in self.job.extras {
            extra.pack(ExtraWriter { name, rank, files })?;
        }
        Ok(())
    }

    fn left_out(&self) -> Result<&Base> {
        if let Some(known) = self.left_out.get() {
            return Ok(known);
        }
        let left = self
            .job
            .base
            .map(|base| base.left_in(self.model))
            .transpose()?;
        Ok(self.left_out.get_or_init(|| left.unwrap_or_default()))
    }

    fn weights(&self, name: String, wanted: impl Fn(usize) -> bool) -> Result<Option<File>> {
        let left_out = &self.left_out()?.checksums;
        let wanted = |position, path: &str| wanted(position) && !left_out.contains_key(path);
        let tensors = weights::copy(self.model, wanted, &self.ids)?;
        let is_needed = !tensors.is_empty();
        Ok(
            is_needed
                .then(|| File::new(name, || Ok(burn_pack::Writer::new(tensors).into_bytes()?))),
        )
    }

    fn optimizer(&self, name: String) -> Result<File> {
        inner::file(name, self.job.inner, &self.parameters, self.ids.clone())
    }
}
