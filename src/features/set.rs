//! The features of one optimizer. `optim/step.rs` calls each in its phase of a step.

use std::collections::BTreeMap;

use super::base::FrozenBase;
use super::clipping::Clipping;
use super::decay::DecayCheck;
use super::seeds::Seeds;
use super::widening::Widening;
use crate::model::edits::EditWatch;
use crate::overlap::Overlap;
use crate::replicas::{BufferSync, ReplicaCheck};
use crate::{Method, StateRule};

/// The settings that features need. `CompressedOptimizerConfig` explains each.
#[derive(Clone)]
pub(crate) struct FeatureSettings {
    pub method: Method,
    pub has_delay: bool,
    pub is_alone: bool,
    pub clip_norm: Option<f64>,
    pub replica_check: bool,
    pub state: BTreeMap<String, StateRule>,
    pub state_merging: bool,
    pub rank_seeds: bool,
    pub save_frozen: bool,
}

pub(crate) struct Features {
    pub settings: FeatureSettings,
    pub base: FrozenBase,
    pub seeds: Seeds,
    pub overlap: Overlap,
    pub check: ReplicaCheck,
    pub clipping: Clipping,
    pub widening: Widening,
    pub buffers: BufferSync,
    pub edits: EditWatch,
    pub decay: DecayCheck,
}

impl Features {
    pub fn new(settings: FeatureSettings) -> Self {
        let is_local = settings.method.is_local();
        Self {
            base: FrozenBase::new(!settings.save_frozen),
            seeds: Seeds::new(settings.rank_seeds, None),
            overlap: Overlap::default(),
            check: ReplicaCheck::new(settings.replica_check && !settings.is_alone),
            clipping: Clipping::new(settings.clip_norm, is_local),
            widening: Widening::default(),
            buffers: BufferSync::new(
                settings.state.clone(),
                settings.state_merging,
                settings.is_alone,
            ),
            edits: EditWatch::default(),
            decay: DecayCheck::default(),
            settings,
        }
    }
}
