//! Non-blocking sends and receives that own their buffers.
//!
//! The `mpi` crate's requests must run to completion, and its calls ignore error codes. A rank
//! that has met its deadline can do neither, so this goes to the C interface.
//!
//! Every call here needs MPI to be running, with leave to call it from this thread. Each holds an
//! [`MpiGuard`] for the first, and `Channel::open` checks the second. Each pointer that is passed is
//! to a live local, unless a comment says more.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem;
use std::time::Duration;

use bytes::Bytes;
use mpi::Threading;
use mpi::ffi::{self, MPI_Comm, MPI_Request};

use super::backoff::Backoff;
use super::mpi_lock::{MpiGuard, not_joined};
use crate::CommError;

/// A private duplicate of a communicator, so that our messages and the user's never meet.
pub(super) struct Channel {
    pub raw: MPI_Comm,
}

/// A send or a receive under way.
pub(super) struct Transfer<B> {
    pub peer: usize,
    request: MPI_Request,
    /// MPI uses its heap memory until the request completes.
    buffer: Option<B>,
}

pub(super) type Sending = Transfer<Bytes>;
pub(super) type Receiving = Transfer<Vec<u8>>;

// SAFETY: under `Threading::Serialized`, a handle may be used on any thread.
unsafe impl Send for Channel {}
// SAFETY: as for `Channel`.
unsafe impl<B: Send> Send for Transfer<B> {}

impl Channel {
    /// Duplicates `parent`. Every rank of it must call this.
    pub fn open(
        parent: &impl mpi::traits::Communicator,
        timeout: Duration,
    ) -> Result<Self, CommError> {
        let guard = MpiGuard::hold()?;
        let threading = mpi::environment::threading_support();
        if threading < Threading::Serialized {
            return Err(CommError::transport(format!(
                "MPI allows only `Threading::{threading:?}`, and exchanges run on a thread of \
                 their own; start it with `Threading::Serialized`, or with `Threading::Multiple` if \
                 you call MPI during those"
            )));
        }
        if parent.test_inter() {
            return Err(CommError::transport(
                "an intercommunicator has two groups; merge it first",
            ));
        }
        guard.watch_for_end();
        // SAFETY: these are constants of the library.
        let (null, mut request) = unsafe { (ffi::RSMPI_COMM_NULL, ffi::RSMPI_REQUEST_NULL) };
        let mut raw = Box::new(null);
        // SAFETY: MPI may write `raw` until the request completes, so the transfer keeps the box.
        check(unsafe { ffi::MPI_Comm_idup(parent.as_raw(), &raw mut *raw, &mut request) })?;
        drop(guard);
        let mut duplication = Transfer {
            peer: 0,
            request,
            buffer: Some(raw),
        };
        let mut raw = None;
        Backoff::new().poll(timeout, || {
            raw = duplication.finish()?;
            Ok(raw.is_some())
        })?;
        let raw = *raw.ok_or_else(|| not_joined(timeout))?;
        let _guard = MpiGuard::hold()?;
        // SAFETY: the duplicate is complete.
        check(unsafe { ffi::MPI_Comm_set_errhandler(raw, ffi::RSMPI_ERRORS_RETURN) })?;
        Ok(Self { raw })
    }

    pub fn send(&mut self, bytes: Bytes, peer: usize, tag: c_int) -> Result<Sending, CommError> {
        let _guard = MpiGuard::hold()?;
        let count = c_int::try_from(bytes.len()).map_err(CommError::transport)?;
        // SAFETY: `bytes` holds `count` bytes, and the transfer keeps them until MPI is done.
        let (code, request) = unsafe {
            let (start, mut request) = (bytes.as_ptr().cast(), ffi::RSMPI_REQUEST_NULL);
            let (byte, to) = (ffi::RSMPI_UINT8_T, peer as c_int);
            (
                ffi::MPI_Isend(start, count, byte, to, tag, self.raw, &mut request),
                request,
            )
        };
        let transfer = Transfer {
            peer,
            request,
            buffer: Some(bytes),
        };
        check_with(peer, code).map(|()| transfer)
    }

