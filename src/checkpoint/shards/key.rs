//! The name of a checkpoint's folder, which every rank can work out alone.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::checkpoint::Job;

/// With the version of the layout.
const PREFIX: &str = "burn-compress-parts1-step-";

/// Later states compare as greater.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Key {
    pub steps: u64,
    exchanges: u64,
    /// Counts the saves into the folder. A rescue has none.
    pub number: u64,
    pub ranks: usize,
    pub run: u64,
    /// Keeps apart the parts of two jobs that have reached the same step.
    session: u32,
}

impl Key {
    pub const RESCUE: u64 = 0;

    pub fn of(job: &Job, number: u64) -> Self {
        Self {
            steps: job.reducer.counts().steps,
            exchanges: job.reducer.policy().exchanges,
            number,
            ranks: job.reducer.policy().ranks,
            run: job.run,
            session: job.reducer.membership().id as u32,
        }
    }

    pub fn parse(name: &str) -> Option<Self> {
        let mut fields = name.strip_prefix(PREFIX)?.split('-');
        let mut next = |radix| u64::from_str_radix(fields.next()?, radix).ok();
        let key = Self {
            steps: next(10)?,
            exchanges: next(10)?,
            number: next(10)?,
            ranks: next(10)? as usize,
            run: next(16)?,
            session: next(16)? as u32,
        };
        // A copy under a longer name is not ours to load or to delete.
        (key.to_string() == name).then_some(key)
    }

    pub fn folder_in(self, root: &Path) -> PathBuf {
        root.join(self.to_string())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            steps,
            exchanges,
            number,
            ranks,
            run,
            session,
        } = self;
        write!(
            f,
            "{PREFIX}{steps:09}-{exchanges}-{number}-{ranks}-{run:016x}-{session:08x}"
        )
    }
}
