//! What the optimizer tells its caller.

use std::fmt;
use std::time::Duration;

use crate::model::Parameter;
use crate::{Error, Result};

/// One rank's totals since its optimizer was made.
///
/// `steps` and `skipped_steps` go on from a loaded checkpoint. A delayed exchange counts from the next step.
///
/// On a GPU the clocks run on the host: `encode_time` includes waiting for queued kernels, and
/// `decode_time` covers only queueing them.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// Steps whose gradients were averaged.
    pub steps: u64,
    /// Steps that were skipped, including local ones that only this rank skipped.
    pub skipped_steps: u64,
    /// Steps whose gradients travelled during their [backward pass](crate::CompressedOptimizer::backward).
    pub overlapped_steps: u64,
    /// Every byte sent to other ranks by broadcasts and steps, bookkeeping included. With two
    /// levels, gradients count only when they leave the host.
    pub bytes_sent: u64,
    /// What `bytes_sent` would be with [`Compression::none`](crate::Compression::none).
    pub dense_bytes: u64,
    /// Time spent compressing.
    pub encode_time: Duration,
    /// Time spent sending, receiving and waiting for other ranks. Bytes also travel during the other two.
    pub exchange_time: Duration,
    /// Time spent decompressing and summing.
    pub decode_time: Duration,
    /// With [`with_clip_norm`](crate::CompressedOptimizerConfig::with_clip_norm), the norm that the
    /// last step's gradients had before they were clipped.
    pub gradient_norm: Option<f64>,
}

impl Stats {
    /// `dense_bytes / bytes_sent`, or 1 if nothing was sent.
    pub fn compression_ratio(&self) -> f64 {
        match self.bytes_sent {
            0 => 1.0,
            sent => self.dense_bytes as f64 / sent as f64,
        }
    }
}

/// Why all ranks skipped a step. Weights, residuals and the inner optimizer are untouched.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Skip {
    /// A gradient held NaN, infinity, or a value so large that its codec would overflow.
    #[non_exhaustive]
    NonFinite {
        /// The ranks with such a gradient.
        ranks: Vec<usize>,
        /// The first such parameter on the first of those ranks.
        path: String,
    },
    /// Every rank gave a sample count of zero.
    NoSamples,
}

impl Skip {
    /// The skip that follows from each rank's first parameter that is not finite, if any has one.
    pub(super) fn for_non_finite(
        firsts: &[Option<usize>],
        parameters: &[Parameter],
    ) -> Result<Option<Self>> {
        let ranks: Vec<usize> = (0..firsts.len())
            .filter(|&rank| firsts[rank].is_some())
            .collect();
        let Some(&index) = firsts.iter().flatten().next() else {
            return Ok(None);
        };
        let misfit = || Error::bytes_from(ranks[0], "the gradients do not fit the model");
        let path = parameters.get(index).ok_or_else(misfit)?.path.clone();
        Ok(Some(Self::NonFinite { ranks, path }))
    }
}

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NonFinite { ranks, path } => {
                write!(
                    f,
                    "gradients are not finite on ranks {ranks:?}, first in `{path}`"
                )
            }
            Self::NoSamples => f.write_str("no rank has any samples"),
        }
    }
}
