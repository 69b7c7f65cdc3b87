//! A thread that runs jobs in the order they came.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use super::{STACK_BYTES, lock};
use crate::{CommError, Result};

type Job = Box<dyn FnOnce() + Send>;

/// The queue's thread starts with the first job. Dropping the queue waits for the jobs that are left.
pub(crate) struct JobQueue {
    name: String,
    thread: Mutex<Option<(Sender<Job>, JoinHandle<()>)>>,
    /// Each unfinished job holds a clone.
    unfinished: Arc<()>,
}

/// The result of a job, once it has run. The lock makes its holders `Sync`.
#[derive(Debug)]
pub(crate) struct Pending<T>(Mutex<Receiver<thread::Result<T>>>);

impl JobQueue {
    pub fn new(name: String) -> Self {
        Self {
            name,
            thread: Mutex::new(None),
            unfinished: Arc::new(()),
        }
    }

    pub fn submit<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Pending<T>> {
        let mut thread = lock(&self.thread);
        let (jobs, _) = match &mut *thread {
            Some(running) => running,
            idle => idle.insert(self.spawn()?),
        };
        let ((sender, receiver), token) = (channel(), Arc::clone(&self.unfinished));
        let job = move || {
            let result = catch_unwind(AssertUnwindSafe(job));
            drop(token);
            // The caller may have dropped its `Pending`.
            let _ = sender.send(result);
        };
        jobs.send(Box::new(job)).map_err(CommError::transport)?;
        Ok(Pending(Mutex::new(receiver)))
    }

    /// Waits for every job submitted so far.
    pub fn wait_idle(&self) {
        if Arc::strong_count(&self.unfinished) > 1
            && let Ok(last) = self.submit(|| ())
        {
            last.wait();
        }
    }

    fn spawn(&self) -> Result<(Sender<Job>, JoinHandle<()>), CommError> {
        let (sender, jobs) = channel::<Job>();
        let builder = thread::Builder::new().name(self.name.clone());
        let thread = builder
            .stack_size(STACK_BYTES)
            .spawn(move || jobs.into_iter().for_each(|job| job()))
            .map_err(|error| CommError::transport(format!("cannot start a thread: {error}")))?;
        Ok((sender, thread))
    }
}

impl Drop for JobQueue {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = lock(&self.thread).take() {
            drop(jobs);
            // Jobs catch their own panics.
            let _ = thread.join();
        }
    }
}

impl<T> Pending<T> {
    /// Sleeps until the job is done. If it panicked, so does this.
    pub fn wait(self) -> T {
        self.join().unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Like [`wait`](Self::wait), and the job's panic is an error.
    pub fn join(self) -> thread::Result<T> {
        lock(&self.0).recv().expect("a queue runs all its jobs")
    }
}
