//! What one rank has done to its buffers since they were last merged. Checkpoints store it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::layout::Version;

/// Each map is by path.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Ledger {
    version: Version<1>,
    /// The samples that have gone into each tensor that is averaged.
    pub samples: BTreeMap<String, u64>,
    /// The values that each sum's changes count from, in the stored layout.
    pub bases: BTreeMap<String, Vec<f64>>,
    /// The checksums that batch norm's statistics had. A rank that still has them has not run the layer.
    pub checksums: BTreeMap<String, u64>,
}

impl Ledger {
    pub fn add_samples(&mut self, path: &str, samples: u64) {
        let total = self.samples.entry(path.into()).or_default();
        *total = total.saturating_add(samples);
    }
}
