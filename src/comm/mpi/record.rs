//! A rank's side of `scripts/keep-running.sh`. It says in a file how it ended, since a launcher's exit
//! status cannot be trusted. And it takes SIGHUP for the news that the launcher is ending the job.

use std::path::PathBuf;
use std::{env, fs, process};

use super::running::HAS_HUNG_UP;
use crate::{Error, Result};

/// Names a folder, in which each rank has a file called `HOST.PROCESS_ID`.
const VARIABLE: &str = "BURN_COMPRESS_RECORD";

pub(super) struct Record(Option<PathBuf>);

impl Record {
    /// MPI must be running.
    pub fn begin() -> Result<Self> {
        let path = |folder| {
            let host = mpi::environment::processor_name().unwrap_or_default();
            PathBuf::from(folder).join(format!("{host}.{}", process::id()))
        };
        let record = Self(env::var_os(VARIABLE).map(path));
        #[cfg(unix)]
        if record.0.is_some() {
            signal_hook::flag::register(signal_hook::consts::SIGHUP, HAS_HUNG_UP.clone())
                .map_err(|error| Error::launch(format!("cannot listen for SIGHUP: {error}")))?;
        }
        record.write("running").map(|()| record)
    }

    pub fn end<T>(self, result: &Result<T>, is_stopping: bool) -> Result<()> {
        match result {
            Ok(_) if is_stopping => self.write("stopped"),
            Ok(_) => self.write("finished"),
            Err(error) => self.write(&format!("broken: {error}")),
        }
    }

    fn write(&self, state: &str) -> Result<()> {
        let Some(path) = &self.0 else {
            return Ok(());
        };
        let made = path.parent().map_or(Ok(()), fs::create_dir_all);
        made.and_then(|()| fs::write(path, format!("{state}\n")))
            .map_err(|error| Error::launch(format!("cannot write {}: {error}", path.display())))
    }
}
