//! The values of the settings, their limits, and what follows from them.

use std::collections::{BTreeMap, BTreeSet};

use burn::module::ParamGroup;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::names;
use crate::auto::Auto;
use crate::collective::{Group, Policy, Reducer};
use crate::comm::{Description, Hosts};
use crate::features::FeatureSettings;
use crate::layout::Version;
use crate::method::Algorithm;
use crate::method::delayed::Delayed;
use crate::method::gradients::Gradients;
use crate::method::local::Nesterov;
use crate::method::one_bit_adam::OneBitAdam;
use crate::method::outer::{FragmentSchedule, Outer};
use crate::method::sharded::Sharded;
use crate::method::updates::Updates;
use crate::reduce::Sizes;
use crate::{Compression, Error, Method, Result, StateRule, ValueFormat, Worker};

pub(super) const VERSION: u32 = 7;
const MAX_BLOCK_SIZE: usize = 1 << 16;
const MAX_BUCKET_SIZE: usize = 1 << 28;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(in crate::optim) struct Settings {
    #[serde(deserialize_with = "Version::<VERSION>::number")]
    pub(super) version: u32,
    pub compression: Compression,
    #[serde(deserialize_with = "names::in_any_case")]
    pub method: Method,
    pub groups: Vec<Group>,
    pub dense_warmup: u64,
    pub residual_decay: f64,
    pub local_steps: u64,
    pub outer_momentum: f64,
    pub outer_rate: f64,
    pub adam_betas: [f64; 2],
    pub adam_epsilon: f64,
    pub delay: bool,
    pub local_momentum: f64,
    #[serde(deserialize_with = "names::in_any_case")]
    pub top_k_values: ValueFormat,
    pub gather_quota: usize,
    pub density_warmup: u64,
    pub dense_below: usize,
    pub block_size: usize,
    pub bucket_size: usize,
    pub max_skipped_steps: u64,
    pub replica_check: bool,
    // Version 1 ends here.
    pub delayed_agreement: bool,
    // Version 2 ends here.
    pub overlap_steps: u64,
    // Version 3 ends here.
    pub two_level: bool,
    // Version 4 ends here.
    pub clip_norm: Option<f64>,
    pub keep_zeros: bool,
    pub state_merging: bool,
    pub rank_seeds: bool,
    pub save_frozen: bool,
    // Version 5 ends here.
    #[serde(deserialize_with = "names::values_in_any_case")]
    pub state: BTreeMap<String, StateRule>,
    /// The keys that the user has set. The other settings follow the method and the release.
    pub(super) keys: BTreeSet<String>,
    // Version 6 ends here.
    pub sharding: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            version: VERSION,
            compression: Compression::default(),
            method: Method::Gradients,
            groups: Vec::new(),
            dense_warmup: 0,
            residual_decay: 0.0,
            local_steps: 1,
            outer_momentum: 0.0,
            outer_rate: 1.0,
            adam_betas: [0.9, 0.999],
            adam_epsilon: 1e-5,
            delay: false,
            local_momentum: 0.0,
            top_k_values: ValueFormat::Bf16,
            gather_quota: 4,
            density_warmup: 0,
            dense_below: 1024,
            block_size: 512,
            bucket_size: 1 << 20,
            max_skipped_steps: 10,
            replica_check: true,
            delayed_agreement: false,
            overlap_steps: 0,
            two_level: false,
            clip_norm: None,
            keep_zeros: false,
            state_merging: true,
            rank_seeds: true,
            save_frozen: true,
            state: BTreeMap::new(),
            keys: BTreeSet::new(),
            sharding: false,
        }
    }
}

impl Settings {
    /// Notes that the user sets `key`.
    pub(super) fn set(&mut self, key: &str) -> &mut Self {
        self.keys.insert(key.into());
        self
    }

    /// Every setting by its key.
    pub(super) fn to_map(&self) -> Map<String, Value> {
        let Ok(Value::Object(mut map)) = serde_json::to_value(self.filled_in()) else {
            unreachable!("the settings are a struct of plain data");
        };
        map.remove("keys");
        map
    }

    /// Leaves out the settings that belong to an optimizer, and warns of any that were set.
    pub fn for_plain_tensors(self) -> Self {
        let plain = Self {
            compression: self.compression,
            dense_warmup: self.dense_warmup,
            residual_decay: self.residual_decay,
            top_k_values: self.top_k_values,
            gather_quota: self.gather_quota,
            density_warmup: self.density_warmup,
            dense_below: self.dense_below,
            block_size: self.block_size,
            bucket_size: self.bucket_size,
            two_level: self.two_level,
            keys: self.keys.clone(),
            ..Self::default()
        };
        let (mut ignored, kept) = (self.describe("").0, plain.describe("").0);
        ignored.retain(|line| !kept.contains(line));
        if !ignored.is_empty() {
            log::warn!("an `AllReduce` has no use for an optimizer's settings: {ignored:?}");
        }
        plain
    }

    /// With signs on the way back, three bits cost as little as four do both ways.
    pub fn compression(&self) -> Compression {
        match self.sharding && !self.keys.contains("compression") {
            true => Compression::scaled(3).expect("it has three bits"),
            false => self.compression,
        }
    }

    /// The outer method compresses small tensors too, or they would take much of its traffic.
    pub(super) fn dense_below(&self) -> usize {
        match self.method {
            _ if self.keys.contains("dense_below") => self.dense_below,
            Method::Outer => 0,
            _ => Self::default().dense_below,
        }
    }

    pub(super) fn outer_momentum(&self) -> f64 {
        match self.method {
            _ if self.keys.contains("outer_momentum") => self.outer_momentum,
            Method::Outer => Outer::USUAL_MOMENTUM,
            _ => Self::default().outer_momentum,
        }
    }

