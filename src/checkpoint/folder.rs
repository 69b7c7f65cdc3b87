//! Checkpoints on disk. Each is a numbered folder, which gets its name only once it is whole.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::draft::Draft;
use super::file::at;
use super::manifest::{self, Fingerprint, Manifest};
use super::mark::Mark;
use super::reader::Location;
use crate::{Error, Result};

const PREFIX: &str = "burn-compress-";
const DRAFT: &str = "burn-compress-partial";
const LOCK: &str = "burn-compress.lock";

pub(super) fn path_of(root: &Path, number: u64) -> PathBuf {
    root.join(format!("{PREFIX}{number:06}"))
}

/// The numbers of the checkpoints in `root`, in rising order.
pub(super) fn list(root: &Path) -> Result<Vec<u64>> {
    let entries = match fs::read_dir(root) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(at(root))?,
    };
    if read_manifest(root).is_ok() {
        return Err(Error::checkpoint(
            root,
            "this is one checkpoint; give the folder that holds it",
        ));
    }
    let mut numbers = Vec::new();
    for entry in entries {
        let name = entry.map_err(at(root))?.file_name();
        let number = name
            .to_str()
            .and_then(|name| name.strip_prefix(PREFIX)?.parse().ok());
        numbers.extend(number.filter(|&number| path_of(root, number).ends_with(&name)));
    }
    numbers.sort_unstable();
    Ok(numbers)
}

pub(super) fn read_manifest(folder: &Path) -> Result<Manifest> {
    let path = folder.join(manifest::NAME);
    Manifest::from_bytes(&manifest::read(&path)?).map_err(at(&path))
}

/// The newest checkpoint in `root`, if it can be read.
pub(super) fn newest_in(root: &Path) -> Option<Mark> {
    let Manifest { run, steps, .. } =
        read_manifest(&path_of(root, list(root).ok()?.pop()?)).ok()?;
    Some(Mark { run, steps })
}

/// Reads a file that a manifest lists, and checks it.
pub(super) fn read(location: &Location) -> Result<Vec<u8>> {
    let (path, expected) = (&location.path, location.fingerprint);
    let refuse = |reason: String| Err(Error::checkpoint(path, reason));
    let len = fs::metadata(path).map_err(at(path))?.len();
    if len != expected.bytes {
        return refuse(format!(
            "it is damaged: it has {len} bytes, not {}",
            expected.bytes
        ));
    }
    let bytes = fs::read(path).map_err(at(path))?;
    if Fingerprint::of(&bytes) == expected {
        Ok(bytes)
    } else {
        refuse("it is damaged: its checksum is wrong".into())
    }
}

pub(super) fn of_another_run(path: &Path) -> Error {
    let reason = "it is of another run or optimizer; load it first, delete it, or save elsewhere";
    Error::checkpoint(path, reason)
}

/// Fails if the newest checkpoint of this kind in `root` is of another run.
pub(super) fn refuse_other_run(root: &Path, run: u64) -> Result<()> {
    match list(root)?.last().map(|&number| path_of(root, number)) {
        Some(newest) if read_manifest(&newest)?.run != run => Err(of_another_run(&newest)),
        _ => Ok(()),
    }
}

struct Lock(File);

/// Closing is not enough, since a process that another thread is starting has a copy of the file for a moment.
impl Drop for Lock {
    fn drop(&mut self) {
        drop(self.0.unlock());
    }
}

/// Keeps other jobs from changing the names in `root`. It is never held while this rank waits for
/// another, or a rank that the others have gone on without would keep them from saving.
fn lock(root: &Path) -> Result<Lock> {
    let path = root.join(LOCK);
    let lock = File::create(&path).map_err(at(&path))?;
    // Other errors are from file systems without locks, which must still work.
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        return Err(Error::checkpoint(
            root,
            "another job is saving into this folder",
        ));
    }
    Ok(Lock(lock))
}

/// Begins a checkpoint in `root`, for the ranks that have that `session`. It removes every other draft, so
/// only the latest save can end. Those are from a killed job, or from a rank that has been left behind.
pub(super) fn begin(root: &Path, manifest: Manifest, session: u64) -> Result<Draft> {
    list(root)?;
    fs::create_dir_all(root).map_err(at(root))?;
    let _lock = lock(root)?;
    refuse_other_run(root, manifest.run)?;
    for entry in fs::read_dir(root).map_err(at(root))?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(DRAFT) {
            fs::remove_dir_all(entry.path()).map_err(at(&entry.path()))?;
        }
    }
    let folder = root.join(format!("{DRAFT}-{session:016x}"));
    fs::create_dir(&folder).map_err(at(&folder))?;
    Ok(Draft { folder, manifest })
}

/// Makes `draft` the newest checkpoint in `root`, and only then deletes this run's older ones.
pub(super) fn commit(mut draft: Draft, root: &Path) -> Result<()> {
    let _lock = lock(root)?;
    refuse_other_run(root, draft.manifest.run)?;
    let older = list(root)?;
    draft.seal(&path_of(
        root,
        older.last().map_or(1, |last| last.saturating_add(1)),
    ))?;
    for path in older.into_iter().map(|number| path_of(root, number)) {
        // The folder takes the draft's name first, so that the next save finishes what a kill interrupts.
        let delete =
            || fs::rename(&path, &draft.folder).and_then(|()| fs::remove_dir_all(&draft.folder));
        if read_manifest(&path).is_ok_and(|older| older.run == draft.manifest.run)
            && let Err(error) = delete()
        {
            log::warn!(
                "cannot delete the old checkpoint {}: {error}",
                path.display()
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_of_the_file_does_not_keep_the_lock() {
        let root = tempfile::tempdir().unwrap();
        let first = super::lock(root.path()).unwrap();
        let _copy = first.0.try_clone().unwrap();
        assert!(super::lock(root.path()).is_err());
        drop(first);
        super::lock(root.path()).unwrap();
    }
}
