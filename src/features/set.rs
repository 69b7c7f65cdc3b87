//! The features of one optimizer. `optim/step.rs` calls each in its phase of a step.

use super::base::FrozenBase;
use super::clipping::Clipping;
use super::seeds::Seeds;
use super::widening::Widening;
use crate::Method;
use crate::overlap::Overlap;
use crate::replicas::{BufferSync, ReplicaCheck};

/// The settings that features need. `CompressedOptimizerConfig` explains each.
#[derive(Clone, Copy)]
pub(crate) struct FeatureSettings {
    pub method: Method,
    pub has_local_momentum: bool,
    pub clip_norm: Option<f64>,
    pub replica_check: bool,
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
}

impl Features {
    pub fn new(settings: FeatureSettings) -> Self {
        let is_local = settings.method.is_local();
        let has_mean_gradient =
            settings.method == Method::Gradients && !settings.has_local_momentum;
        Self {
            settings,
            base: FrozenBase::new(!settings.save_frozen),
            seeds: Seeds::new(settings.rank_seeds, None),
            overlap: Overlap::default(),
            check: ReplicaCheck::new(settings.replica_check),
            clipping: Clipping::new(settings.clip_norm, has_mean_gradient, is_local),
            widening: Widening::default(),
            // Where each rank has an optimizer of its own, the replicas differ until a flush anyway.
            buffers: BufferSync::new(settings.state_merging && !is_local),
        }
    }
}
