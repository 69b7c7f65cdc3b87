//! A folder of files that gets its name only once it is whole.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::file::{File, at};
use super::manifest::{self, Fingerprint, Manifest};
use crate::Result;

/// Unless it is sealed, dropping it removes the folder.
pub(super) struct Draft {
    pub folder: PathBuf,
    pub manifest: Manifest,
}

impl Draft {
    /// Writes a file through to the disk, and lists it in the manifest.
    pub fn write(&mut self, file: File) -> Result<()> {
        let (name, path) = (file.name.clone(), self.folder.join(&file.name));
        file.write_to(&path).map_err(at(&path))?;
        let finish = |file: fs::File| file.sync_all().and_then(|()| Fingerprint::read(file));
        let opened = fs::File::options().read(true).write(true).open(&path);
        self.manifest
            .files
            .insert(name, opened.and_then(finish).map_err(at(&path))?);
        Ok(())
    }

    /// Writes the manifest, and only then moves the folder to `path`.
    pub fn seal(&mut self, path: &Path) -> Result<()> {
        let manifest = self.manifest.to_bytes().map_err(at(&self.folder))?;
        self.write(File::new(manifest::NAME, || Ok(manifest)))?;
        sync_names(&self.folder).map_err(at(&self.folder))?;
        fs::rename(&self.folder, path).map_err(at(path))?;
        let parent = path.parent().expect("it is in a folder");
        sync_names(parent).map_err(at(parent))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // After the seal there is nothing here, and after a failure the next save tries again.
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// Makes a folder's entries survive a power cut, where the system can.
pub(super) fn sync_names(folder: &Path) -> io::Result<()> {
    if !cfg!(unix) {
        return Ok(());
    }
    match fs::File::open(folder)?.sync_all() {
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
