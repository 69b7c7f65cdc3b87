//! Open MPI 5's calls for going on after a process has died. They are looked up when the program
//! runs, so that one build works with any MPI.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::OnceLock;

use mpi::ffi::{MPI_Comm, MPI_Group};

pub(super) const REMEDY: &str = "going on without it takes Open MPI 5 and `mpirun --with-ft ulfm`";

#[derive(Clone, Copy)]
pub(super) struct Ulfm {
    pub revoke: unsafe extern "C" fn(MPI_Comm) -> c_int,
    pub shrink: unsafe extern "C" fn(MPI_Comm, *mut MPI_Comm) -> c_int,
    pub get_failed: unsafe extern "C" fn(MPI_Comm, *mut MPI_Group) -> c_int,
}

impl Ulfm {
    /// Finds the calls if the job was launched with ULFM. MPI must be running.
    pub fn find() -> Option<Self> {
        static FOUND: OnceLock<Option<Ulfm>> = OnceLock::new();
        *FOUND.get_or_init(Self::look_up)
    }

    /// MPICH has these calls too, and crashes in them. It lacks the flag.
    #[cfg(unix)]
    fn look_up() -> Option<Self> {
        let program = libloading::os::unix::Library::this();
        // SAFETY: the types are those of Open MPI's headers, and the library stays loaded.
        unsafe {
            let is_enabled = **program.get::<*const bool>(c"ompi_ftmpi_enabled").ok()?;
            is_enabled.then_some(Self {
                revoke: *program.get(c"MPIX_Comm_revoke").ok()?,
                shrink: *program.get(c"MPIX_Comm_shrink").ok()?,
                get_failed: *program.get(c"MPIX_Comm_get_failed").ok()?,
            })
        }
    }

    #[cfg(not(unix))]
    fn look_up() -> Option<Self> {
        None
    }
}