    /// With the defaults that follow from the method.
    pub(super) fn filled_in(&self) -> Self {
        Self {
            compression: self.compression(),
            outer_momentum: self.outer_momentum(),
            dense_below: self.dense_below(),
            ..self.clone()
        }
    }

    /// `Auto` only passes calls on, unless the compression is `auto`.
    pub fn algorithm(&self, ranks: usize) -> Box<dyn Algorithm> {
        let outer = Nesterov {
            momentum: self.outer_momentum(),
            rate: self.outer_rate,
        };
        match self.method {
            Method::Gradients if self.sharding && ranks > 1 => Box::new(Sharded::default()),
            Method::Gradients if self.delay => {
                Box::new(Auto::new(Delayed::new(self.delayed_agreement), true))
            }
            Method::Gradients => Box::new(Auto::new(Gradients, false)),
            Method::Updates => Box::new(Updates::new(self.local_steps, outer)),
            Method::Outer => {
                // With nothing to average, there is no slowness to make up for.
                let outer = if ranks == 1 { Nesterov::PLAIN } else { outer };
                Box::new(Outer::new(
                    FragmentSchedule::new(self.local_steps, self.overlap_steps),
                    outer,
                ))
            }
            Method::OneBitAdam => Box::new(OneBitAdam::new(
                self.adam_betas,
                self.adam_epsilon,
                self.dense_warmup,
            )),
        }
    }

    pub fn features(&self, ranks: usize) -> FeatureSettings {
        FeatureSettings {
            method: self.method,
            has_delay: self.delay,
            clip_norm: self.clip_norm,
            replica_check: self.replica_check,
            state_merging: self.state_merging,
            is_alone: ranks == 1,
            state: self.state.clone(),
            rank_seeds: self.rank_seeds,
            save_frozen: self.save_frozen,
        }
    }

    /// Collective. `purpose` must be the same on every rank, like the settings.
    pub fn reducer(&self, purpose: Result<&str>, worker: &Worker) -> Result<Reducer> {
        let described = self
            .validate()
            .and(purpose)
            .map(|purpose| self.describe(purpose));
        Reducer::new(|hosts| self.policy(hosts, worker), described, worker)
    }

    pub fn policy(&self, hosts: &Hosts, worker: &Worker) -> Policy {
        Policy {
            compression: self.compression(),
            groups: self.groups.clone(),
            dense_warmup: self.dense_warmup,
            density_warmup: self.density_warmup,
            top_k_values: self.top_k_values,
            gather_quota: self.gather_quota,
            sizes: Sizes {
                block: self.block_size,
                dense_below: self.dense_below(),
                bucket: self.bucket_size,
            },
            residual_decay: self.residual_decay,
            local_momentum: self.local_momentum,
            max_skipped_steps: self.max_skipped_steps,
            keeps_zeros: self.keep_zeros,
            has_mean_gradient: self.method == Method::Gradients && self.local_momentum == 0.0,
            values_are_squared: self.method != Method::Gradients,
            rank: worker.rank(),
            ranks: worker.size(),
            hosts: (self.two_level && hosts.rails() > 1).then(|| hosts.clone().into()),
            is_sharded: self.sharding && worker.size() > 1,
            shares: None,
            chosen: None,
            exchanges: 0,
        }
    }

    /// Errors name a setting as its key in a file, which is also its `with_` method.
    pub fn validate(&self) -> Result<()> {
        for (name, value) in [
            ("residual_decay", self.residual_decay),
            ("outer_momentum", self.outer_momentum()),
            ("adam_betas", self.adam_betas[0]),
            ("adam_betas", self.adam_betas[1]),
            ("local_momentum", self.local_momentum),
        ] {
            if !(0.0..1.0).contains(&value) {
                return Err(Error::setting(name, format!("{value} is not in [0, 1)")));
            }
        }
        for (name, value) in [
            ("outer_rate", self.outer_rate),
            ("adam_epsilon", self.adam_epsilon),
            ("clip_norm", self.clip_norm.unwrap_or(1.0)),
        ] {
            // In f32, a smaller epsilon would be zero.
            if !(value > 0.0 && (value as f32).is_normal()) {
                return Err(Error::setting(
                    name,
                    format!("{value:?} is not a positive f32"),
                ));
            }
        }
        for (name, size, limit) in [
            ("block_size", self.block_size as u64, MAX_BLOCK_SIZE as u64),
            (
                "bucket_size",
                self.bucket_size as u64,
                MAX_BUCKET_SIZE as u64,
            ),
            (
                "gather_quota",
                self.gather_quota as u64,
                MAX_BLOCK_SIZE as u64,
            ),
            ("local_steps", self.local_steps, u32::MAX.into()),
        ] {
            if !(1..=limit).contains(&size) {
                return Err(Error::setting(
                    name,
                    format!("{size} is not from 1 to {limit}"),
                ));
            }
        }
        self.check_combinations(self.compression)
    }

    /// A line for each setting.
    pub fn describe(&self, purpose: &str) -> Description {
        let mut settings = self.clone();
        // Ids differ by rank, so it is each step that compares what the groups match.
        for group in &mut settings.groups {
            group.parameters = ParamGroup::all();
        }
        let line = |(name, value): (String, Value)| format!("{name} {value}").replace('"', "");
        let release = format!("burn-compress {}", env!("CARGO_PKG_VERSION"));
        Description(
            [release, purpose.into()]
                .into_iter()
                .chain(settings.to_map().into_iter().map(line))
                .collect(),
        )
    }
}
