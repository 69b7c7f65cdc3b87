//! A small file on each disk that has no copy of a checkpoint, which says that there is one.
//!
//! Without it, a job that has lost the machine of rank 0 would start afresh.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The file is empty. Its name goes on with the run and the steps, and this has the layout's version.
const PREFIX: &str = "burn-compress-mark1-";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Mark {
    pub run: u64,
    pub steps: u64,
}

impl Mark {
    fn name(self) -> String {
        format!("{PREFIX}{:016x}-step-{}", self.run, self.steps)
    }

    /// A folder that cannot be read has none.
    pub fn all_in(root: &Path) -> Vec<Self> {
        let parse = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let (run, steps) = name.strip_prefix(PREFIX)?.split_once("-step-")?;
            Some(Self {
                run: u64::from_str_radix(run, 16).ok()?,
                steps: steps.parse().ok()?,
            })
        };
        fs::read_dir(root)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(parse)
            .collect()
    }

    /// Replaces the run's marks in `root` with this one, or with none if the checkpoint itself is there.
    /// Only rank 0 needs a disk that it can write to, so a failure is no error.
    pub fn leave(self, root: &Path, has_checkpoint: bool) {
        if !has_checkpoint
            && fs::create_dir_all(root)
                .and_then(|()| fs::write(root.join(self.name()), ""))
                .is_err()
        {
            return;
        }
        for old in Self::all_in(root)
            .into_iter()
            .filter(|old| old.run == self.run && (has_checkpoint || *old != self))
        {
            drop(fs::remove_file(root.join(old.name())));
        }
    }
}

/// Fails if some rank's `marks` tell of a later checkpoint than the `newest` that any disk has.
pub(super) fn refuse_missing(marks: &[Vec<Mark>], newest: Option<Mark>, root: &Path) -> Result<()> {
    let is_later = |mark: &&Mark| {
        newest.is_none_or(|newest| newest.run == mark.run && newest.steps < mark.steps)
    };
    let later = marks
        .iter()
        .enumerate()
        .flat_map(|(rank, marks)| marks.iter().filter(is_later).map(move |mark| (rank, mark)));
    let Some((rank, mark)) = later.max_by_key(|(_, mark)| mark.steps) else {
        return Ok(());
    };
    let reason = format!(
        "rank {rank} took part in a save after step {}, which no rank has; copy that checkpoint to the machine \
         of rank 0, or delete this file on each machine to go on without it",
        mark.steps
    );
    Err(Error::checkpoint(&root.join(mark.name()), reason))
}
