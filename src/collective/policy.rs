//! Which codec each parameter gets, in each exchange.

use std::cmp::Reverse;
use std::sync::Arc;

use burn::module::ParamGroup;
use serde::{Deserialize, Serialize};

use super::{Contribution, Share};
use crate::codec::{Choice, Stage, Subject};
use crate::comm::Hosts;
use crate::model::Parameter;
use crate::reduce::{Seat, Sizes, Slot, TensorSpec, Weighting};
use crate::{Compression, Error, Result, ValueFormat};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Group {
    pub parameters: ParamGroup,
    pub compression: Compression,
}

impl Group {
    fn has(&self, parameter: &Parameter) -> bool {
        self.parameters
            .matches(&parameter.id, Some(&parameter.path))
    }
}

/// The settings of this layer. `CompressedOptimizerConfig` explains each.
#[derive(Clone)]
pub(crate) struct Policy {
    pub compression: Compression,
    pub groups: Vec<Group>,
    pub dense_warmup: u64,
    pub density_warmup: u64,
    pub top_k_values: ValueFormat,
    pub gather_quota: usize,
    pub sizes: Sizes,
    pub residual_decay: f64,
    pub local_momentum: f64,
    pub max_skipped_steps: u64,
    pub keeps_zeros: bool,
    /// Whether a sum gives the mean of the gradients themselves.
    pub has_mean_gradient: bool,
    /// Whether an optimizer squares the values before any codec has seen them.
    pub values_are_squared: bool,
    pub rank: usize,
    pub ranks: usize,
    /// With two levels, unless every rank has a host to itself.
    pub hosts: Option<Arc<Hosts>>,
    /// What `set_compression` or `auto` has put in place of `compression`.
    pub chosen: Option<Compression>,
    /// The sums so far, those before a restore included. The warm-ups follow this count.
    pub exchanges: u64,
}

impl Policy {
    /// The compression of the next exchange, outside any group.
    pub fn current(&self) -> Compression {
        let since = self.exchanges.checked_sub(self.dense_warmup);
        self.chosen
            .unwrap_or_else(|| match (since, self.density_warmup) {
                (None, _) => Compression::none(),
                (Some(_), 0) => self.compression,
                (Some(since), warmup) => self.compression.warming_up(since as f64 / warmup as f64),
            })
    }

    pub fn is_warming_up(&self) -> bool {
        self.chosen.is_none() && self.exchanges < self.dense_warmup
    }

    /// Each step of a dense warm-up has an exchange.
    pub fn steps_in_round(&self, local_steps: u64) -> u64 {
        if self.is_warming_up() { 1 } else { local_steps }
    }

    fn compression_of(&self, parameter: &Parameter) -> Compression {
        match self.groups.iter().rfind(|group| group.has(parameter)) {
            Some(group) if !self.is_warming_up() => group.compression,
            _ => self.current(),
        }
    }

    /// A misspelt path, or an id from another process, would otherwise go unnoticed.
    pub fn check_groups(&self, parameters: &[Parameter]) -> Result<()> {
        let is_empty = |group: &Group| !parameters.iter().any(|parameter| group.has(parameter));
        let Some(index) = self.groups.iter().position(is_empty) else {
            return Ok(());
        };
        let reason = format!(
            "group {index} matches no parameter, such as `{}`",
            parameters[0].path
        );
        Err(Error::setting("groups", reason))
    }

    /// A text that differs between ranks if any parameter's next compression does.
    pub(super) fn summary(&self, parameters: &[Parameter]) -> String {
        if self.groups.is_empty() {
            return self.current().to_string();
        }
        let name = |parameter| self.compression_of(parameter).to_string();
        let names: Vec<_> = parameters.iter().map(name).collect();
        let hash = crc32fast::hash(names.join(" ").as_bytes());
        format!("{} with groups {hash:08x}", self.current())
    }

