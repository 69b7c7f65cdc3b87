//! What one rank brings to a step.

use std::collections::BTreeMap;

use burn::tensor::Tensor;

use super::limits::{Limits, Scope};
use crate::Result;
use crate::comm::WeightRatio;
use crate::model::Flat;
use crate::ops::scan::largest;
use crate::ops::sketch::Sketch;

/// How much a rank's values count in the result.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Share {
    #[default]
    Equal,
    Samples(usize),
    /// For a sum in place of a mean.
    Whole,
}

impl Share {
    /// A step's weight among the steps of all ranks.
    pub fn weight(self) -> u64 {
        self.samples().unwrap_or(1)
    }

    /// `None` if the ranks count equally.
    pub(super) fn samples(self) -> Option<u64> {
        match self {
            Self::Samples(samples) => Some(samples as u64),
            Self::Equal | Self::Whole => None,
        }
    }
}

/// Weights that the user has put in place of those that a step gave. If any rank's have changed, the
/// sum gives the exact mean of such weights, and not that of the updates.
pub(crate) struct Replacement {
    pub has_changed: bool,
    /// They may come after the agreement, with the late values.
    pub weights: Option<Tensor<1>>,
}

#[derive(Default)]
pub(crate) struct Contribution {
    pub values: Flat,
    /// The largest magnitude in each of the values, or NaN.
    pub largest: Vec<Option<f64>>,
    pub share: Share,
    /// The bits of each distinct learning rate, where the caller gave them.
    pub rates: Vec<u64>,
    /// The checksum of the replica, when a check is due.
    pub checksum: Option<u64>,
    /// The samples of the local steps before this one, which count in the rank's share too.
    pub earlier_samples: usize,
    /// Each parameter's own samples, if some have fewer than the share says.
    pub samples_each: Vec<u64>,
    /// The parameters that those steps have moved, which take part even with no values here.
    pub moved: Vec<bool>,
    /// Whether the values count even if no rank has samples.
    pub needs_no_samples: bool,
    /// Whether this rank has sent these very values during its backward pass.
    pub(super) was_sent_early: bool,
    /// The path and the checksum of each tensor that has no gradient and no rule.
    pub undeclared: Vec<(String, u64)>,
    /// The limits on the mean, and the sketches that show whether it is over them.
    pub limits: Limits,
    pub sketches: Vec<(Scope, Sketch)>,
    /// Whether the user may clip the mean by a limit that is not known here.
    pub may_be_clipped: bool,
    pub gather_ratios: Vec<WeightRatio>,
    /// By the parameter's index.
    pub replacements: BTreeMap<usize, Replacement>,
}

impl Contribution {
    /// Scans `values`, with one wait for the device.
    pub fn scanned(values: Flat, share: Share) -> Result<Self> {
        Ok(Self {
            largest: largest(&values)?,
            values,
            share,
            ..Self::default()
        })
    }

    /// For values that have left during the backward pass, and were scanned then.
    pub fn sent_early(values: Flat, largest: Vec<Option<f64>>, share: Share) -> Self {
        Self {
            values,
            largest,
            share,
            was_sent_early: true,
            ..Self::default()
        }
    }

    /// Lends the values, and so cancels any overlap. A change that makes them larger must update `largest`.
    pub fn values_to_change(&mut self) -> &mut Flat {
        self.was_sent_early = false;
        &mut self.values
    }

    /// Leaves this rank with no values and no share.
    pub fn withdraw(&mut self) {
        self.values.fill(None);
        self.largest.fill(None);
        self.replacements.clear();
        self.samples_each.clear();
        self.share = Share::Samples(0);
    }
}
