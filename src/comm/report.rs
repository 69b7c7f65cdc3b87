use serde::{Deserialize, Serialize};

use crate::Error;

/// One rank's error, as the others hear it.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    /// All ranks get the same variant, so that they can all decide to go on.
    Checkpoint {
        path: String,
        reason: String,
    },
    Other(String),
}

impl From<&Error> for Report {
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

impl Report {
    pub fn into_error(self, rank: usize) -> Error {
        match self {
            Self::Checkpoint { path, reason } => Error::checkpoint(path.as_ref(), reason),
            Self::Other(cause) => Error::rank_failed(rank, cause),
        }
    }
}
