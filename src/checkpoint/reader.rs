//! A checkpoint's files, each of which some rank can read, and their way to the ranks that need them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use super::file::{at, from_cbor};
use super::manifest::{Fingerprint, Manifest};
use crate::comm::{Call, Receiver};
use crate::{BoxError, Error, Result, Worker};

#[derive(Clone)]
pub(super) struct Location {
    /// The ranks that can read it, in order.
    pub holders: Vec<usize>,
    pub path: PathBuf,
    pub fingerprint: Fingerprint,
}

impl Location {
    /// The files that `manifest` lists, with their names.
    pub fn list(
        manifest: &Manifest,
        folder: &Path,
        holder: usize,
    ) -> impl Iterator<Item = (String, Self)> {
        manifest.files.iter().map(move |(name, &fingerprint)| {
            let path = folder.join(name);
            (
                name.clone(),
                Self {
                    holders: vec![holder],
                    path,
                    fingerprint,
                },
            )
        })
    }
}

type Read<'a> = Box<dyn Fn(&Location) -> Result<Vec<u8>> + 'a>;

/// Every rank's reader lists the same files.
pub(super) struct StateReader<'a> {
    pub manifest: Manifest,
    /// The folder of that manifest.
    pub home: PathBuf,
    pub files: BTreeMap<String, Location>,
    /// The saved ranks whose own files are there, in rising order. There is at least one.
    pub parts: Vec<usize>,
    pub read: Read<'a>,
    pub worker: &'a Worker,
}

/// Which of `ranks` takes over the residuals of the part at `position`, that of rank `saved`.
pub(super) fn heir(position: usize, (saved, saved_ranks): (usize, usize), ranks: usize) -> usize {
    if saved_ranks == ranks {
        saved
    } else {
        position % ranks
    }
}

impl StateReader<'_> {
    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// Whether the ranks were saved between two exchanges, each with weights of its own.
    pub fn has_local_steps(&self) -> bool {
        self.manifest.method.is_local() && self.manifest.moments_age > 0
    }

    /// Whether each of today's ranks has the files that it saved itself.
    pub fn is_of_these_ranks(&self) -> bool {
        [self.manifest.ranks, self.parts.len()] == [self.worker.size(); 2]
    }

    /// The turns in which today's ranks take over the saved ones. A turn has each rank's saved rank, if any.
    pub fn inheritances(&self) -> Vec<Vec<Option<usize>>> {
        let ranks = self.worker.size();
        let turn = |parts: &[usize]| {
            let mut turn = vec![None; ranks];
            for (position, &saved) in parts.iter().enumerate() {
                turn[heir(position, (saved, self.manifest.ranks), ranks)] = Some(saved);
            }
            turn
        };
        self.parts.chunks(ranks).map(turn).collect()
    }

    /// Collective. Like [`fetch_own`](Self::fetch_own), for a file that a saved rank may lack.
    pub fn fetch_any<T, E: ToString>(
        &self,
        name_of: impl Fn(usize) -> Option<String>,
        parse: impl FnOnce(Vec<u8>) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let own = |rank| name_of(rank).filter(|name| self.has(name));
        match (0..self.worker.size()).any(|rank| own(rank).is_some()) {
            true => self.fetch_own(own, parse),
            false => Ok(None),
        }
    }

    /// The saved rank in whose place `rank` goes on.
    pub fn part_for(&self, rank: usize) -> usize {
        let is_own = self.manifest.ranks == self.worker.size() && self.parts.contains(&rank);
        if is_own {
            rank
        } else {
            self.parts[rank % self.parts.len()]
        }
    }

    fn locate(&self, name: &str) -> Result<&Location> {
        let unlisted = || Error::checkpoint(&self.home.join(name), "the manifest does not list it");
        self.files.get(name).ok_or_else(unlisted)
    }

    fn send(&self, file: &Location, receiver: Receiver) -> Result<Option<Vec<u8>>> {
        (self.worker).transfer_from(Call::Load, &file.holders, receiver, || (self.read)(file))
    }

    /// Collective. Every rank parses the file, and hears how that went on the others.
    pub fn fetch<T, E: ToString>(
        &self,
        name: &str,
        parse: impl FnOnce(Vec<u8>) -> Result<T, E>,
    ) -> Result<T> {
        let file = self.locate(name)?;
        let parsed = parse(self.send(file, Receiver::All)?.unwrap_or_default());
        self.worker
            .all_ok(Call::Load, parsed.map_err(at(&file.path)))
    }

    /// Collective. Like [`fetch`](Self::fetch) for a CBOR file, and `None` if there is no such file.
    pub fn shared_cbor<S: DeserializeOwned, T>(
        &self,
        name: &str,
        upload: impl FnOnce(S) -> Result<T>,
    ) -> Result<Option<T>> {
        let parse = |bytes: Vec<u8>| Ok::<_, BoxError>(upload(from_cbor(&bytes)?)?);
        self.has(name).then(|| self.fetch(name, parse)).transpose()
    }

    /// Collective. Each rank gets the file that `name_of` gives it, if any, and all parse at once.
    pub fn fetch_own<T, E: ToString>(
        &self,
        name_of: impl Fn(usize) -> Option<String>,
        parse: impl FnOnce(Vec<u8>) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let mut own = None;
        for (rank, name) in (0..self.worker.size()).filter_map(|rank| Some((rank, name_of(rank)?)))
        {
            let file = self.locate(&name)?;
            let sent = match file.holders.contains(&rank) {
                true => None,
                false => self.send(file, Receiver::Only(rank))?,
            };
            if rank == self.worker.rank() {
                own = Some((file, sent));
            }
        }
        let parsed = own.map(|(file, sent)| {
            let bytes = sent.map_or_else(|| (self.read)(file), Ok)?;
            parse(bytes).map_err(at(&file.path))
        });
        self.worker.all_ok(Call::Load, parsed.transpose())
    }
}
