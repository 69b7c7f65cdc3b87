//! Brings all ranks to the state of the one that has come furthest, with no disk.

use std::collections::BTreeMap;
use std::path::Path;

use burn::module::Module;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Job;
use super::load::Snapshot;
use super::manifest::Fingerprint;
use super::pack::{Content, File, Packer};
use super::source::{Location, Source};
use crate::Result;
use crate::collective::Policy;
use crate::comm::{Call, Membership, odd_one_out};

/// Takes the place of a folder in errors.
const HOME: &str = "in memory";

/// Ranks that have met, and know how far each has come.
pub(crate) struct Handover {
    pub membership: Membership,
    /// The ranks that have come furthest. Only their own files fit the shared ones.
    leaders: Vec<usize>,
}

impl Handover {
    /// Collective.
    pub fn meet(job: &Job) -> Result<Self> {
        let reducer = job.reducer;
        let position = (
            reducer.counts.steps,
            reducer.policy.exchanges,
            job.is_adrift,
        );
        let (all, membership) = job
            .worker
            .introduce(Call::Recover, Ok((reducer.id, position)))?;
        odd_one_out(
            &all,
            |(optimizer, _)| *optimizer,
            |odd, usual| {
                format!("it is recovering optimizer {odd}, not {usual}, in order of creation")
            },
        )?;
        let furthest = all.iter().max();
        let leaders = (0..all.len()).filter(|&rank| all.get(rank) == furthest);
        Ok(Self {
            membership,
            leaders: leaders.collect(),
        })
    }

    /// Collective. `policy` is for the ranks that have met, and `job` may be for those before.
    pub fn run<M: Module, P: Serialize + DeserializeOwned>(
        &self,
        job: &Job,
        policy: &Policy,
        model: &M,
        progress: &P,
    ) -> Result<Snapshot<M, P>> {
        let (worker, home, packer) = (&job.worker, Path::new(HOME), Packer::new(job, model));
        let mut contents = BTreeMap::<_, Content>::new();
        let mut pack = || {
            let mut files = Vec::<File>::new();
            if self.leaders[0] == worker.rank() {
                files.extend(packer.shared()?);
            }
            if self.leaders.contains(&worker.rank()) {
                files.extend(packer.own(worker.rank(), |_| job.is_adrift)?);
            }
            let mut manifest = packer.manifest(progress, home)?;
            for file in files {
                let (name, content) = (file.name.clone(), file.encode(home)?);
                manifest
                    .files
                    .insert(name.clone(), Fingerprint::of(&content));
                contents.insert(home.join(name), content);
            }
            manifest.ranks = worker.size();
            Ok(manifest)
        };
        let manifests = worker.all_gather(Call::Recover, pack())?;
        let list = |(rank, manifest)| Location::list(manifest, home, rank);
        let source = Source {
            manifest: manifests[self.leaders[0]].clone(),
            home: home.into(),
            files: manifests.iter().enumerate().flat_map(list).collect(),
            parts: self.leaders.clone(),
            read: Box::new(|file| Ok(contents[&file.path].to_vec())),
            worker,
        };
        source.into_snapshot(job, policy, model)
    }
}
