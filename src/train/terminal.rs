//! Keeps Burn's dashboard off the make-believe terminal that Open MPI gives a rank.
//!
//! That terminal has no keyboard, and the dashboard panics on it. Burn picks the dashboard if standard
//! output is a terminal, and setting a renderer here would replace the user's own.

use std::io::{IsTerminal, Write, stderr, stdout};
use std::os::fd::{AsFd, OwnedFd};

use rustix::stdio::dup2_stdout;

use crate::comm::is_launched;

/// While this guard lives, standard output goes where standard error does, which under a launcher is a pipe.
pub(super) struct StdoutRedirect(OwnedFd);

impl StdoutRedirect {
    pub fn if_needed() -> Option<Self> {
        if !is_launched() || !stdout().is_terminal() || stderr().is_terminal() {
            return None;
        }
        stdout().flush().ok()?;
        let terminal = stdout().as_fd().try_clone_to_owned().ok()?;
        dup2_stdout(stderr()).ok().map(|()| Self(terminal))
    }
}

impl Drop for StdoutRedirect {
    fn drop(&mut self) {
        // If this fails, the output still reaches the launcher.
        let _ = dup2_stdout(&self.0);
    }
}
