//! The file that says what a checkpoint holds: magic, version, CBOR, and a CRC-32 of those three.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Seek};
use std::path::Path;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::file::{at, from_cbor, to_cbor};
use crate::{Compression, Method};

pub(super) const NAME: &str = "manifest";

const MAGIC: &[u8; 8] = b"BURNCOMP";
const VERSION: u32 = 1;
/// Only a large progress value makes a manifest longer.
const SHORT_BYTES: u64 = 1 << 20;
/// This limit keeps a loaded count from overflowing.
const MAX_COUNT: u64 = u64::MAX / 2;

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Manifest {
    /// The release of this crate, which tells that of Burn, whose field names the optimizer's file has.
    pub written_by: String,
    /// Random, and the same in all checkpoints of one run.
    pub run: u64,
    pub ranks: usize,
    pub steps: u64,
    pub skipped_steps: u64,
    pub non_finite_run: u64,
    pub warmup_steps: u64,
    #[serde(default)]
    pub method: Method,
    /// The steps that have gone into the moments, or the local steps since the replicas were equal.
    #[serde(default)]
    pub moments_age: u64,
    /// As configured.
    pub compression: Compression,
    /// What `set_compression` or `auto` had put in its place.
    pub chosen_compression: Option<Compression>,
    /// The caller's value, as CBOR.
    #[serde(with = "serde_bytes")]
    pub progress: Vec<u8>,
    pub files: BTreeMap<String, Fingerprint>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Fingerprint {
    pub bytes: u64,
    pub crc32: u32,
}

impl Fingerprint {
    pub fn read(file: File) -> std::io::Result<Self> {
        let (mut file, mut hasher, mut bytes) = (
            BufReader::with_capacity(1 << 20, file),
            crc32fast::Hasher::new(),
            0,
        );
        while let piece @ [_, ..] = file.fill_buf()? {
            let len = piece.len();
            hasher.update(piece);
            file.consume(len);
            bytes += len as u64;
        }
        Ok(Self {
            bytes,
            crc32: hasher.finalize(),
        })
    }

    pub fn of(bytes: &[u8]) -> Self {
        Self {
            bytes: bytes.len() as u64,
            crc32: crc32fast::hash(bytes),
        }
    }
}

/// The bytes of a manifest's file. A long one is refused unread if its CBOR ends long before it does.
pub(super) fn read(path: &Path) -> crate::Result<Vec<u8>> {
    let mut file = BufReader::new(File::open(path).map_err(at(path))?);
    let len = file.get_ref().metadata().map_err(at(path))?.len();
    if len > SHORT_BYTES {
        file.seek_relative(MAGIC.len() as i64 + 4)
            .map_err(at(path))?;
        let is_cbor = ciborium::from_reader::<IgnoredAny, _>(&mut file).is_ok();
        if !is_cbor || file.stream_position().map_err(at(path))? + 4 != len {
            return Err(at(path)(format!(
                "it is damaged: it cannot have {len} bytes"
            )));
        }
    }
    fs::read(path).map_err(at(path))
}

impl Manifest {
    pub fn to_bytes(&self) -> Result<Vec<u8>, String> {
        let mut bytes = [MAGIC.as_slice(), &VERSION.to_le_bytes(), &to_cbor(self)?].concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        Ok(bytes)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, String> {
        let split = || {
            let (covered, checksum) = bytes.split_last_chunk()?;
            let (version, body) = covered.strip_prefix(MAGIC)?.split_first_chunk()?;
            let is_intact = crc32fast::hash(covered) == u32::from_le_bytes(*checksum);
            Some((u32::from_le_bytes(*version), body, is_intact))
        };
        match split() {
            Some((VERSION, body, true)) => from_cbor(body).and_then(Self::checked),
            Some((version, _, true)) => Err(format!(
                "format version {version} is unknown; this release of burn-compress reads version {VERSION}"
            )),
            Some(_) => Err("it is damaged: its checksum is wrong".into()),
            None => Err("it is damaged, or not a manifest".into()),
        }
    }

    fn checked(self) -> Result<Self, String> {
        let counts = [
            self.steps,
            self.skipped_steps,
            self.non_finite_run,
            self.moments_age,
        ];
        if self.ranks == 0 {
            Err("it is of no ranks".into())
        } else if let Some(count) = counts.into_iter().find(|&count| count > MAX_COUNT) {
            Err(format!("no run has taken {count} steps"))
        } else {
            Ok(self)
        }
    }
}
