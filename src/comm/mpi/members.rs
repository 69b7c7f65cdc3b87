//! Asks MPI about a communicator's ranks: which share this machine, which have died, and which are left.
//!
//! As in `channel.rs`, each call holds an [`MpiGuard`], and each pointer is to a live local.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::time::Duration;

use mpi::ffi::{self, MPI_Comm, MPI_Group};

use super::channel::{Channel, check};
use super::mpi_lock::MpiGuard;
use super::ulfm::Ulfm;
use crate::CommError;

impl Channel {
    /// Collective. The ranks that can share memory with this one, itself included.
    pub fn neighbours(&self, timeout: Duration) -> Result<Vec<usize>, CommError> {
        // SAFETY: the handle is live, and the others are constants of the library.
        let split = |whole, part: &mut MPI_Comm| unsafe {
            let (kind, info) = (ffi::RSMPI_COMM_TYPE_SHARED, ffi::RSMPI_INFO_NULL);
            ffi::MPI_Comm_split_type(whole, kind, 0, info, part)
        };
        let (mut local, ranks) = self.derive(timeout, split)?;
        local.free();
        Ok(ranks)
    }

    /// All living ranks call this. Returns their new channel, and their ranks in this one.
    pub fn shrink(&self, ulfm: Ulfm, timeout: Duration) -> Result<(Self, Vec<usize>), CommError> {
        // SAFETY: the handle is live. Revoking it stops the ranks that still wait on it.
        self.derive(timeout, move |old, new| unsafe {
            (ulfm.revoke)(old);
            (ulfm.shrink)(old, new)
        })
    }

    /// The ranks that MPI knows to have died.
    pub fn dead(&self, ulfm: Ulfm) -> Result<Vec<usize>, CommError> {
        let guard = MpiGuard::hold()?;
        // SAFETY: the handle is live.
        self.ranks_of(&guard, |group| unsafe {
            (ulfm.get_failed)(self.raw, group)
        })
    }

    /// The channel that a blocking call makes of some of these ranks, and which those are.
    fn derive(
        &self,
        timeout: Duration,
        make: impl FnOnce(MPI_Comm, &mut MPI_Comm) -> c_int + Send + 'static,
    ) -> Result<(Self, Vec<usize>), CommError> {
        let copy = Self { raw: self.raw };
        let made = MpiGuard::hold()?.within(timeout, move || {
            // The closure captures the whole channel, since its bare handle may not cross threads.
            let whole = copy;
            let mut raw = whole.raw;
            check(make(whole.raw, &mut raw)).map(|()| Self { raw })
        })??;
        let guard = MpiGuard::hold()?;
        // SAFETY: the new handle is complete.
        let group = |group: &mut MPI_Group| unsafe { ffi::MPI_Comm_group(made.raw, group) };
        let ranks = self.ranks_of(&guard, group)?;
        Ok((made, ranks))
    }

    /// The ranks here of the members of the group that `make` gives.
    fn ranks_of(
        &self,
        _: &MpiGuard,
        make: impl FnOnce(&mut MPI_Group) -> c_int,
    ) -> Result<Vec<usize>, CommError> {
        // SAFETY: both groups are ours to free, and both lists have `count` entries.
        unsafe {
            let (mut part, mut whole, mut count) =
                (ffi::RSMPI_GROUP_NULL, ffi::RSMPI_GROUP_NULL, 0);
            check(make(&mut part))?;
            check(ffi::MPI_Group_size(part, &mut count))?;
            let (places, mut ranks) = (Vec::from_iter(0..count), vec![0; count as usize]);
            if count > 0 {
                check(ffi::MPI_Comm_group(self.raw, &mut whole))?;
                let (from, to) = (places.as_ptr(), ranks.as_mut_ptr());
                check(ffi::MPI_Group_translate_ranks(part, count, from, whole, to))?;
                ffi::MPI_Group_free(&mut whole);
                ffi::MPI_Group_free(&mut part);
            }
            Ok(ranks.into_iter().map(|rank| rank as usize).collect())
        }
    }
}