    /// Starts on the next message with `tag`, if one has come. `buffer` supplies its memory.
    pub fn receive(
        &mut self,
        tag: c_int,
        buffer: impl FnOnce() -> Vec<u8>,
    ) -> Result<Option<Receiving>, CommError> {
        let _guard = MpiGuard::hold()?;
        // SAFETY: a status is plain integers, and the others are constants of the library.
        let (mut status, mut message, mut request, any, byte) = unsafe {
            (
                mem::zeroed::<ffi::MPI_Status>(),
                ffi::RSMPI_MESSAGE_NULL,
                ffi::RSMPI_REQUEST_NULL,
                ffi::RSMPI_ANY_SOURCE,
                ffi::RSMPI_UINT8_T,
            )
        };
        let (mut found, mut count) = (0, 0);
        // SAFETY: it writes only to locals.
        check(unsafe {
            ffi::MPI_Improbe(any, tag, self.raw, &mut found, &mut message, &mut status)
        })?;
        if found == 0 {
            return Ok(None);
        }
        let peer = status.MPI_SOURCE as usize;
        // SAFETY: the probe has filled the status.
        check_with(peer, unsafe {
            ffi::MPI_Get_count(&status, byte, &mut count)
        })?;
        let len = usize::try_from(count)
            .map_err(|_| CommError::transport(format!("rank {peer} sent over 2 GiB at once")))?;
        let mut bytes = buffer();
        bytes.resize(len, 0);
        // SAFETY: `bytes` holds `count` bytes, and the transfer keeps them until MPI is done.
        let code = unsafe {
            ffi::MPI_Imrecv(
                bytes.as_mut_ptr().cast(),
                count,
                byte,
                &mut message,
                &mut request,
            )
        };
        let transfer = Transfer {
            peer,
            request,
            buffer: Some(bytes),
        };
        check_with(peer, code).map(|()| Some(transfer))
    }

    /// Every message must have arrived first, or MPI would deliver a stray one to whichever
    /// communicator takes this one's place.
    pub fn free(&mut self) {
        if let Ok(_guard) = MpiGuard::hold() {
            // SAFETY: the handle is ours alone. It becomes the null handle, which MPI refuses.
            unsafe { ffi::MPI_Comm_free(&mut self.raw) };
        }
    }
}

impl<B> Transfer<B> {
    /// Lets MPI work, and returns the buffer once, when the transfer is complete.
    pub fn finish(&mut self) -> Result<Option<B>, CommError> {
        let _guard = MpiGuard::hold()?;
        let mut is_complete = 0;
        // SAFETY: the request is live or null, and the buffer stays until it is complete.
        let code = unsafe {
            ffi::MPI_Test(
                &mut self.request,
                &mut is_complete,
                ffi::RSMPI_STATUS_IGNORE,
            )
        };
        check_with(self.peer, code)?;
        Ok(self.buffer.take_if(|_| is_complete != 0))
    }
}

impl<B> Drop for Transfer<B> {
    /// MPI cannot be made to let go of a buffer, so an unfinished transfer leaks it.
    fn drop(&mut self) {
        mem::forget(self.buffer.take());
    }
}

pub(super) fn check(code: c_int) -> Result<(), CommError> {
    failure(code).map_or(Ok(()), |reason| Err(CommError::transport(reason)))
}

fn check_with(rank: usize, code: c_int) -> Result<(), CommError> {
    failure(code).map_or(Ok(()), |reason| Err(CommError::rank_lost(rank, reason)))
}

fn failure(code: c_int) -> Option<String> {
    (code != ffi::MPI_SUCCESS as c_int).then(|| {
        let (mut text, mut len) = ([0u8; ffi::MPI_MAX_ERROR_STRING as usize], 0);
        // SAFETY: `text` has the length that MPI asks for.
        unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
        String::from_utf8_lossy(text.get(..len as usize).unwrap_or_default()).into()
    })
}
