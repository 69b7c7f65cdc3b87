//! The values of the settings, their limits, and what follows from them.

use burn::module::ParamGroup;
use serde::{Deserialize, Serialize};

use crate::comm::Description;
use crate::layout::{Columns, Precision, Version};
use crate::optim::parameters::Parameter;
use crate::reduce::Sizes;
use crate::{Compression, Error, Method, Result, ValueFormat};

const MAX_BLOCK_SIZE: usize = 1 << 16;
const MAX_BUCKET_SIZE: usize = 1 << 28;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(in crate::optim) struct Settings {
    version: Version<1>,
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
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(in crate::optim) struct Group {
    pub parameters: ParamGroup,
    pub compression: Compression,
}

impl Group {
    fn has(&self, parameter: &Parameter) -> bool {
        self.parameters
            .matches(&parameter.id, Some(&parameter.path))
    }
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
        }
    }
}

impl Settings {
    /// Without what belongs to an optimizer.
    pub fn for_plain_tensors(self) -> Self {
        let Self {
            compression,
            dense_warmup,
            residual_decay,
            top_k_values,
            gather_quota,
            density_warmup,
            dense_below,
            block_size,
            bucket_size,
            ..
        } = self;
        Self {
            compression,
            dense_warmup,
            residual_decay,
            top_k_values,
            gather_quota,
            density_warmup,
            dense_below,
            block_size,
            bucket_size,
            ..Self::default()
        }
    }

    pub fn sizes(&self) -> Sizes {
        Sizes {
            block: self.block_size,
            dense_below: self.dense_below,
            bucket: self.bucket_size,
        }
    }

    /// The compression outside any group, after `exchanges` exchanges.
    pub fn compression_at(&self, exchanges: u64) -> Compression {
        match (
            exchanges.checked_sub(self.dense_warmup),
            self.density_warmup,
        ) {
            (None, _) => Compression::none(),
            (Some(_), 0) => self.compression,
            (Some(since), warmup) => self.compression.warming_up(since as f64 / warmup as f64),
        }
    }

    /// That of the last group that has `parameter`.
    pub fn group_compression(&self, parameter: &Parameter) -> Option<Compression> {
        self.groups
            .iter()
            .rfind(|group| group.has(parameter))
            .map(|group| group.compression)
    }

    /// A misspelt path, or an id from another process, would otherwise go unnoticed.
    pub fn check_groups(&self, parameters: &[Parameter]) -> Result<()> {
        match self
            .groups
            .iter()
            .position(|group| !parameters.iter().any(|parameter| group.has(parameter)))
        {
            Some(index) => Err(Error::setting(
                "groups",
                format!(
                    "group {index} matches no parameter, such as `{}`",
                    parameters[0].path
                ),
            )),
            None => Ok(()),
        }
    }

    /// A tensor's codecs for its stripes and for their sums.
    pub fn stages(
        &self,
        compression: Compression,
        len: usize,
        precision: Precision,
        ranks: usize,
    ) -> [Compression; 2] {
        if len < self.dense_below || ranks == 1 {
            return [Compression::none(); 2];
        }
        let columns = Columns::blocks(len, self.block_size);
        [1, self.gather_quota.min(ranks)]
            .map(|times| compression.fitted(&columns, precision, self.top_k_values, times))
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
        if self.method == Method::OneBitAdam && self.dense_warmup == 0 {
            let reason = "1-bit Adam learns its variance there; try a sixth of the run";
            return Err(Error::setting("dense_warmup", reason));
        }
        Ok(())
    }

    pub fn describe(&self, purpose: &str) -> Description {
        // Destructured, so that a new setting cannot be left out.
        macro_rules! describe {
            ($($name:ident)*) => {{
                let Self { version: _, compression, groups, $($name),* } = self;
                // Ids differ by rank, so it is each step that compares what the groups match.
                let groups: Vec<_> = groups.iter().map(|group| group.compression.to_string()).collect();
                Description(vec![
                    format!("burn-compress {}", env!("CARGO_PKG_VERSION")),
                    purpose.into(),
                    format!("compression {compression}"),
                    format!("groups {groups:?}"),
                    $(format!("{} {:?}", stringify!($name), $name)),*
                ])
            }};
        }
        describe!(
            method dense_warmup residual_decay local_steps outer_momentum outer_rate adam_betas
            adam_epsilon delay local_momentum top_k_values gather_quota density_warmup dense_below
            block_size bucket_size max_skipped_steps replica_check
        )
    }
}
