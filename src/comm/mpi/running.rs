//! Keeps MPI from ending during a call into it. The user may drop the `Universe` on any thread.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Once, PoisonError, RwLock, RwLockReadGuard};

use mpi::ffi::{self, MPI_Comm};

use crate::CommError;

static IS_ENDING: RwLock<bool> = RwLock::new(false);

/// MPI runs for as long as this lives. A thread that took a second one could deadlock.
pub(super) struct Running {
    _guard: RwLockReadGuard<'static, bool>,
}

impl Running {
    pub fn hold() -> Result<Self, CommError> {
        let is_ending = IS_ENDING.read().unwrap_or_else(PoisonError::into_inner);
        if *is_ending || !mpi::is_initialized() || mpi::is_finalized() {
            return Err(CommError::transport(
                "MPI is not running; keep its `Universe` for as long as the worker",
            ));
        }
        Ok(Self { _guard: is_ending })
    }

    /// Makes `MPI_Finalize` wait for the holders. Its first act is to delete the attributes of
    /// `MPI_COMM_SELF`.
    pub fn watch_for_end(&self) {
        extern "C" fn on_end(_: MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
            *IS_ENDING.write().unwrap_or_else(PoisonError::into_inner) = true;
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
