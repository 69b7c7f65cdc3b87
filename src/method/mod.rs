//! The ways to train: what the ranks exchange, and what each does with the mean.

mod algorithm;
pub(crate) mod delayed;
pub(crate) mod gradients;
pub(crate) mod local;
mod local_state;
pub(crate) mod one_bit_adam;
pub(crate) mod outer;
pub(crate) mod pieces;
mod replica;
mod round;
pub(crate) mod sharded;
pub(crate) mod share_label;
pub(crate) mod updates;

use std::fmt;
use std::str::FromStr;

pub(crate) use algorithm::{Algorithm, Context, Standing, State, Stepped};
pub(crate) use local_state::{EditMark, LocalState, Tally};
pub(crate) use replica::{LiveReplica, Replica, Stepper};
pub(crate) use round::{ARRIVED, OWED, VELOCITY};
use serde::de::value::{Error as NameError, StrDeserializer};
use serde::{Deserialize, Serialize};

use crate::layout::plain_name;
use crate::{Error, Result};

/// What the ranks compress and exchange.
///
/// It parses from, and prints as, `gradients`, `updates`, `onebit-adam` or `outer`.
///
/// Under Adam, gradients are safe at 4 or 3 [scaled](crate::Compression::scaled) bits and as [signs](crate::Compression::signs).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Method {
    /// The gradients. Every rank steps the same inner optimizer on their mean.
    #[default]
    Gradients,
    /// The change in the weights, after each rank has stepped an inner optimizer of its own.
    ///
    /// It works with any optimizer, and allows
    /// [local steps](crate::CompressedOptimizerConfig::with_local_steps). At 1 bit, move the inner
    /// optimizer's momentum to the [outer one](crate::CompressedOptimizerConfig::with_outer_momentum).
    Updates,
    /// Adam's momentum. It is dense Adam during the
    /// [dense warm-up](crate::CompressedOptimizerConfig::with_dense_warmup), and the variance is
    /// frozen after that.
    ///
    /// The method is Adam itself, so wrap an SGD with no momentum and no clipping. That applies
    /// the rate, and its weight decay is AdamW's.
    #[serde(rename = "onebit-adam", alias = "onebitadam")]
    OneBitAdam,
    /// The change in the weights over many [local steps](crate::CompressedOptimizerConfig::with_local_steps),
    /// for very slow links. It is Streaming DiLoCo.
    ///
    /// The model goes in up to four fragments, in turn, each in the background while training goes
    /// on. Set the number of local steps, and keep your optimizer's settings. Replicas differ until
    /// a [`flush`](crate::CompressedOptimizer::flush), and a checkpoint needs none.
    Outer,
}

impl Method {
    /// Whether each rank's inner optimizer steps on that rank's own gradients.
    pub(crate) fn is_local(self) -> bool {
        matches!(self, Self::Updates | Self::Outer)
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for Method {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::deserialize(StrDeserializer::<NameError>::new(&plain_name(name)))
            .map_err(|error| Error::setting("method", error.to_string()))
    }
}
