//! Runs a test again in other processes. There it finds a role, and plays that in place of testing.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, thread};

use tempfile::TempDir;

const ROLE: &str = "SUITE_ROLE";
const FOLDER: &str = "SUITE_FOLDER";
const DEADLINE: Duration = Duration::from_secs(300);

/// In a child, calls `$play` with the role and ends the test. Otherwise it gives a [`Cast`].
macro_rules! cast {
    ($play:expr) => {{
        fn here() {}
        if let Some(role) = $crate::process::Role::of_this_process() {
            return role.play($play);
        }
        $crate::process::Cast::new(std::any::type_name_of_val(&here))
    }};
}
pub(crate) use cast;

pub struct Role {
    pub name: String,
    /// Shared with the test and its other children.
    pub folder: PathBuf,
}

impl Role {
    pub fn of_this_process() -> Option<Self> {
        Some(Self {
            name: env::var(ROLE).ok()?,
            folder: env::var_os(FOLDER)?.into(),
        })
    }

    pub fn play(&self, play: impl FnOnce(&Self)) {
        play(self);
    }

    /// Leaves `text` for the test, whole or not at all.
    pub fn report(&self, subject: &str, text: impl ToString) {
        let draft = self
            .folder
            .join(format!("{subject}.{}", std::process::id()));
        fs::write(&draft, text.to_string()).unwrap();
        fs::rename(draft, self.folder.join(subject)).unwrap();
    }
}

pub struct Cast {
    test: &'static str,
    folder: TempDir,
}

impl Cast {
    pub fn new(inner_function: &'static str) -> Self {
        let (_, path) = inner_function.split_once("::").unwrap();
        Self {
            test: path.rsplit_once("::").unwrap().0,
            folder: TempDir::new().unwrap(),
        }
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// `prefix` is a command that runs the one after it, or nothing.
    pub fn start(&self, prefix: &[&str], role: &str) -> Running {
        let mut words: Vec<PathBuf> = prefix.iter().map(PathBuf::from).collect();
        words.push(env::current_exe().unwrap());
        let log = tempfile::NamedTempFile::new_in(self.folder())
            .unwrap()
            .keep()
            .unwrap()
            .1;
        let output = File::options().append(true).open(&log).unwrap();
        let child = Command::new(&words[0])
            .args(&words[1..])
            .args([self.test, "--exact", "--nocapture", "--include-ignored"])
            .env(ROLE, role)
            .env(FOLDER, self.folder())
            .stdout(output.try_clone().unwrap())
            .stderr(output)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {}: {error}", words[0].display()));
        Running { child, log }
    }

    #[track_caller]
    pub fn succeed(&self, prefix: &[&str], role: &str) {
        let (status, output) = self.start(prefix, role).finish();
        assert!(
            status.success() && output.contains("1 passed"),
            "{role}: {output}"
        );
    }

    /// Takes what a child has reported.
    pub fn take(&self, subject: &str) -> Option<String> {
        let path = self.folder().join(subject);
        let text = fs::read_to_string(&path).ok()?;
        fs::remove_file(path).unwrap();
        Some(text)
    }
}

pub struct Running {
    pub child: Child,
    log: PathBuf,
}

impl Running {
    /// Its status and all that it printed.
    pub fn finish(mut self) -> (ExitStatus, String) {
        let status = wait_for(|| self.child.try_wait().unwrap());
        (status, fs::read_to_string(&self.log).unwrap())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            // Not KILL, so that a launcher takes its ranks with it.
            signal("TERM", self.child.id());
        }
    }
}

pub fn wait_for<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < DEADLINE, "a child process hangs");
        thread::sleep(Duration::from_millis(5));
    }
}

pub fn signal(name: &str, process: u32) {
    let script = format!("kill -{name} {process}");
    Command::new("sh").args(["-c", &script]).status().unwrap();
}
