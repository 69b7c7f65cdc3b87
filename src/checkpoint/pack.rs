//! Turns one rank's state into files. It copies at once, and leaves the encoding to whoever writes.

use std::collections::HashMap;
use std::path::Path;

use burn::module::Module;
use serde::Serialize;

use super::file::{File, at, to_cbor};
use super::job::extra_prefix;
use super::manifest::Manifest;
use super::state::inner::{self, OPTIMIZER, optimizer_of};
use super::state::weights::{self, MODEL, model_of};
use super::state::{Layout, Stateful, adapters, share};
use super::{Job, StateWriter};
use crate::compat::apply_running_updates;
use crate::model::parameters;
use crate::model::tensors::for_each;
use crate::ops::scan::largest;
use crate::{Error, Result};

pub(super) struct Packer<'a, M> {
    job: &'a Job<'a>,
    model: &'a M,
    pub layout: Layout<'a>,
    /// From each parameter's id to the one that it is stored under, which all ranks must share.
    ids: HashMap<u64, u64>,
}

impl<'a, M: Module> Packer<'a, M> {
    /// It fails only with the device.
    pub fn new(job: &'a Job<'a>, model: &'a M) -> Result<Self> {
        let (parameters, policy) = (parameters::list(model), job.reducer.policy().clone());
        apply_running_updates(model);
        let layout = Layout {
            slots: policy.slots(&parameters),
            parameters,
            policy,
            worker: &job.worker,
            has_delay: false,
            left_out: job.features.base.left_in(model)?,
        };
        let packer = Self {
            job,
            model,
            layout,
            ids: HashMap::new(),
        };
        Ok(packer.under_ids((0..).map(|position| job.run.wrapping_add(position))))
    }

    pub fn under_ids(mut self, ids: impl Iterator<Item = u64>) -> Self {
        let own = self
            .layout
            .parameters
            .iter()
            .map(|parameter| parameter.id.val());
        self.ids = own.zip(ids).collect();
        self
    }

    /// A run that has blown up must not replace its last good checkpoint.
    pub fn refuse_overflow(&self, root: &Path) -> Result<()> {
        let all = vec![true; self.layout.parameters.len()];
        let weights = parameters::read(self.model, &self.layout.parameters, &all)?;
        // What is not trained may be infinite on purpose, as a mask is.
        let is_spoilt = |(index, largest): (usize, Option<f64>)| {
            let largest = largest.unwrap_or(0.0);
            largest.is_nan()
                || largest.is_infinite()
                    && self.job.features.check.updated().get(index) == Some(&true)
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
            self.layout.parameters[index].path
        );
        Err(Error::checkpoint(root, reason))
    }

    /// The manifest lists no files yet.
    pub fn manifest(&self, progress: &impl Serialize, root: &Path) -> Result<Manifest> {
        let (job, policy, counts) = (self.job, &self.layout.policy, self.job.reducer.counts());
        Ok(Manifest {
            written_by: format!("burn-compress {}", env!("CARGO_PKG_VERSION")),
            run: job.run,
            ranks: policy.ranks,
            steps: counts.steps,
            skipped_steps: counts.skipped_steps,
            non_finite_run: counts.non_finite_run,
            warmup_steps: policy.exchanges,
            compression: policy.compression,
            chosen_compression: policy.chosen,
            method: job.features.settings.method,
            moments_age: job.state.age,
            progress: to_cbor(progress).map_err(at(root))?,
            files: Default::default(),
        })
    }

    /// The files that are the same on all ranks.
    pub fn shared(&self) -> Result<Vec<File>> {
        let optimizer =
            (!self.is_local() && !self.layout.policy.is_sharded).then(|| OPTIMIZER.into());
        let mut files = self.files(
            None,
            MODEL.into(),
            |_, path| !self.is_left_out(path),
            optimizer,
        )?;
        files.extend(adapters::file(self.model));
        Ok(files)
    }

    /// This rank's own files, named for `rank`, with the model's tensors at the positions that differ.
    pub fn own(&self, rank: usize, differs: impl Fn(usize) -> bool) -> Result<Vec<File>> {
        let optimizer = self.is_local().then(|| optimizer_of(rank));
        self.files(
            Some(rank),
            model_of(rank),
            |position, _| differs(position),
            optimizer,
        )
    }

    /// Like [`own`](Self::own), for ranks that have not compared their tensors.
    pub fn own_uncompared(&self, rank: usize) -> Result<Vec<File>> {
        let buffers =
            (self.job.features.buffers).may_differ(self.model, |path| self.is_left_out(path));
        let has_steps = for_each(self.model, |path, _| {
            self.job.has_local_steps && !self.is_left_out(&path)
        });
        self.own(rank, |position| {
            has_steps[position] || buffers.contains(&position)
        })
    }

    /// Under sharding, no other rank has this state, so it counts even if this rank `is_behind` by a step.
    pub fn share(&self, rank: usize, is_behind: bool) -> Result<Option<File>> {
        let file = || share::file(self.job, (rank, is_behind), &self.layout, self.ids.clone());
        self.layout.policy.is_sharded.then(file).transpose()
    }

    fn is_left_out(&self, path: &str) -> bool {
        self.layout
            .left_out
            .iter()
            .any(|left| left.contains_key(path))
    }

    fn is_local(&self) -> bool {
        self.job.features.settings.method.is_local()
    }

    fn files(
        &self,
        rank: Option<usize>,
        model: String,
        wanted: impl Fn(usize, &str) -> bool,
        optimizer: Option<String>,
    ) -> Result<Vec<File>> {
        let (job, layout) = (self.job, &self.layout);
        let mut files = Vec::from_iter(weights::file(model, self.model, wanted, &self.ids)?);
        if let Some(name) = optimizer {
            files.push(inner::file(
                name,
                job.inner,
                &layout.parameters,
                self.ids.clone(),
                |_| Ok(()),
            ));
        }
        if let Some(rank) = rank {
            files.extend(self.share(rank, false)?);
        }
        let mut writer = StateWriter {
            rank,
            extra: "",
            files,
        };
        job.state.save(&mut writer, layout)?;
        job.reducer.save(&mut writer, layout)?;
        job.features.save(&mut writer, layout)?;
        for (name, extra) in job.extras {
            let first = writer.files.len();
            writer.extra = name;
            extra.save(&mut writer)?;
            for file in &mut writer.files[first..] {
                file.name.insert_str(0, &extra_prefix(name));
            }
        }
        Ok(writer.files)
    }
}
