//! Lets one thread at a time into MPI, so that `Threading::Serialized` is enough, and keeps MPI from
//! ending meanwhile. The user may drop the `Universe` on any thread.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, Once, PoisonError, mpsc};
use std::time::Duration;
use std::{ptr, thread};

use mpi::ffi::{self, MPI_Comm};

use crate::CommError;
use crate::comm::lock;

#[derive(Clone, Copy, PartialEq)]
enum MpiLock {
    Free,
    /// A thread is in a call that waits for other ranks.
    Taken,
    /// That call has missed its deadline.
    Stuck,
    Ending,
}

static MPI_LOCK: Mutex<MpiLock> = Mutex::new(MpiLock::Free);
static FREED: Condvar = Condvar::new();

/// Set once the launcher ends the job. MPI would end this process in its next call, so none follows.
pub(super) static HAS_HUNG_UP: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// While the guard lives, MPI runs for this thread alone. Taking a second guard would deadlock.
pub(super) struct MpiGuard(MutexGuard<'static, MpiLock>);

fn wait_for_lock() -> MutexGuard<'static, MpiLock> {
    let waited = FREED.wait_while(lock(&MPI_LOCK), |state| *state == MpiLock::Taken);
    waited.unwrap_or_else(PoisonError::into_inner)
}

impl MpiGuard {
    pub fn hold() -> Result<Self, CommError> {
        let state = wait_for_lock();
        if HAS_HUNG_UP.load(Ordering::Relaxed) {
            return Err(CommError::transport("the launcher is ending the job"));
        }
        if *state == MpiLock::Stuck {
            return Err(CommError::transport("MPI still waits for a lost rank"));
        }
        if *state == MpiLock::Ending || !mpi::is_initialized() || mpi::is_finalized() {
            return Err(CommError::transport(
                "MPI is not running; keep its `Universe` for as long as the worker",
            ));
        }
        Ok(Self(state))
    }

    /// Gives a deadline to a collective call that has none. After it, MPI is of no more use.
    pub fn within<T: Send + 'static>(
        mut self,
        timeout: Duration,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, CommError> {
        let (sender, receiver) = mpsc::channel();
        let thread = thread::Builder::new().spawn(move || drop(sender.send(call())));
        thread.map_err(CommError::transport)?;
        *self.0 = MpiLock::Taken;
        drop(self);
        let result = receiver.recv_timeout(timeout);
        *lock(&MPI_LOCK) = if result.is_ok() {
            MpiLock::Free
        } else {
            MpiLock::Stuck
        };
        FREED.notify_all();
        result.map_err(|_| not_joined(timeout))
    }

    /// Makes `MPI_Finalize` wait for the holders. Its first act is to delete the attributes of
    /// `MPI_COMM_SELF`.
    pub fn watch_for_end(&self) {
        extern "C" fn on_end(_: MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
            *wait_for_lock() = MpiLock::Ending;
            ffi::MPI_SUCCESS as c_int
        }
        extern "C" fn never_copy(
            _: MPI_Comm,
            _: c_int,
            _: *mut c_void,
            _: *mut c_void,
            _: *mut c_void,
            is_copied: *mut c_int,
        ) -> c_int {
            // SAFETY: MPI passes a flag for this function to set.
            unsafe { *is_copied = 0 };
            ffi::MPI_SUCCESS as c_int
        }
        static ONCE: Once = Once::new();
        // SAFETY: MPI is running, and the callbacks read neither of the null pointers.
        ONCE.call_once(|| unsafe {
            let mut key = 0;
            ffi::MPI_Comm_create_keyval(Some(never_copy), Some(on_end), &mut key, ptr::null_mut());
            ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, ptr::null_mut());
        });
    }
}

pub(super) fn not_joined(timeout: Duration) -> CommError {
    CommError::transport(format!("not every rank joined within {timeout:?}"))
}
