//! What a rank needs to find its job and to be let in, and the text that carries it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use data_encoding::BASE32_NOPAD;
use iroh::{EndpointAddr, RelayUrl, SecretKey};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The digit is the version of the layout.
const PREFIX: &str = "BURNTICKET1";
const MOST_BYTES: u64 = 1 << 16;
/// A ticket names at most so many ranks beside the first.
const MOST_OTHERS: usize = 8;

/// It has no `Debug`, so that it cannot end up in a log.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Ticket {
    /// It signs each rank's own key, and is also the key of the first rank.
    pub key: SecretKey,
    pub relay: Option<RelayUrl>,
    /// The first rank's UDP port, which it takes again when it returns.
    pub port: u16,
    pub first: EndpointAddr,
    /// Where else the job has been seen.
    pub others: Vec<EndpointAddr>,
}

impl Ticket {
    pub fn new(key: SecretKey) -> Self {
        Self {
            first: EndpointAddr::new(key.public()),
            key,
            relay: None,
            port: 0,
            others: Vec::new(),
        }
    }

    pub fn to_text(&self) -> String {
        let mut bytes = postcard::to_allocvec(self).expect("plain data serializes");
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        format!("{PREFIX}-{}\n", BASE32_NOPAD.encode(&bytes)).to_lowercase()
    }

    /// Only letters and digits count, so line breaks, quotes and byte order marks do no harm.
    pub fn parse(text: &[u8]) -> Result<Self, &'static str> {
        let letters = text.iter().filter(|byte| byte.is_ascii_alphanumeric());
        let letters = Vec::from_iter(letters.map(u8::to_ascii_uppercase));
        let Some(body) = letters.strip_prefix(PREFIX.as_bytes()) else {
            return Err(
                match letters.starts_with(&PREFIX.as_bytes()[..PREFIX.len() - 1]) {
                    true => "it is of another release of burn-compress",
                    false => "it does not start with `burnticket`",
                },
            );
        };
        let open = || {
            let bytes = BASE32_NOPAD.decode(body).ok()?;
            let (content, checksum) = bytes.split_last_chunk()?;
            let is_whole = crc32fast::hash(content) == u32::from_le_bytes(*checksum);
            postcard::from_bytes::<Self>(content)
                .ok()
                .filter(|_| is_whole)
        };
        open().ok_or("it is cut short or has been changed; copy the whole of it again")
    }

    /// `None` if the file is missing or empty.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        // An error would show the path.
        if path
            .to_string_lossy()
            .to_uppercase()
            .contains(&format!("{PREFIX}-"))
        {
            return Err(Error::setting(
                "ticket",
                "it was given in place of its file's name; save it in a file, and name that",
            ));
        }
        let mut text = Vec::new();
        match File::open(path).and_then(|file| file.take(MOST_BYTES).read_to_end(&mut text)) {
            Ok(0) => Ok(None),
            Ok(_) => Self::parse(&text)
                .map(Some)
                .map_err(|reason| in_file(path, reason)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(in_file(path, error)),
        }
    }

    /// Replaces the file at once with one that only its owner can read.
    pub fn write(&self, path: &Path) -> Result<()> {
        let write = || {
            let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
            if path.exists() && !path.is_file() {
                return Err(io::Error::other("it is no ordinary file"));
            }
            let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
            draft.write_all(self.to_text().as_bytes())?;
            draft.persist(&path).map(drop).map_err(io::Error::from)
        };
        write().map_err(|error| in_file(path, format!("it cannot be written: {error}")))
    }

    /// Notes today's ranks in the file, so that it still leads to the job once the first rank is gone.
    pub fn refresh(&self, path: &Path, mut others: Vec<EndpointAddr>) -> Result<()> {
        let stored = path
            .is_file()
            .then(|| Self::read(path))
            .transpose()?
            .flatten();
        // The file may hold the ticket of a later job by now.
        let Some(stored) = stored.filter(|stored| stored.first.id == self.first.id) else {
            return Ok(());
        };
        others.retain(|other| other.id != self.first.id);
        others.truncate(MOST_OTHERS);
        Self { others, ..stored }.write(path)
    }
}

pub(super) fn in_file(path: &Path, reason: impl std::fmt::Display) -> Error {
    Error::setting("ticket", format!("in {}, {reason}", path.display()))
}
