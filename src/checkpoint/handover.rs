//! Brings all ranks to the state of the one that has come furthest, with no disk.

use std::collections::BTreeMap;
use std::path::Path;

use burn::module::Module;
use burn::tensor::Tensor;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::file::File;
use super::manifest::Fingerprint;
use super::pack::Packer;
use super::reader::{Location, StateReader};
use super::unpack::unpack;
use super::{Job, Snapshot};
use crate::collective::Policy;
use crate::comm::{Call, Membership, odd_one_out};
use crate::{Error, Result, Worker};

/// Takes the place of a folder in errors.
const HOME: &str = "in memory";

/// Ranks that have met, and know how far each has come.
pub(crate) struct Handover {
    pub membership: Membership,
    /// The ranks that have come furthest. Only their own files fit the shared ones.
    furthest_ranks: Vec<usize>,
    /// Their count of steps.
    pub steps: u64,
    exchanges: u64,
    /// The ranks that came after the job had started.
    pub late_ranks: Vec<usize>,
}

impl Handover {
    /// Collective.
    pub fn meet(job: &Job) -> Result<Self> {
        let reducer = job.reducer;
        // Whatever state a newcomer has does not count.
        let position = (
            !job.worker.is_newcomer(),
            reducer.counts().steps,
            reducer.policy().exchanges,
            job.has_local_steps,
        );
        let own = ((reducer.id(), position), job.worker.came_late());
        let (all, membership) = job.worker.introduce(Call::Recover, Ok(own))?;
        let (all, came_late): (Vec<_>, Vec<bool>) = all.into_iter().unzip();
        odd_one_out(
            &all,
            |(optimizer, _)| *optimizer,
            |odd, usual| {
                format!("it is recovering optimizer {odd}, not {usual}, in order of creation")
            },
        )?;
        let Some(&furthest @ (_, (true, steps, exchanges, _))) = all.iter().max() else {
            return Err(Error::launch(
                "every rank that had the job's state is gone; start it again from its checkpoint",
            ));
        };
        Ok(Self {
            membership,
            steps,
            exchanges,
            furthest_ranks: (0..all.len())
                .filter(|&rank| all[rank] == furthest)
                .collect(),
            late_ranks: (0..all.len()).filter(|&rank| came_late[rank]).collect(),
        })
    }

    fn is_behind(&self, worker: &Worker) -> bool {
        !self.furthest_ranks.contains(&worker.rank())
    }

    /// Collective. `policy` is for the ranks that have met, and `job` may be for those before.
    pub fn run<M: Module, P: Serialize + DeserializeOwned>(
        &self,
        job: &Job,
        policy: &Policy,
        model: &M,
        progress: &P,
    ) -> Result<Snapshot<M, P>> {
        let (worker, home) = (&job.worker, Path::new(HOME));
        let (mut contents, mut unfiled) = (BTreeMap::<_, Vec<u8>>::new(), Vec::new());
        let mut pack = || {
            let (packer, mut files) = (Packer::new(job, model)?, Vec::<File>::new());
            if !self.is_behind(worker) {
                // Local steps make each rank's files its own, so there the first rank's count.
                if self.furthest_ranks[0] == worker.rank() || !job.has_local_steps {
                    files.extend(packer.shared()?);
                }
                files.extend(packer.own_uncompared(worker.rank())?);
            } else if !worker.is_newcomer() {
                files.extend(packer.share(worker.rank(), true)?);
                unfiled =
                    (job.reducer.store()).as_after(self.exchanges, job.reducer.policy(), worker)?;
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
        // The ranks that have a file already need not get it, and share the sending.
        let mut files = BTreeMap::<String, Location>::new();
        for (rank, manifest) in manifests.iter().enumerate() {
            for (name, own) in Location::list(manifest, home, rank) {
                let first = files.entry(name).or_insert_with(|| Location {
                    holders: Vec::new(),
                    ..own.clone()
                });
                first
                    .holders
                    .extend((first.fingerprint == own.fingerprint).then_some(rank));
            }
        }
        let reader = StateReader {
            manifest: manifests[self.furthest_ranks[0]].clone(),
            home: home.into(),
            files,
            parts: self.furthest_ranks.clone(),
            read: Box::new(|file| Ok(contents[&file.path].clone())),
            worker,
        };
        let mut snapshot = unpack(reader, job, policy, model, self.is_behind(worker))?;
        for (all, own) in snapshot.reducer.residuals.iter_mut().zip(unfiled) {
            for (all, own) in [
                (&mut all.sender, own.sender),
                (&mut all.velocity, own.velocity),
            ] {
                *all = all.take().into_iter().chain(own).reduce(Tensor::add);
            }
        }
        Ok(snapshot)
    }
}
