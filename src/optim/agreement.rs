//! The small exchange that opens a step. No state changes until all ranks have read it alike.

use serde::{Deserialize, Serialize};

use super::Skip;
use super::parameters::Parameter;
use crate::comm::{Description, odd_one_out};
use crate::{Error, Result};

/// What one rank brings to a step.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Offer {
    /// Tells apart the optimizers that share a worker.
    pub optimizer: u32,
    pub step: u64,
    /// Whether a delayed mean has yet to reach the model.
    pub is_behind: bool,
    /// It can change from step to step.
    pub compression: String,
    /// Sent only if it is not the one that the ranks last agreed on.
    pub model: Option<Description>,
    /// The bits of each distinct learning rate, where the caller gave them.
    pub rates: Vec<u64>,
    /// Of the weights that the last step updated, when a check is due.
    pub checksum: Option<u64>,
    /// `None` if the ranks count equally.
    pub samples: Option<u64>,
    /// One bit per parameter.
    pub has_gradient: Vec<u8>,
    /// The first parameter whose gradient cannot be sent.
    pub non_finite: Option<usize>,
}

pub(super) enum Verdict {
    Skip(Skip),
    Reduce {
        /// The parameters with a gradient on any rank.
        active: Vec<bool>,
        /// This rank's weight in the mean.
        share: f64,
    },
}

pub(super) fn to_bits(flags: impl ExactSizeIterator<Item = bool>) -> Vec<u8> {
    let mut bytes = vec![0; flags.len().div_ceil(8)];
    for (index, flag) in flags.enumerate() {
        bytes[index / 8] |= u8::from(flag) << (index % 8);
    }
    bytes
}

/// Checks that all ranks are taking the same step with the same model.
pub(super) fn check_alike(offers: &[Offer], agreed_model: &Description) -> Result<()> {
    odd_one_out(
        offers,
        |offer| offer.optimizer,
        |odd, usual| format!("it is stepping optimizer {odd}, not {usual}, in order of creation"),
    )?;
    odd_one_out(
        offers,
        |offer| offer.model.as_ref().unwrap_or(agreed_model),
        |odd, usual| odd.difference(usual),
    )?;
    odd_one_out(
        offers,
        |offer| offer.step,
        |odd, usual| format!("it has taken {odd} steps, not {usual}"),
    )?;
    odd_one_out(
        offers,
        |offer| offer.is_behind,
        |_, _| "only one of them holds a delayed gradient".into(),
    )?;
    odd_one_out(
        offers,
        |offer| &offer.compression,
        |odd, usual| format!("its compression is now {odd}, not {usual}"),
    )?;
    odd_one_out(
        offers,
        |offer| offer.samples.is_some(),
        |_, _| "only one of them gives a sample count".into(),
    )?;
    odd_one_out(
        offers,
        |offer| &offer.rates,
        |odd, usual| {
            let rates = |bits: &[u64]| bits.iter().copied().map(f64::from_bits).collect::<Vec<_>>();
            format!(
                "its learning rates are {:?}, not {:?}",
                rates(odd),
                rates(usual)
            )
        },
    )?;
    odd_one_out(
        offers,
        |offer| offer.checksum,
        |_, _| {
            "its weights are not the same; call `broadcast` before training, and give every rank the \
         same inner optimizer and the same kind of device"
            .into()
        },
    )
}

/// What every rank does with offers that are alike.
pub(super) fn decide(offers: &[Offer], rank: usize, parameters: &[Parameter]) -> Result<Verdict> {
    let fits = |offer: &Offer| {
        offer.has_gradient.len() == parameters.len().div_ceil(8)
            && offer
                .non_finite
                .is_none_or(|index| index < parameters.len())
    };
    if let Some(sender) = offers.iter().position(|offer| !fits(offer)) {
        return Err(Error::bytes_from(
            sender,
            "the gradients do not fit the model",
        ));
    }

    if let Some(index) = offers.iter().find_map(|offer| offer.non_finite) {
        let ranks = (0..offers.len()).filter(|&rank| offers[rank].non_finite.is_some());
        let (ranks, path) = (ranks.collect(), parameters[index].path.clone());
        return Ok(Verdict::Skip(Skip::NonFinite { ranks, path }));
    }

    let weight = |offer: &Offer| offer.samples.unwrap_or(1) as f64;
    let total: f64 = offers.iter().map(weight).sum();
    if total == 0.0 {
        return Ok(Verdict::Skip(Skip::NoSamples));
    }
    let is_active = |(index, parameter): (usize, &Parameter)| {
        let has_gradient = |offer: &Offer| offer.has_gradient[index / 8] >> (index % 8) & 1 == 1;
        parameter.len() > 0 && offers.iter().any(has_gradient)
    };
    Ok(Verdict::Reduce {
        active: parameters.iter().enumerate().map(is_active).collect(),
        share: weight(&offers[rank]) / total,
    })
}
