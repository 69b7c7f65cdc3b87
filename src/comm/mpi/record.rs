//! A rank's side of the `scripts`. It says in a file how it ended, since a launcher's exit
//! status cannot be trusted. And it takes SIGHUP for the news that the launcher is ending the job.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, process, thread};

use super::mpi_lock::HAS_HUNG_UP;
use crate::{Error, Result};

/// Names a folder, in which each rank has a file called `HOST.PROCESS_ID`.
const VARIABLE: &str = "BURN_COMPRESS_RECORD";

/// The seconds for which a broken rank stays. Slurm kills all others when one leaves MPI without a
/// word, and they may still be saving.
const GRACE: &str = "BURN_COMPRESS_GRACE";

pub(super) struct Record {
    path: Option<PathBuf>,
    grace: Duration,
}

impl Record {
    /// MPI must be running.
    pub fn begin() -> Result<Self> {
        let path = |folder| {
            let host = mpi::environment::processor_name().unwrap_or_default();
            PathBuf::from(folder).join(format!("{host}.{}", process::id()))
        };
        let seconds = env::var(GRACE).map_or(Ok(0), |text| text.trim().parse());
        let refuse = |error| Error::launch(format!("{GRACE} must be whole seconds: {error}"));
        let record = Self {
            path: env::var_os(VARIABLE).map(path),
            grace: Duration::from_secs(seconds.map_err(refuse)?),
        };
        #[cfg(unix)]
        if record.path.is_some() {
            signal_hook::flag::register(signal_hook::consts::SIGHUP, HAS_HUNG_UP.clone())
                .map_err(|error| Error::launch(format!("cannot listen for SIGHUP: {error}")))?;
        }
        record.write("running").map(|()| record)
    }

    pub fn end<T>(self, result: &Result<T>, is_stopping: bool) -> Result<()> {
        match result {
            Ok(_) if is_stopping => self.write("stopped"),
            Ok(_) => self.write("finished"),
            Err(error) => {
                let written = self.write(&format!("broken: {error}"));
                thread::sleep(self.grace);
                written
            }
        }
    }

    fn write(&self, state: &str) -> Result<()> {
        let Some(path) = &self.path else {
            return Ok(());
        };
        let made = path.parent().map_or(Ok(()), fs::create_dir_all);
        made.and_then(|()| fs::write(path, format!("{state}\n")))
            .map_err(|error| Error::launch(format!("cannot write {}: {error}", path.display())))
    }
}
