//! What one rank brings to a step.

use super::Excess;
use crate::Result;
use crate::model::Flat;
use crate::ops::scan::scan;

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
    pub was_sent_early: bool,
    /// A checksum of the model's tensors that have no gradient, if it has any.
    pub state: Option<u32>,
    pub excesses: Vec<Excess>,
}

impl Contribution {
    /// Scans `values`, and any `replica` weights for their checksum, with one wait for the device.
    /// The values can go to another thread after that wait.
    pub fn scanned(values: Flat, share: Share, replica: Option<Flat>) -> Result<Self> {
        let scans = scan(values.iter().chain(replica.iter().flatten()))?;
        let (of_values, of_replica) = scans.split_at(values.len());
        let checksums = of_replica.iter().flatten().map(|scan| scan.checksum);
        Ok(Self {
            largest: of_values
                .iter()
                .map(|scan| scan.map(|scan| scan.largest))
                .collect(),
            checksum: replica
                .map(|_| checksums.fold(0, |all: u64, next| all.rotate_left(7) ^ next)),
            values,
            share,
            ..Self::default()
        })
    }

    /// For values that have left during the backward pass, and were scanned then.
    pub fn sent_early(
        values: Flat,
        largest: Vec<Option<f64>>,
        share: Share,
        replica: Option<Flat>,
    ) -> Result<Self> {
        Ok(Self {
            values,
            largest,
            was_sent_early: true,
            ..Self::scanned(Flat::new(), share, replica)?
        })
    }

    /// Leaves this rank with no values and no share.
    pub fn withdraw(&mut self) {
        self.values.fill(None);
        self.largest.fill(None);
        self.share = Share::Samples(0);
    }
}