    /// The parameters' places in the next exchange.
    pub fn slots(&self, parameters: &[Parameter]) -> Vec<Slot> {
        let spec = |parameter: &Parameter| TensorSpec {
            shape: parameter.shape.clone(),
            precision: parameter.precision(),
            codecs: self.codecs(parameter),
        };
        let mut slots = Slot::list(parameters.iter().map(spec), self.sizes, self.owners());
        if let Some(hosts) = &self.hosts {
            let host = hosts.host_of(self.rank);
            for (slot, rail) in slots.iter_mut().zip(share_out(
                parameters.iter().map(Parameter::len),
                hosts.rails(),
            )) {
                let is_leader = hosts.leader(host, rail) == self.rank;
                slot.seat = Some(Seat {
                    host,
                    rail,
                    is_leader,
                });
            }
        }
        slots
    }

    /// How many owners the stripes are shared among.
    pub(super) fn owners(&self) -> usize {
        self.hosts
            .as_ref()
            .map_or(self.ranks, |hosts| hosts.count())
    }

    /// The policy as it is after so many `exchanges`, with that `chosen` compression.
    pub fn after(&self, exchanges: u64, chosen: Option<Compression>) -> Self {
        Self {
            exchanges,
            chosen,
            ..self.clone()
        }
    }

    fn codecs(&self, parameter: &Parameter) -> [Choice; 2] {
        let precision = parameter.precision();
        if parameter.len() < self.sizes.dense_below || self.owners() == 1 {
            return [Compression::none().plain(precision); 2];
        }
        let compression = self.compression_of(parameter);
        let (shape, block) = (&parameter.shape, self.sizes.block);
        [1, self.gather_quota.min(self.owners())].map(|quota| {
            let stage = Stage {
                top_k_values: self.top_k_values,
                quota,
            };
            compression.fitted(
                precision,
                Subject {
                    shape,
                    block,
                    stage,
                },
            )
        })
    }

    /// The first parameter with a value that is not finite, or would overflow in its codec.
    pub fn first_non_finite(&self, own: &Contribution, slots: &[Slot]) -> Option<usize> {
        let growth = if own.share == Share::Whole {
            self.ranks as f64
        } else {
            1.0
        };
        own.largest.iter().zip(slots).position(|(largest, slot)| {
            largest.is_some_and(|largest| {
                largest.is_nan() || largest > self.largest_input(&slot.spec) / growth
            })
        })
    }

    /// How each rank weighs its values, before any agreement has given it a share.
    pub fn weighting(&self) -> Weighting {
        Weighting {
            scale: 1.0,
            momentum: self.local_momentum,
            decay: self.residual_decay,
        }
    }

    /// The largest magnitude that a tensor can bring without an overflow, which would spoil its residual.
    pub(super) fn largest_input(&self, spec: &TensorSpec) -> f64 {
        let [first, second] = spec.codecs.map(|choice| choice.codec().largest_input());
        if self.values_are_squared {
            // An overflow in Adam's variance would be for good.
            return first.min(second).min(spec.precision.max().sqrt() / 2.0);
        }
        // A velocity grows to this multiple of a steady gradient.
        first.min(second) * (1.0 - self.local_momentum)
    }
}

/// Which of `count` shares each tensor is in. From the largest down, each joins the lightest share.
pub(crate) fn share_out(lens: impl Iterator<Item = usize>, count: usize) -> Vec<usize> {
    let mut order: Vec<(usize, usize)> = lens.enumerate().collect();
    order.sort_by_key(|&(_, len)| Reverse(len));

    // Members break ties, so that no share is empty.
    let (mut loads, mut shares) = (vec![(0, 0); count], vec![0; order.len()]);
    for (index, len) in order {
        let lightest = (0..count).min_by_key(|&share| loads[share]);
        shares[index] = lightest.expect("there is a share");
        let (values, members) = &mut loads[shares[index]];
        (*values, *members) = (*values + len, *members + 1);
    }
    shares
}
