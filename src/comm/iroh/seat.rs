//! A rank's place on its machine, as a file that it keeps locked while it lives.
//!
//! The first free seat gives a rank its local rank, so one that returns gets its old device. It also
//! shows that whoever sat there before is dead, which silence on a network never does.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::PathBuf;

use super::status::{Departure, Id};

/// So many earlier ranks are remembered.
const MOST_BEFORE: usize = 16;

pub(super) struct Seat {
    pub index: usize,
    /// It is the same for the ranks of one machine.
    pub host: u64,
    pub before: Vec<Departure>,
    file: File,
    path: PathBuf,
}

fn hash_of(parts: &[&[u8]]) -> u64 {
    let hash = blake3::hash(&parts.concat());
    u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

impl Seat {
    pub fn take(job: &[u8]) -> io::Result<Self> {
        // Many machines have one name, and containers share Linux's id of the boot.
        let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let host = hash_of(&[gethostname::gethostname().as_encoded_bytes(), &boot]);
        let name = hash_of(&[job, &host.to_le_bytes()]);
        for index in 0.. {
            let path = std::env::temp_dir().join(format!("burn-compress-{name:016x}-{index}"));
            let mut file = File::options()
                .read(true)
                .append(true)
                .create(true)
                .open(&path)?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => continue,
                Err(TryLockError::Error(error)) => return Err(error),
            }
            let mut votes = Vec::new();
            file.read_to_end(&mut votes)?;
            let before = departures(&votes);
            return Ok(Self {
                index,
                host,
                before,
                file,
                path,
            });
        }
        unreachable!("some seat is free")
    }

    /// It comes before any other rank hears of the vote.
    pub fn note_vote(&mut self, id: Id, number: u64) -> io::Result<()> {
        self.file
            .write_all(&[id, number].map(u64::to_le_bytes).concat())
    }
}

/// The last vote of each of the latest ranks.
pub(super) fn departures(votes: &[u8]) -> Vec<Departure> {
    let mut before = Vec::<Departure>::new();
    for vote in votes.as_chunks().0.as_chunks::<2>().0.iter().rev() {
        let [id, last_vote] = vote.map(u64::from_le_bytes);
        if before.len() < MOST_BEFORE && before.iter().all(|one| one.id != id) {
            let reason = "its process has ended".into();
            before.push(Departure {
                id,
                last_vote,
                reason,
            });
        }
    }
    before
}

impl Drop for Seat {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.path));
    }
}
