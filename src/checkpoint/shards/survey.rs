//! What the ranks' disks have of each checkpoint between them.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::disk::{self, MARK, RANK, SHARED};
use super::key::Key;
use crate::checkpoint::folder;
use crate::checkpoint::manifest::Manifest;
use crate::checkpoint::source::{Location, Source, heir};
use crate::comm::Call;
use crate::{Error, Result, Worker};

/// What one rank sees of one checkpoint.
#[derive(Serialize, Deserialize)]
pub(in crate::checkpoint) struct Sighting {
    key: Key,
    is_marked: bool,
    has_shared: bool,
    parts: Vec<usize>,
}

pub(in crate::checkpoint) fn look(root: &Path) -> Vec<Sighting> {
    let look_at = |key: Key| {
        let names: Vec<String> = disk::names_in(&key.folder_in(root)).collect();
        let rank = |name: &String| name.strip_prefix(RANK)?.parse().ok();
        Sighting {
            key,
            is_marked: names.iter().any(|name| name == MARK),
            has_shared: names.iter().any(|name| name == SHARED),
            parts: names
                .iter()
                .filter_map(rank)
                .filter(|&rank| rank < key.ranks)
                .collect(),
        }
    };
    disk::keys_in(root).into_iter().map(look_at).collect()
}

/// The ranks that see each part.
pub(in crate::checkpoint) struct Survey {
    key: Key,
    is_marked: bool,
    shared: Vec<usize>,
    parts: BTreeMap<usize, Vec<usize>>,
}

impl Survey {
    /// From each rank's [`look`].
    pub fn newest_first(sightings: Vec<Vec<Sighting>>) -> impl Iterator<Item = Self> {
        let mut surveys = BTreeMap::new();
        for (rank, sightings) in sightings.into_iter().enumerate() {
            for sighting in sightings {
                let survey = surveys.entry(sighting.key).or_insert(Self {
                    key: sighting.key,
                    is_marked: false,
                    shared: Vec::new(),
                    parts: BTreeMap::new(),
                });
                survey.is_marked |= sighting.is_marked;
                survey.shared.extend(sighting.has_shared.then_some(rank));
                for part in sighting.parts {
                    survey.parts.entry(part).or_default().push(rank);
                }
            }
        }
        surveys.into_values().rev()
    }

    pub fn steps(&self) -> u64 {
        self.key.steps
    }

    /// The part that keeps it from being loaded, if any.
    fn lacks(&self, may_lack_parts: bool) -> Option<String> {
        let is_excused = self.key.number == Key::RESCUE || may_lack_parts && self.is_marked;
        let missing = (0..self.key.ranks.max(1)).find(|rank| !self.parts.contains_key(rank));
        let missing = missing.filter(|_| !is_excused || self.parts.is_empty());
        missing
            .map(disk::part_of)
            .or(self.shared.is_empty().then(|| SHARED.into()))
    }

    /// Collective. `None` if its save never came to an end.
    pub fn open<'a>(
        self,
        root: &Path,
        may_lack_parts: bool,
        worker: &'a Worker,
    ) -> Result<Option<Source<'a>>> {
        let checkpoint = self.key.folder_in(root);
        if let Some(path) = self.lacks(may_lack_parts).map(|name| checkpoint.join(name)) {
            let lost = Error::checkpoint(&path, "no rank's disk has it");
            if self.is_marked {
                return Err(lost);
            }
            if worker.rank() == 0 {
                log::warn!("passing over a save that did not end: {lost}");
            }
            return Ok(None);
        }
        // A part is read by the rank that needs it, if that can.
        let holder = |(position, (&part, viewers)): (usize, (&usize, &Vec<usize>))| {
            let heir = heir(position, (part, self.key.ranks), worker.size());
            let holder = if viewers.contains(&heir) {
                heir
            } else {
                viewers[0]
            };
            (checkpoint.join(disk::part_of(part)), holder)
        };
        let mut folders: Vec<_> = self.parts.iter().enumerate().map(holder).collect();
        folders.push((checkpoint.join(SHARED), self.shared[0]));

        let own = folders
            .iter()
            .filter(|&&(_, holder)| holder == worker.rank());
        let own = own.map(|(path, _)| folder::read_manifest(path));
        let all: Vec<Vec<Manifest>> = worker.all_gather(Call::Load, own.collect())?;
        let mut all: Vec<_> = all.into_iter().map(Vec::into_iter).collect();
        let (mut first, mut files) = (None, BTreeMap::new());
        for (path, holder) in &folders {
            let too_few = || Error::bytes_from(*holder, "a manifest is missing");
            let manifest = all[*holder].next().ok_or_else(too_few)?;
            files.extend(Location::list(&manifest, path, *holder));
            first.get_or_insert(manifest);
        }
        let manifest = first.expect("there is a part");
        Ok(Some(Source {
            manifest: Manifest {
                ranks: self.key.ranks,
                ..manifest
            },
            home: folders.swap_remove(0).0,
            files,
            parts: self.parts.into_keys().collect(),
            read: Box::new(folder::read),
            worker,
        }))
    }
}
