//! The file of what one rank has done since its last exchanges, under a method with local steps.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::arrays;
use crate::collective::Policy;
use crate::layout::Version;
use crate::method::{LocalState, Tally};
use crate::model::Parameter;
use crate::reduce::Slot;
use crate::{Error, Residuals, Result};

/// Far more than a few rounds can have.
const MAX_STEPS: u64 = 1 << 40;

pub(super) fn name_of(rank: usize) -> String {
    format!("drift-{rank}.cbor")
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StoredDrift {
    version: Version<1>,
    /// By the parameter's path.
    tallies: BTreeMap<String, Tally>,
    /// The anchors and the starts.
    weights: Residuals,
    held_back: Residuals,
}

impl StoredDrift {
    pub fn download(
        drift: &LocalState,
        parameters: &[Parameter],
        slots: &[Slot],
        policy: &Policy,
    ) -> Result<Self> {
        let paths = parameters.iter().map(|parameter| parameter.path.clone());
        let held_back = [drift.held_back.clone(), Vec::new()];
        let weights = [drift.anchors.clone(), drift.starts.clone()];
        Ok(Self {
            version: Version,
            tallies: paths.zip(drift.tallies.iter().copied()).collect(),
            weights: arrays::download(&weights, parameters, slots, policy)?,
            held_back: arrays::download(&held_back, parameters, slots, policy)?,
        })
    }

    pub fn upload(
        self,
        parameters: &[Parameter],
        slots: &[Slot],
        policy: &Policy,
    ) -> Result<LocalState> {
        let tally = |Parameter { path, .. }: &Parameter| match self.tallies.get(path) {
            Some(&tally) if tally.steps <= MAX_STEPS => Ok(tally),
            _ => Err(Error::parameter(path, "has no sound count of local steps")),
        };
        let tallies = parameters.iter().map(tally).collect::<Result<_>>()?;
        let [anchors, starts] = arrays::upload(self.weights, parameters, slots, policy)?;
        let [held_back, _] = arrays::upload(self.held_back, parameters, slots, policy)?;
        Ok(LocalState {
            anchors,
            starts,
            held_back,
            tallies,
        })
    }
}
