//! The one table of which settings and calls go together.

use super::Settings;
use crate::Method::{self, Gradients, OneBitAdam, Outer, Updates};
use crate::collective::Policy;
use crate::model::Parameter;
use crate::{Compression, Error, Result};

/// The settings, with what calls have added to them.
struct Usage<'a> {
    settings: &'a Settings,
    /// The compression outside any group, which `set_compression` may have changed.
    compression: Compression,
    /// In a call of `backward`, whether any tensor goes at low rank.
    backward: Option<bool>,
}

/// What a setting or a call needs, and what happens without that.
enum Rule {
    /// It is refused under any method but these.
    OnlyFor(&'static [Method]),
    /// It is refused if this holds, for this reason.
    RefusedIf(bool, &'static str),
    /// If this holds, the step has the same bits and no overlap, and a warning gives this reason.
    NoOverlapIf(bool, &'static str),
}

impl Usage<'_> {
    /// Each row has the key that an error names, whether that is in use, and its rule.
    #[rustfmt::skip]
    fn table(&self) -> [(&'static str, bool, Rule); 23] {
        use Rule::{NoOverlapIf, OnlyFor, RefusedIf};
        let (own, usual) = (self.settings, Settings::default());
        let (is_auto, calls_backward) = (self.compression.is_auto(), self.backward.is_some());
        let has_auto_group = own.groups.iter().any(|group| group.compression.is_auto());
        let has_low_rank = self.compression.is_low_rank() || own.groups.iter().any(|group| group.compression.is_low_rank());
        [
            ("local_steps", own.local_steps != usual.local_steps, OnlyFor(&[Updates, Outer])),
            ("outer_momentum", own.outer_momentum() != 0.0, OnlyFor(&[Updates, Outer])),
            ("outer_rate", own.outer_rate != usual.outer_rate, OnlyFor(&[Updates, Outer])),
            ("adam_betas", own.adam_betas != usual.adam_betas, OnlyFor(&[OneBitAdam])),
            ("adam_epsilon", own.adam_epsilon != usual.adam_epsilon, OnlyFor(&[OneBitAdam])),
            ("overlap_steps", own.overlap_steps != 0, OnlyFor(&[Outer])),
            ("delay", own.delay, OnlyFor(&[Gradients])),
            ("local_momentum", own.local_momentum != 0.0, OnlyFor(&[Gradients])),
            ("compression", is_auto, RefusedIf(own.two_level, "auto's forecast is for one level; name a codec, or turn `two_level` off")),
            ("compression", is_auto, OnlyFor(&[Gradients])),
            ("groups", true, RefusedIf(has_auto_group, "auto picks one codec for all parameters outside the groups")),
            ("sharding", own.sharding, OnlyFor(&[Gradients])),
            ("sharding", own.sharding, RefusedIf(own.delay, "it has no delayed step; call `backward` to hide the way to the owners")),
            ("sharding", own.sharding, RefusedIf(own.local_momentum != 0.0, "put the momentum into the inner optimizer, and not into `local_momentum`")),
            ("sharding", own.sharding, RefusedIf(own.keep_zeros, "it has no mask; its default codec keeps zeros in the exact weights without `keep_zeros`")),
            ("sharding", own.sharding, RefusedIf(is_auto, "auto's forecast is for whole sums; name a codec")),
            ("sharding", own.sharding, RefusedIf(has_low_rank, "low rank gives every rank the whole sum; name another codec")),
            ("delayed_agreement", own.delayed_agreement, RefusedIf(!own.delay, "it needs `delay` too")),
            ("dense_warmup", own.method == OneBitAdam, RefusedIf(own.dense_warmup == 0, "1-bit Adam learns its variance there; try a sixth of the run")),
            ("call", calls_backward, OnlyFor(&[Gradients])),
            ("call", calls_backward, RefusedIf(own.delay, "`delay` hides the exchange behind the next step already")),
            ("call", calls_backward, NoOverlapIf(own.keep_zeros, "`keep_zeros` needs all gradients before the sum")),
            ("call", calls_backward, NoOverlapIf(self.backward == Some(true), "low rank has a sum of its own first, and few bytes to hide")),
        ]
    }

    /// The first refusal, or else the first reason why there is no overlap.
    fn check(&self) -> Result<Option<String>> {
        let method = self.settings.method;
        for (key, _, rule) in self.table().into_iter().filter(|&(_, is_used, _)| is_used) {
            match rule {
                Rule::OnlyFor(methods) if !methods.contains(&method) => {
                    let subject = match key {
                        "compression" => "auto",
                        "call" => "`backward`",
                        _ => "it",
                    };
                    let names = Vec::from_iter(methods.iter().map(Method::to_string)).join(" or ");
                    let reason = format!("{subject} is for the method {names}, not {method}");
                    return Err(Error::setting(key, reason));
                }
                Rule::RefusedIf(true, reason) => return Err(Error::setting(key, reason)),
                Rule::NoOverlapIf(true, reason) => return Ok(Some(reason.into())),
                _ => {}
            }
        }
        Ok(None)
    }
}

impl Settings {
    /// Refuses a setting that another one would make useless or wrong.
    pub fn check_combinations(&self, compression: Compression) -> Result<()> {
        Usage {
            settings: self,
            compression,
            backward: None,
        }
        .check()
        .map(drop)
    }

    /// Refuses a call of `backward`, or says why it cannot overlap, if it cannot.
    pub fn check_backward(
        &self,
        policy: &Policy,
        parameters: &[Parameter],
    ) -> Result<Option<String>> {
        let has_low_rank = policy
            .slots(parameters)
            .iter()
            .any(|slot| slot.low_rank().is_some());
        Usage {
            settings: self,
            compression: self.compression,
            backward: Some(has_low_rank),
        }
        .check()
    }
}
