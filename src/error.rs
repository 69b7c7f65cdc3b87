//! The crate's error types.

use std::any::Any;
use std::path::{Path, PathBuf};
use std::time::Duration;

use burn::tensor::ExecutionError;

/// The result of a fallible call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error that can cross threads. `?` converts every error type to it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong, and where possible what to do about it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or an argument is outside its valid range.
    #[error("invalid {name}: {reason}")]
    #[non_exhaustive]
    InvalidSetting {
        /// The setting.
        name: &'static str,
        /// What was given and what is allowed.
        reason: String,
    },

    /// The tensor's backend is supported, but this build leaves it out.
    #[error("cannot run on {device}: enable the `{feature}` feature of burn-compress")]
    #[non_exhaustive]
    FeatureDisabled {
        /// The Cargo feature to enable.
        feature: &'static str,
        /// The tensor's device.
        device: String,
    },

    /// No kernel handles this backend, data type or size.
    #[error("unsupported tensor: {reason}")]
    #[non_exhaustive]
    Unsupported {
        /// What is missing.
        reason: String,
    },

    /// Stored or received bytes are not what they claim to be.
    #[error("invalid bytes: {reason}")]
    #[non_exhaustive]
    InvalidBytes {
        /// What is wrong with them.
        reason: String,
    },

    /// The device failed to run queued work.
    #[error(transparent)]
    Device(#[from] ExecutionError),

    /// Bytes could not be exchanged with the other ranks.
    #[error(transparent)]
    Comm(#[from] CommError),

    /// One rank cannot go on. Its peers get this error, and so does the caller of
    /// [`run_threads`](crate::run_threads).
    #[error("rank {rank} failed: {cause}")]
    #[non_exhaustive]
    RankFailed {
        /// The rank at fault.
        rank: usize,
        /// The error. Peers get only its text.
        cause: BoxError,
    },

    /// One rank has another model, other settings or other weights, or made another call.
    #[error("rank {rank} differs from rank {reference}: {difference}")]
    #[non_exhaustive]
    RankMismatch {
        /// The first rank that differs from the majority.
        rank: usize,
        /// A rank of the majority.
        reference: usize,
        /// What differs.
        difference: String,
    },

    /// A parameter, its gradient or its residual cannot be used.
    #[error("parameter `{path}` {reason}")]
    #[non_exhaustive]
    InvalidParameter {
        /// The parameter's path in the model, such as `layers.0.weight`.
        path: String,
        /// What is wrong with it.
        reason: String,
    },

    /// Too many steps in a row had NaN or infinite gradients.
    #[error(
        "{steps} steps in a row were skipped, the last because the gradient of `{path}` is not \
         finite on ranks {ranks:?}; lower the learning rate or check the data"
    )]
    #[non_exhaustive]
    Diverged {
        /// The length of the run of skipped steps.
        steps: u64,
        /// The ranks at fault in the last step.
        ranks: Vec<usize>,
        /// One parameter at fault in the last step.
        path: String,
    },

    /// A step panicked while it held the residuals. A failed exchange leaves them whole.
    #[error(
        "a panic in a step left the residuals half updated; call `reset_residuals`, `load_residuals` or \
         `load_checkpoint`"
    )]
    ResidualsDamaged,

    /// An [`AllReduce`](crate::AllReduce) was given NaN, infinity, or a value that would overflow.
    /// Its residuals are untouched.
    #[error("tensor {index} is not finite on ranks {ranks:?}")]
    #[non_exhaustive]
    NonFinite {
        /// The ranks with such a tensor.
        ranks: Vec<usize>,
        /// The position of the first such tensor on the first of those ranks.
        index: usize,
    },

    /// The job cannot start or end in the way it was launched.
    #[error("{reason}")]
    #[non_exhaustive]
    Launch {
        /// What is wrong, and the remedy.
        reason: String,
    },

    /// A checkpoint cannot be written, is damaged, or belongs to another model or optimizer.
    #[error("checkpoint {}: {reason}", path.display())]
    #[non_exhaustive]
    Checkpoint {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
}

/// Names the rank at fault in an error's chain, where the error itself is not there.
#[derive(Debug, thiserror::Error)]
#[error("the failure starts at rank {0}")]
pub(crate) struct Culprit(pub usize);

impl Error {
    /// The rank that it lays the fault on, if it names one.
    pub(crate) fn culprit(&self) -> Option<usize> {
        match self {
            Self::RankFailed { rank, .. }
            | Self::RankMismatch { rank, .. }
            | Self::Comm(CommError::RankLost { rank, .. }) => Some(*rank),
            Self::Diverged { ranks, .. }
            | Self::NonFinite { ranks, .. }
            | Self::Comm(CommError::Timeout { ranks, .. }) => ranks.first().copied(),
            // Every rank gets it.
            Self::Checkpoint { .. } => Some(0),
            _ => None,
        }
    }

