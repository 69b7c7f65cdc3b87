//! Which codec each parameter gets, in each exchange.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use burn::module::ParamGroup;
use burn::optim::ModuleOptimizer;
use serde::{Deserialize, Serialize};

use super::{Contribution, Share, Shares};
use crate::codec::{Choice, Stage, Subject};
use crate::comm::Hosts;
use crate::model::{Parameter, probe};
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
    /// Whether each owner steps its own share. A lone worker's is the whole.
    pub is_sharded: bool,
    /// Under sharding, once a step or a load has seen the model.
    pub shares: Option<Arc<Shares>>,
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
        let shares = (self.shares.as_ref()).map_or(String::new(), |shares| {
            format!(" with shares {:08x}", shares.checksum())
        });
        if self.groups.is_empty() {
            return format!("{}{shares}", self.current());
        }
        let name = |parameter| self.compression_of(parameter).to_string();
        let names: Vec<_> = parameters.iter().map(name).collect();
        let hash = crc32fast::hash(names.join(" ").as_bytes());
        format!("{} with groups {hash:08x}{shares}", self.current())
    }

    /// The parameters' places in the next exchange.
    pub fn slots(&self, parameters: &[Parameter]) -> Vec<Slot> {
        self.slots_under(parameters, |parameter| {
            let (compression, shape, block) = (
                self.compression_of(parameter),
                &parameter.shape,
                self.sizes.block,
            );
            match self.is_sharded {
                true => compression.finer_if_thin(
                    parameter.precision(),
                    Subject {
                        shape,
                        block,
                        stage: Stage::PLAIN,
                    },
                ),
                false => compression,
            }
        })
    }

    /// Under sharding, their places on the way back. That comes after the optimizer, where signs cost next to nothing.
    pub(super) fn slots_back(&self, parameters: &[Parameter], is_exact: bool) -> Vec<Slot> {
        self.slots_under(parameters, |parameter| {
            match is_exact || self.compression_of(parameter) == Compression::none() {
                true => Compression::none(),
                false => Compression::signs(),
            }
        })
    }

    /// The values of each parameter that this rank steps.
    pub fn own_stripes(&self, parameters: &[Parameter]) -> Vec<Range<usize>> {
        let stripe = |slot: &Slot| match self.is_sharded {
            true => slot.own_stripe(self.rank),
            false => 0..slot.len(),
        };
        self.slots(parameters).iter().map(stripe).collect()
    }

    /// Who is to own what under sharding.
    pub fn shares_of(
        &self,
        parameters: &[Parameter],
        inner: &ModuleOptimizer,
    ) -> Option<Arc<Shares>> {
        let (rails, sizes) = (self.rails(parameters), (self.sizes, self.owners()));
        let may_be_cut = |one: &Parameter| probe::is_elementwise(inner, one);
        self.is_sharded
            .then(|| Shares::new(parameters, &rails, sizes, may_be_cut).into())
    }

    fn rails(&self, parameters: &[Parameter]) -> Vec<usize> {
        let count = self.hosts.as_ref().map_or(1, |hosts| hosts.rails());
        share_out(parameters.iter().map(Parameter::len), count)
    }

    fn slots_under(
        &self,
        parameters: &[Parameter],
        compression: impl Fn(&Parameter) -> Compression,
    ) -> Vec<Slot> {
        let spec = |parameter: &Parameter| TensorSpec {
            shape: parameter.shape.clone(),
            precision: parameter.precision(),
            codecs: self.codecs(parameter, compression(parameter)),
        };
        let (specs, owners) = (Vec::from_iter(parameters.iter().map(spec)), self.owners());
        let placed = self
            .shares
            .as_ref()
            .and_then(|shares| shares.slots(&specs, self.sizes, owners));
        let mut slots = placed.unwrap_or_else(|| Slot::list(specs.into_iter(), self.sizes, owners));
        if let Some(hosts) = &self.hosts {
            let host = hosts.host_of(self.rank);
            for (slot, rail) in slots.iter_mut().zip(self.rails(parameters)) {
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

    fn codecs(&self, parameter: &Parameter, compression: Compression) -> [Choice; 2] {
        let precision = parameter.precision();
        if parameter.len() < self.sizes.dense_below || self.owners() == 1 {
            return [Compression::none().plain(precision); 2];
        }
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
