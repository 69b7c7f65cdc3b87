//! The values of the settings, their limits, and what follows from them.

use burn::module::ParamGroup;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::collective::{Group, Policy, Reducer};
use crate::comm::Description;
use crate::layout::Version;
use crate::method::Algorithm;
use crate::method::delayed::Delayed;
use crate::method::gradients::Gradients;
use crate::method::one_bit_adam::OneBitAdam;
use crate::method::updates::Updates;
use crate::reduce::Sizes;
use crate::{Compression, Error, Method, Result, ValueFormat, Worker};

const MAX_BLOCK_SIZE: usize = 1 << 16;
const MAX_BUCKET_SIZE: usize = 1 << 28;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(in crate::optim) struct Settings {
    version: Version<2>,
    pub compression: Compression,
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
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            version: Version,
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
        }
    }
}

impl Settings {
    /// Without what belongs to an optimizer.
    pub fn for_plain_tensors(self) -> Self {
        Self {
            compression: self.compression,
            dense_warmup: self.dense_warmup,
            residual_decay: self.residual_decay,
            top_k_values: self.top_k_values,
            gather_quota: self.gather_quota,
            density_warmup: self.density_warmup,
            dense_below: self.dense_below,
            block_size: self.block_size,
            bucket_size: self.bucket_size,
            ..Self::default()
        }
    }

    pub fn algorithm(&self) -> Box<dyn Algorithm> {
        match self.method {
            Method::Gradients if self.delay => Box::new(Delayed::new(self.delayed_agreement)),
            Method::Gradients => Box::new(Gradients),
            Method::Updates => Box::new(Updates::new(
                self.local_steps,
                self.outer_momentum,
                self.outer_rate,
            )),
            Method::OneBitAdam => Box::new(OneBitAdam::new(
                self.adam_betas,
                self.adam_epsilon,
                self.dense_warmup,
            )),
        }
    }

    /// Collective. `purpose` must be the same on every rank, like the settings.
    pub fn reducer(&self, purpose: &str, worker: &Worker) -> Result<Reducer> {
        let policy = Policy {
            compression: self.compression,
            groups: self.groups.clone(),
            dense_warmup: self.dense_warmup,
            density_warmup: self.density_warmup,
            top_k_values: self.top_k_values,
            gather_quota: self.gather_quota,
            sizes: Sizes {
                block: self.block_size,
                dense_below: self.dense_below,
                bucket: self.bucket_size,
            },
            residual_decay: self.residual_decay,
            local_momentum: self.local_momentum,
            max_skipped_steps: self.max_skipped_steps,
            values_are_squared: self.method != Method::Gradients,
            ranks: worker.size(),
            chosen: None,
            exchanges: 0,
        };
        Reducer::new(
            policy,
            self.validate().map(|()| self.describe(purpose)),
            worker,
        )
    }

    /// Errors name a setting as its key in a file, which is also its `with_` method.
    pub fn validate(&self) -> Result<()> {
        for (name, value) in [
            ("residual_decay", self.residual_decay),
            ("outer_momentum", self.outer_momentum),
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
        self.validate_method()
    }

    /// A setting that the method would ignore is a mistake.
    fn validate_method(&self) -> Result<()> {
        let usual = Self::default();
        for (name, is_set, method) in [
            (
                "local_steps",
                self.local_steps != usual.local_steps,
                Method::Updates,
            ),
            (
                "outer_momentum",
                self.outer_momentum != usual.outer_momentum,
                Method::Updates,
            ),
            (
                "outer_rate",
                self.outer_rate != usual.outer_rate,
                Method::Updates,
            ),
            (
                "adam_betas",
                self.adam_betas != usual.adam_betas,
                Method::OneBitAdam,
            ),
            (
                "adam_epsilon",
                self.adam_epsilon != usual.adam_epsilon,
                Method::OneBitAdam,
            ),
            ("delay", self.delay, Method::Gradients),
            (
                "local_momentum",
                self.local_momentum != usual.local_momentum,
                Method::Gradients,
            ),
        ] {
            if is_set && self.method != method {
                let reason = format!("it is for the method {method}, not {}", self.method);
                return Err(Error::setting(name, reason));
            }
        }
        if self.delayed_agreement && !self.delay {
            return Err(Error::setting("delayed_agreement", "it needs `delay` too"));
        }
        if self.method == Method::OneBitAdam && self.dense_warmup == 0 {
            let reason = "1-bit Adam learns its variance there; try a sixth of the run";
            return Err(Error::setting("dense_warmup", reason));
        }
        Ok(())
    }

    /// A line for each setting.
    fn describe(&self, purpose: &str) -> Description {
        let mut settings = self.clone();
        // Ids differ by rank, so it is each step that compares what the groups match.
        for group in &mut settings.groups {
            group.parameters = ParamGroup::all();
        }
        let Ok(Value::Object(settings)) = serde_json::to_value(settings) else {
            unreachable!("the settings are a struct of plain data");
        };
        let line = |(name, value): (String, Value)| format!("{name} {value}").replace('"', "");
        let release = format!("burn-compress {}", env!("CARGO_PKG_VERSION"));
        Description(
            [release, purpose.into()]
                .into_iter()
                .chain(settings.into_iter().map(line))
                .collect(),
        )
    }
}