    pub(crate) fn setting(name: &'static str, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self::InvalidSetting { name, reason }
    }

    pub(crate) fn parameter(path: &str, reason: impl Into<String>) -> Self {
        let (path, reason) = (path.into(), reason.into());
        Self::InvalidParameter { path, reason }
    }

    pub(crate) fn unsupported(reason: String) -> Self {
        Self::Unsupported { reason }
    }

    pub(crate) fn bytes(reason: String) -> Self {
        Self::InvalidBytes { reason }
    }

    pub(crate) fn rank_failed(rank: usize, cause: impl Into<BoxError>) -> Self {
        let cause = cause.into();
        Self::RankFailed { rank, cause }
    }

    /// The error for a job in which `rank` failed with `cause`.
    pub(crate) fn blame(rank: usize, cause: BoxError) -> Self {
        Self::rank_failed(culprit(&cause).unwrap_or(rank), cause)
    }

    pub(crate) fn launch(reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self::Launch { reason }
    }

    pub(crate) fn checkpoint(path: &Path, reason: impl ToString) -> Self {
        let (path, reason) = (path.into(), reason.to_string());
        Self::Checkpoint { path, reason }
    }

    pub(crate) fn check_len(sender: usize, message: &[u8], expected: usize) -> Result<()> {
        match message.len() {
            len if len == expected => Ok(()),
            len => Err(Self::bytes_from(
                sender,
                format!("there are {len} bytes, not {expected}"),
            )),
        }
    }

    pub(crate) fn bytes_from(rank: usize, reason: impl std::fmt::Display) -> Self {
        Self::bytes(format!("in the message from rank {rank}, {reason}"))
    }
}

/// The rank that a worker's error lays the fault on, if it names one.
pub(crate) fn culprit(error: &BoxError) -> Option<usize> {
    let error: &(dyn std::error::Error + 'static) = &**error;
    let mut chain = std::iter::successors(Some(error), |error| error.source());
    chain.find_map(|error| match error.downcast_ref() {
        Some(&Culprit(rank)) => Some(rank),
        None => error.downcast_ref::<Error>()?.culprit(),
    })
}

/// What a caught panic said.
pub(crate) fn message_of(panic: &(dyn Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    let text = owned.or(panic.downcast_ref::<&str>().copied());
    text.unwrap_or("no message")
}

/// Why a [`Communicator`](crate::Communicator) could not complete an exchange.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CommError {
    /// A rank will never send its message.
    #[error("rank {rank} is gone: {reason}{}", naming(host.as_slice()))]
    #[non_exhaustive]
    RankLost {
        /// The missing rank.
        rank: usize,
        /// How it went.
        reason: String,
        /// The name of its machine, if the job has several and the transport knows them.
        host: Option<String>,
    },

    /// The deadline passed.
    #[error(
        "no message from ranks {ranks:?} within {timeout:?}{}; if they are only slow, raise the \
         limit with `Worker::set_timeout`",
        naming(hosts)
    )]
    #[non_exhaustive]
    Timeout {
        /// The ranks that stayed silent, as far as they are known.
        ranks: Vec<usize>,
        /// How long this rank waited.
        timeout: Duration,
        /// The names of their machines, if the job has several and the transport knows them.
        hosts: Vec<String>,
    },

    /// The transport itself failed.
    #[error("the transport failed: {reason}")]
    #[non_exhaustive]
    Transport {
        /// What it reported.
        reason: String,
    },

    /// Nothing has failed. The library's loops stop with it to let a rank in or out, and then recover.
    #[error("a rank comes or goes; pass this error on to `TrainingLoop::run`")]
    Admission,
}

fn naming(hosts: &[String]) -> String {
    match hosts {
        [] => String::new(),
        _ => format!(" (on {})", hosts.join(", ")),
    }
}

impl CommError {
    /// `rank` will never send its message.
    pub fn rank_lost(rank: usize, reason: impl ToString) -> Self {
        let (reason, host) = (reason.to_string(), None);
        Self::RankLost { rank, reason, host }
    }

    /// `ranks` stayed silent for `timeout`.
    pub fn timeout(ranks: Vec<usize>, timeout: Duration) -> Self {
        let hosts = Vec::new();
        Self::Timeout {
            ranks,
            timeout,
            hosts,
        }
    }

    /// A failure of the transport itself.
    pub fn transport(reason: impl ToString) -> Self {
        let reason = reason.to_string();
        Self::Transport { reason }
    }
}
