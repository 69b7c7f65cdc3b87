//! Checkpoints whose checksums are right. An input is a mode, a file's position, and that file.

use std::collections::BTreeMap;
use std::fs;
use std::sync::LazyLock;

use burn_compress::{BoxError, ThreadCommunicator, Worker, run_threads};
use ciborium::{Value, cbor};
use tempfile::TempDir;

use super::model::{MODES, model, optimizer, two_steps};
use super::{Target, to_cbor};

pub const TARGET: Target = Target {
    name: "checkpoint",
    seeds,
    check,
};

const NEWEST: &str = "burn-compress-000001";
const MANIFEST: &str = "manifest";
/// The magic and the version.
const MANIFEST_HEADER: usize = 12;

/// By name. The manifest is without its own checksum.
pub type Files = BTreeMap<String, Vec<u8>>;

/// For each mode.
pub static SAVED: LazyLock<Vec<Files>> = LazyLock::new(|| (0..MODES).map(save).collect());

fn save(mode: u8) -> Files {
    let root = TempDir::new().unwrap();
    run_threads(2, |worker| {
        let mut optimizer = optimizer(mode, &worker)?;
        let model = two_steps(&mut optimizer, model(), &worker)?;
        Ok(optimizer.save_checkpoint(&root, &model, &2)?)
    })
    .unwrap();
    let read = |entry: std::io::Result<fs::DirEntry>| {
        let entry = entry.unwrap();
        let name = entry.file_name().into_string().unwrap();
        let mut bytes = fs::read(entry.path()).unwrap();
        bytes.truncate(bytes.len() - if name == MANIFEST { 4 } else { 0 });
        (name, bytes)
    };
    let entries = fs::read_dir(root.path().join(NEWEST)).unwrap();
    entries.map(read).collect()
}

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    // The other modes differ only in their codec.
    for (mode, files) in (0..).zip(&*SAVED).skip(3) {
        for (position, file) in (0..).zip(files.values()) {
            seeds.push([&[mode, position], &file[..]].concat());
        }
    }
    seeds
}

fn check(bytes: &[u8]) -> bool {
    let &[mode @ ..MODES, position, ref file @ ..] = bytes else {
        return false;
    };
    let name = SAVED[mode as usize].keys().nth(position.into());
    name.is_some_and(|name| resume_with(mode, name, file).is_ok())
}

/// Puts `file` into the checkpoint, loads that on one worker, and trains on.
pub fn resume_with(mode: u8, name: &str, file: &[u8]) -> Result<(), BoxError> {
    let mut files = SAVED[mode as usize].clone();
    files.insert(name.into(), file.into());
    let manifest = files.get_mut(MANIFEST).unwrap();
    if name != MANIFEST {
        let fingerprint = cbor!({ "bytes" => file.len(), "crc32" => crc32fast::hash(file) });
        edit_manifest(manifest, &["files", name], fingerprint.unwrap());
    }
    manifest.extend(crc32fast::hash(manifest).to_le_bytes());

    let root = TempDir::new().unwrap();
    fs::create_dir(root.path().join(NEWEST)).unwrap();
    for (name, bytes) in files {
        fs::write(root.path().join(NEWEST).join(name), bytes).unwrap();
    }
    let worker = Worker::new(ThreadCommunicator::group(1)?.remove(0))?;
    let mut optimizer = optimizer(mode, &worker)?;
    let (model, _) = optimizer.load_checkpoint::<_, usize>(&root, model())?;
    // Only the wrapped optimizer knows which shapes its state may have, and Burn does not ask it.
    if !name.starts_with("optimizer") {
        let model = two_steps(&mut optimizer, model, &worker)?;
        optimizer.flush(0.01, model)?;
    }
    Ok(())
}

/// Sets the value that `keys` lead to.
pub fn edit_manifest(manifest: &mut Vec<u8>, keys: &[&str], new: Value) {
    let mut body: Value = ciborium::from_reader(&*manifest.split_off(MANIFEST_HEADER)).unwrap();
    let old = keys.iter().fold(&mut body, |value, &key| {
        let mut entries = value.as_map_mut().unwrap().iter_mut();
        &mut entries
            .find(|entry| entry.0.as_text() == Some(key))
            .unwrap()
            .1
    });
    *old = new;
    manifest.extend(to_cbor(&body));
}
