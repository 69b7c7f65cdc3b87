//! One rank's side of a save: copy, write on any thread, and hear how it went for the others.

use std::path::{Path, PathBuf};

use burn::module::Module;
use serde::Serialize;

use super::disk::{self, SHARED, Verdicts};
use super::key::Key;
use crate::checkpoint::draft::Draft;
use crate::checkpoint::file::File;
use crate::checkpoint::pack::Packer;
use crate::checkpoint::state::weights;
use crate::checkpoint::{Job, folder};
use crate::comm::Call;
use crate::{Error, Result, Worker};

/// A copy of what this rank has to write.
pub(crate) struct Save {
    root: PathBuf,
    key: Key,
    /// The one rank on this disk that has the shared files, and tidies up.
    is_keeper: bool,
    parts: Result<Vec<(Draft, Vec<File>)>>,
}

pub(crate) struct Written {
    root: PathBuf,
    key: Key,
    is_keeper: bool,
    result: Result<()>,
}

impl Save {
    /// Collective. The caller must have run `meet_to_save`.
    pub fn begin(
        job: &Job,
        root: &Path,
        model: &impl Module,
        progress: &impl Serialize,
    ) -> Result<Self> {
        let packer = job.worker.abort_on_error(Packer::new(job, model))?;
        let summary = check(job, &packer, root).and_then(|()| {
            let last = disk::keys_in(root).iter().map(|key| key.number).max();
            Ok((weights::checksums(model)?, last.unwrap_or(Key::RESCUE)))
        });
        let all = job.worker.all_gather(Call::Save, summary)?;
        let last = all.iter().map(|&(_, last)| last).max().unwrap_or_default();
        // Any rank may write the shared model, so each keeps all that any has of its own.
        let differs = |index| {
            all.iter()
                .any(|(own, _)| own.get(index) != all[0].0.get(index))
        };
        let key = Key::of(job, last.saturating_add(1));
        let rank = job.reducer.policy().rank;
        Ok(Self::copy(&packer, rank, (root, key), progress, || {
            packer.own(rank, differs)
        }))
    }

    fn copy<M: Module>(
        packer: &Packer<M>,
        rank: usize,
        (root, key): (&Path, Key),
        progress: &impl Serialize,
        own: impl FnOnce() -> Result<Vec<File>>,
    ) -> Self {
        let (checkpoint, mut is_keeper) = (key.folder_in(root), false);
        let copy = || {
            let (manifest, mut parts) = (packer.manifest(progress, root)?, Vec::new());
            if let Some(draft) = disk::claim(&checkpoint, &disk::part_of(rank), manifest.clone())? {
                parts.push((draft, own()?));
            }
            if let Some(draft) = disk::claim(&checkpoint, SHARED, manifest.clone())? {
                is_keeper = true;
                parts.push((draft, packer.shared()?));
            }
            Ok(parts)
        };
        Self {
            parts: copy(),
            root: root.into(),
            key,
            is_keeper,
        }
    }

    pub fn write(self) -> Written {
        let write = |(draft, files)| disk::write(draft, files);
        Written {
            result: self
                .parts
                .and_then(|parts| parts.into_iter().try_for_each(write)),
            root: self.root,
            key: self.key,
            is_keeper: self.is_keeper,
        }
    }
}

impl Written {
    /// For a save that the other ranks will not hear of.
    pub fn warn_of_failure(self) {
        if let Err(error) = self.result {
            log::warn!("a save in the background has failed: {error}");
        }
    }

    /// Collective. If every part is safe, all but the newest `keep` checkpoints go.
    pub fn confirm(self, keep: usize, verdicts: &Verdicts, worker: &Worker) -> Result<()> {
        let result = worker.all_ok(Call::Save, self.result);
        match result {
            _ if !self.is_keeper => {}
            Ok(()) => disk::confirm(self.key, &self.root, keep, verdicts),
            Err(Error::Checkpoint { .. }) => disk::delete(self.key, &self.root),
            // The parts may all be there.
            Err(_) => {}
        }
        result
    }
}

fn check<M: Module>(job: &Job, packer: &Packer<M>, root: &Path) -> Result<()> {
    packer.refuse_overflow(root)?;
    folder::refuse_other_run(root, job.run)?;
    disk::refuse_other_run(root, job.run)
}

/// Saves with no word to any other rank.
pub(crate) fn rescue(
    job: &Job,
    root: &Path,
    model: &impl Module,
    progress: &impl Serialize,
) -> Result<()> {
    let (packer, key) = (Packer::new(job, model)?, Key::of(job, Key::RESCUE));
    check(job, &packer, root)?;
    let rank = job.reducer.policy().rank;
    let own = || packer.own_uncompared(rank);
    let written = Save::copy(&packer, rank, (root, key), progress, own).write();
    written.result?;
    if written.is_keeper {
        disk::delete_rescues_before(root, key.run, key.steps);
    }
    Ok(())
}
