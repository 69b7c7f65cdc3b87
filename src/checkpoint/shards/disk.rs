//! The parts on one disk. Each is a folder with a manifest, and gets its name only once it is whole.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use super::key::Key;
use crate::Result;
use crate::checkpoint::draft::{Draft, sync_names};
use crate::checkpoint::file::{File, at};
use crate::checkpoint::folder;
use crate::checkpoint::manifest::Manifest;

pub(super) const SHARED: &str = "shared";
pub(super) const RANK: &str = "rank-";
/// An empty file, which says that all ranks have reported their parts safe.
pub(super) const MARK: &str = "whole";
/// An empty file, which says that a save through rank 0 has followed at the same step.
pub(super) const SUPERSEDED: &str = "superseded";
pub(super) const PARTIAL: &str = ".partial";
const TRASH: &str = "burn-compress-deleted";

pub(super) fn part_of(rank: usize) -> String {
    format!("{RANK}{rank}")
}

/// A folder that cannot be read has nothing for us. Writing to it names the cause.
pub(super) fn names_in(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// In rising order.
pub(super) fn keys_in(root: &Path) -> Vec<Key> {
    let mut keys: Vec<Key> = names_in(root)
        .filter_map(|name| Key::parse(&name))
        .collect();
    keys.sort();
    keys
}

fn is_marked(key: Key, root: &Path) -> bool {
    key.folder_in(root).join(MARK).exists()
}

/// What a killed save has left is no checkpoint, and stands in nobody's way.
pub(in crate::checkpoint) fn refuse_other_run(root: &Path, run: u64) -> Result<()> {
    let is_rescue =
        |key: &Key| key.number == Key::RESCUE && key.folder_in(root).join(SHARED).exists();
    let counts = |key: &Key| key.run != run && (is_rescue(key) || is_marked(*key, root));
    match keys_in(root).into_iter().rfind(counts) {
        Some(key) => Err(folder::of_another_run(&key.folder_in(root))),
        None => Ok(()),
    }
}

/// After a save through rank 0. The names cannot tell which of two saves at one step came later.
pub(in crate::checkpoint) fn supersede(root: &Path, run: u64, steps: u64) -> Result<()> {
    delete_rescues_before(root, run, steps);
    let is_tied = |key: &Key| (key.run, key.steps) == (run, steps);
    for key in keys_in(root).into_iter().filter(is_tied) {
        let path = key.folder_in(root).join(SUPERSEDED);
        fs::write(&path, "").map_err(at(&path))?;
    }
    Ok(())
}

/// For a run that has a checkpoint at so many `steps`, so that rescues do not fill the disk.
pub(super) fn delete_rescues_before(root: &Path, run: u64, steps: u64) {
    let is_stale = |key: &Key| key.run == run && key.steps < steps && key.number == Key::RESCUE;
    for key in keys_in(root).into_iter().filter(is_stale) {
        // Another rank on this disk may be deleting it too.
        let _ = fs::remove_dir_all(key.folder_in(root));
    }
}

/// Begins the part `name` of a checkpoint. `None` if another rank on this disk has been first.
pub(super) fn claim(checkpoint: &Path, name: &str, manifest: Manifest) -> Result<Option<Draft>> {
    fs::create_dir_all(checkpoint).map_err(at(checkpoint))?;
    let folder = checkpoint.join(format!("{name}{PARTIAL}"));
    match fs::create_dir(&folder) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
        made => made.map_err(at(&folder))?,
    }
    Ok(Some(Draft { folder, manifest }).filter(|_| !checkpoint.join(name).exists()))
}

/// Fills a claimed part, and gives it its name.
pub(super) fn write(mut draft: Draft, files: Vec<File>) -> Result<()> {
    let path = draft.folder.with_extension("");
    for file in files {
        draft.write(file)?;
    }
    draft.seal(&path)?;
    // The checkpoint's own name must last too.
    let root = path.ancestors().nth(2).expect("it is in a checkpoint");
    sync_names(root).map_err(at(root))
}

/// For each checkpoint that a load has tried, whether it opened. That counts for more than its mark.
#[derive(Default)]
pub(crate) struct Verdicts(pub(super) BTreeMap<Key, bool>);

/// Marks `newest` as whole, and deletes what its run has before it, but for the last whole ones.
pub(super) fn confirm(newest: Key, root: &Path, keep: usize, verdicts: &Verdicts) {
    let mark = newest.folder_in(root).join(MARK);
    if let Err(error) = fs::write(&mark, "") {
        return log::warn!("cannot write {}: {error}", mark.display());
    }
    let mut kept = 0;
    for key in keys_in(root).into_iter().rev() {
        if key.run == newest.run && key <= newest {
            let verdict = verdicts.0.get(&key).copied();
            let is_kept = kept < keep && verdict.unwrap_or_else(|| is_marked(key, root));
            kept += usize::from(is_kept);
            if !is_kept {
                delete(key, root);
            }
        }
    }
}

/// The folder takes another name first, so that the next call finishes what a kill interrupts.
pub(super) fn delete(key: Key, root: &Path) {
    let (path, trash) = (key.folder_in(root), root.join(TRASH));
    let _ = fs::remove_dir_all(&trash);
    if let Err(error) = fs::rename(&path, &trash).and_then(|()| fs::remove_dir_all(&trash)) {
        log::warn!("cannot delete the checkpoint {}: {error}", path.display());
    }
}
