//! What the ranks' disks have of each checkpoint between them.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::disk::{self, MARK, RANK, SHARED, SUPERSEDED, Verdicts};
use super::key::Key;
use crate::checkpoint::folder;
use crate::checkpoint::manifest::Manifest;
use crate::checkpoint::mark::Mark;
use crate::checkpoint::reader::{Location, StateReader, heir};
use crate::comm::Call;
use crate::{Error, Result, Worker};

/// What one rank sees of one checkpoint.
#[derive(Serialize, Deserialize)]
pub(in crate::checkpoint) struct Sighting {
    key: Key,
    is_marked: bool,
    is_superseded: bool,
    has_shared: bool,
    parts: Vec<usize>,
    /// Whether some part has been begun and not finished.
    is_cut_short: bool,
}

pub(in crate::checkpoint) fn look(root: &Path) -> Vec<Sighting> {
    let look_at = |key: Key| {
        let names: Vec<String> = disk::names_in(&key.folder_in(root)).collect();
        let rank = |name: &String| name.strip_prefix(RANK)?.parse().ok();
        Sighting {
            key,
            is_marked: names.iter().any(|name| name == MARK),
            is_superseded: names.iter().any(|name| name == SUPERSEDED),
            is_cut_short: names.iter().any(|name| name.ends_with(disk::PARTIAL)),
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
    is_superseded: bool,
    /// Whether it may be loaded without the parts of some ranks.
    is_excused: bool,
    is_cut_short: bool,
    shared: Vec<usize>,
    parts: BTreeMap<usize, Vec<usize>>,
}

impl Survey {
    /// From each rank's [`look`].
    pub fn newest_first(sightings: Vec<Vec<Sighting>>, may_lack_parts: bool) -> Vec<Self> {
        let mut surveys = BTreeMap::new();
        for (rank, sightings) in sightings.into_iter().enumerate() {
            for sighting in sightings {
                let survey = surveys.entry(sighting.key).or_insert(Self {
                    key: sighting.key,
                    is_marked: false,
                    is_superseded: false,
                    is_excused: sighting.key.number == Key::RESCUE,
                    is_cut_short: false,
                    shared: Vec::new(),
                    parts: BTreeMap::new(),
                });
                survey.is_marked |= sighting.is_marked;
                survey.is_superseded |= sighting.is_superseded;
                survey.is_cut_short |= sighting.is_cut_short;
                survey.shared.extend(sighting.has_shared.then_some(rank));
                for part in sighting.parts {
                    survey.parts.entry(part).or_default().push(rank);
                }
            }
        }
        let mut surveys: Vec<Self> = surveys.into_values().rev().collect();
        // A save in the background has no mark until the next. If no checkpoint has all its parts, a
        // disk is gone, and so a missing part is no sign of a save that was cut short.
        let is_a_disk_gone = surveys.iter().all(|survey| survey.missing_part().is_some());
        for survey in &mut surveys {
            survey.is_excused |= may_lack_parts && (survey.is_marked || is_a_disk_gone);
        }
        surveys
    }

    /// Whether it was saved after one that rank 0 has written at so many `steps`.
    pub fn is_later_than(&self, steps: u64) -> bool {
        self.key.steps > steps || self.key.steps == steps && !self.is_superseded
    }

    pub fn mark(&self) -> Mark {
        Mark {
            run: self.key.run,
            steps: self.key.steps,
        }
    }

    /// For a job with a checkpoint of `run`. A machine that joined it late may have kept one of an older job.
    pub fn refuse_other_run(&self, root: &Path, run: u64) -> Result<()> {
        if self.key.run == run || self.lacks().is_some() {
            return Ok(());
        }
        let reason = "it is of another run than the one that rank 0 has saved; on each machine, delete the \
                      one that you do not want";
        Err(Error::checkpoint(&self.key.folder_in(root), reason))
    }

    /// For a job that is about to start afresh. A save in the background has no mark until the next, but
    /// one that was cut short has left an unfinished part.
    pub fn refuse_lost_disk(&self, root: &Path) -> Result<()> {
        match self
            .lacks()
            .filter(|_| !self.is_cut_short && !self.parts.is_empty())
        {
            Some(name) => {
                let reason = "no rank's disk has it; use `with_lost_parts` to go on without it, or delete this \
                              checkpoint on each machine to start afresh";
                Err(Error::checkpoint(
                    &self.key.folder_in(root).join(name),
                    reason,
                ))
            }
            None => Ok(()),
        }
    }

    fn missing_part(&self) -> Option<usize> {
        (0..self.key.ranks.max(1)).find(|rank| !self.parts.contains_key(rank))
    }

    /// The part that keeps it from being loaded, if any.
    fn lacks(&self) -> Option<String> {
        let missing = self
            .missing_part()
            .filter(|_| !self.is_excused || self.parts.is_empty());
        missing
            .map(disk::part_of)
            .or(self.shared.is_empty().then(|| SHARED.into()))
    }

    /// Collective. What `read` makes of it, or `None` if its save never came to an end.
    pub fn load<T>(
        &self,
        root: &Path,
        worker: &Worker,
        verdicts: &mut Verdicts,
        read: impl Fn(StateReader) -> Result<T>,
    ) -> Result<Option<T>> {
        let from = |holder| self.open(root, holder, worker)?.map(&read).transpose();
        let [first, last] = [self.shared.first(), self.shared.last()];
        let loaded = match from(first) {
            // The last rank may have another disk, with a sound copy of the shared files.
            Err(fault @ Error::Checkpoint { .. }) if first != last => match from(last) {
                Err(Error::Checkpoint { .. }) => Err(fault),
                other => other,
            },
            other => other,
        };
        if matches!(loaded, Ok(Some(_)) | Err(Error::Checkpoint { .. })) {
            verdicts.0.insert(self.key, loaded.is_ok());
        }
        loaded
    }

    fn open<'a>(
        &self,
        root: &Path,
        holder_of_shared: Option<&usize>,
        worker: &'a Worker,
    ) -> Result<Option<StateReader<'a>>> {
        let checkpoint = self.key.folder_in(root);
        if let Some(path) = self.lacks().map(|name| checkpoint.join(name)) {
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
        folders.extend(holder_of_shared.map(|&holder| (checkpoint.join(SHARED), holder)));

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
        Ok(Some(StateReader {
            manifest: Manifest {
                ranks: self.key.ranks,
                ..manifest
            },
            home: folders.swap_remove(0).0,
            files,
            parts: self.parts.keys().copied().collect(),
            read: Box::new(folder::read),
            worker,
        }))
    }
}
