//! The file of the key that a rank's next random numbers follow from.

use serde::{Deserialize, Serialize};

use crate::layout::Version;

pub(super) fn name_of(rank: usize) -> String {
    format!("seed-{rank}.cbor")
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StoredSeed {
    pub version: Version<1>,
    pub key: u64,
}
