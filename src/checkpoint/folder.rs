//! Checkpoints on disk. Each is a numbered folder, which gets its name only once it is whole.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use super::manifest::{self, Fingerprint, Manifest};
use super::source::Location;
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
    Manifest::from_bytes(&fs::read(&path).map_err(at(&path))?).map_err(at(&path))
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

/// Writes a file through to the disk, and lists it in `manifest`.
pub(super) fn write(
    folder: &Path,
    name: &str,
    bytes: &[u8],
    manifest: &mut Manifest,
) -> Result<()> {
    let path = folder.join(name);
    let write = |mut file: File| file.write_all(bytes).and_then(|()| file.sync_all());
    File::create(&path).and_then(write).map_err(at(&path))?;
    manifest.files.insert(name.into(), Fingerprint::of(bytes));
    Ok(())
}

/// Writes the manifest, and only then gives the folder its name.
pub(super) fn seal(draft: &Path, manifest: &mut Manifest, path: &Path) -> Result<()> {
    write(
        draft,
        manifest::NAME,
        &manifest.to_bytes().map_err(at(draft))?,
        manifest,
    )?;
    sync_names(draft).map_err(at(draft))?;
    fs::rename(draft, path).map_err(at(path))?;
    let parent = path.parent().expect("it is in a folder");
    sync_names(parent).map_err(at(parent))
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

/// A checkpoint being written. Unless it is committed, it is removed.
pub(super) struct Draft {
    root: PathBuf,
    folder: PathBuf,
    manifest: Manifest,
    _lock: File,
}

impl Draft {
    pub fn begin(root: &Path, manifest: Manifest) -> Result<Self> {
        list(root)?;
        fs::create_dir_all(root).map_err(at(root))?;
        let path = root.join(LOCK);
        let lock = File::create(&path).map_err(at(&path))?;
        // Other errors are from file systems without locks, which must still work.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Error::checkpoint(
                root,
                "another job is saving into this folder",
            ));
        }
        refuse_other_run(root, manifest.run)?;
        let folder = root.join(DRAFT);
        if folder.exists() {
            // A killed job left it.
            fs::remove_dir_all(&folder).map_err(at(&folder))?;
        }
        fs::create_dir(&folder).map_err(at(&folder))?;
        Ok(Self {
            root: root.into(),
            folder,
            manifest,
            _lock: lock,
        })
    }

    pub fn write(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        write(&self.folder, name, bytes, &mut self.manifest)
    }

    /// Makes it the newest checkpoint, and only then deletes this run's older ones.
    pub fn commit(mut self) -> Result<()> {
        let older = list(&self.root)?;
        let number = older.last().map_or(1, |last| last.saturating_add(1));
        seal(
            &self.folder,
            &mut self.manifest,
            &path_of(&self.root, number),
        )?;

        for path in older.into_iter().map(|number| path_of(&self.root, number)) {
            // By way of the draft's name, so that the next save finishes what a kill interrupts.
            let delete =
                || fs::rename(&path, &self.folder).and_then(|()| fs::remove_dir_all(&self.folder));
            if read_manifest(&path).is_ok_and(|older| older.run == self.manifest.run)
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
}

impl Drop for Draft {
    fn drop(&mut self) {
        // After a commit there is nothing here, and after a failure the next save tries again.
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// Makes a folder's entries survive a power cut, where the system can.
pub(super) fn sync_names(folder: &Path) -> io::Result<()> {
    if !cfg!(unix) {
        return Ok(());
    }
    match File::open(folder)?.sync_all() {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::InvalidInput | ErrorKind::Unsupported
            ) =>
        {
            Ok(())
        }
        synced => synced,
    }
}

/// Puts `path` into an error.
pub(super) fn at<E: ToString>(path: &Path) -> impl FnOnce(E) -> Error {
    move |reason| Error::checkpoint(path, reason)
}
