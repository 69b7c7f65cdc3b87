//! The small messages of a collective call: which call it is, and a value or an error.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Call, odd_one_out};
use crate::{Error, Result, Worker};

pub(crate) fn seal<T: Serialize>(call: Call, value: &Result<T>) -> Vec<u8> {
    let shared = value.as_ref().map_err(RemoteError::from);
    postcard::to_allocvec(&(call, shared)).expect("plain data serializes")
}

impl Worker {
    /// The value in each rank's sealed message, unless a rank made another call or sent an error.
    pub(crate) fn open<T: DeserializeOwned>(
        &self,
        messages: &[impl AsRef<[u8]>],
    ) -> Result<Vec<T>> {
        let open = |(rank, message)| {
            postcard::take_from_bytes::<Call>(message)
                .map_err(|error| Error::bytes_from(rank, error))
        };
        let opened = messages.iter().map(AsRef::as_ref).enumerate().map(open);
        let opened = self.abort_on_error(opened.collect::<Result<Vec<_>>>())?;
        odd_one_out(
            &opened,
            |(call, _)| *call,
            |odd, usual| format!("it called {odd:?}, not {usual:?}").to_lowercase(),
        )?;

        let read = |(rank, (_, body))| match postcard::from_bytes::<Result<T, RemoteError>>(body) {
            Ok(value) => value.map_err(|error| error.into_error(rank)),
            Err(error) => self.abort_on_error(Err(Error::bytes_from(rank, error))),
        };
        opened.into_iter().enumerate().map(read).collect()
    }
}

/// One rank's error, as the others hear it.
#[derive(Serialize, Deserialize)]
enum RemoteError {
    /// All ranks get the same variant, so that they can all decide to go on.
    Checkpoint {
        path: String,
        reason: String,
    },
    Other(String),
}

impl From<&Error> for RemoteError {
    fn from(error: &Error) -> Self {
        match error {
            Error::Checkpoint { path, reason } => Self::Checkpoint {
                path: path.display().to_string(),
                reason: reason.clone(),
            },
            other => Self::Other(other.to_string()),
        }
    }
}

impl RemoteError {
    fn into_error(self, rank: usize) -> Error {
        match self {
            Self::Checkpoint { path, reason } => Error::checkpoint(path.as_ref(), reason),
            Self::Other(cause) => Error::rank_failed(rank, cause),
        }
    }
}
