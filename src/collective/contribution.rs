//! What one rank brings to a step.

use super::NormRatio;
use crate::Result;
use crate::model::Flat;
use crate::ops::scan::largest;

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
    /// `None` if the ranks count equally.
    pub(super) fn samples(self) -> Option<u64> {
        match self {
            Self::Samples(samples) => Some(samples as u64),
            Self::Equal | Self::Whole => None,
        }
    }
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
    /// The parameters that those steps have moved, which take part even with no values here.
    pub moved: Vec<bool>,
    /// Whether this rank has sent these very values during its backward pass.
    pub(super) was_sent_early: bool,
    /// A checksum of the model's tensors that have no gradient, if it has any.
    pub buffer_checksum: Option<u32>,
    pub norm_ratios: Vec<NormRatio>,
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
        self.share = Share::Samples(0);
    }
}
