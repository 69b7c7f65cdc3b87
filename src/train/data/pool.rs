//! The threads that load ahead. They last for the whole run, since a GPU keeps memory for each thread.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::{Builder, JoinHandle};

use burn::data::dataset::DatasetError;

use crate::comm::lock;
use crate::error::message_of;

type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Pool {
    jobs: Option<Sender<Job>>,
    threads: Vec<JoinHandle<()>>,
}

/// Turns a panic of the user's dataset or batcher into an error.
pub(super) fn guarded<T>(
    read: impl FnOnce() -> Result<T, DatasetError>,
) -> Result<T, DatasetError> {
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|panic| {
        let message = format!("loading has panicked: {}", message_of(&*panic));
        Err(DatasetError::new(io::Error::other(message)))
    })
}

impl Pool {
    pub fn start(threads: usize) -> io::Result<Self> {
        let (jobs, queue) = channel::<Job>();
        let queue = Arc::new(Mutex::new(queue));
        let spawn = |number| {
            let queue = Arc::clone(&queue);
            let work =
                move || std::iter::from_fn(|| lock(&queue).recv().ok()).for_each(|job| job());
            Builder::new().name(format!("loader-{number}")).spawn(work)
        };
        Ok(Self {
            threads: (0..threads).map(spawn).collect::<io::Result<_>>()?,
            jobs: Some(jobs),
        })
    }

    /// Runs `work` on one of the threads, or at once if there is none.
    pub fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Receiver<T> {
        let (reply, result) = channel();
        let job = move || drop(reply.send(work()));
        match self.jobs.as_ref().filter(|_| !self.threads.is_empty()) {
            Some(jobs) => drop(jobs.send(Box::new(job))),
            None => job(),
        }
        result
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.jobs = None;
        self.threads.drain(..).for_each(|one| drop(one.join()));
    }
}
