//! The small exchange that opens a step. No state changes until all ranks have read it alike.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::limits::{self, SentSketch};
use super::summation::{StepFlags, plans_for_gpu};
use super::{Skip, Summation};
use crate::comm::{
    Call, Deal, Description, WeightRatio, check_deals, lock, odd_one_out, wrong_weights,
};
use crate::model::Parameter;
use crate::{Error, Result, Worker};

/// What one rank tells the others.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Offer {
    /// Tells apart the optimizers that share a worker.
    pub optimizer: u32,
    pub step: u64,
    /// Whether a delayed mean has yet to reach the model.
    pub is_behind: bool,
    /// A summary of the codecs, which warm-ups and `set_compression` change between steps.
    pub compression: String,
    /// The model's parameters, unless they are those that the ranks last agreed on.
    pub model: Option<Description>,
    pub rates: Vec<u64>,
    pub deals: Vec<Deal>,
    pub checksum: Option<u64>,
    /// `None` if the ranks count equally.
    pub samples: Option<u64>,
    pub earlier_samples: u64,
    pub samples_each: Vec<u64>,
    pub needs_no_samples: bool,
    /// One bit per parameter.
    pub has_values: Vec<u8>,
    /// The first parameter whose values this rank cannot send.
    pub non_finite: Option<usize>,
    pub is_on_gpu: bool,
    pub wish: Wish,
    /// Whether this rank has sent these very values during its backward pass.
    pub has_sent_early: bool,
    /// A checksum of the tensors that have no gradient and no rule.
    pub undeclared: u32,
    pub sketches: Vec<SentSketch>,
    /// For each parameter with a limit on its values, the largest magnitude as a multiple of that.
    pub fills: BTreeMap<usize, f64>,
    /// The largest magnitude in the values, if an outlier is to go uncompressed.
    pub peak: Option<f64>,
    pub gather_ratios: Vec<WeightRatio>,
    /// For each parameter whose weights the user has replaced, whether they have changed.
    pub replaced: BTreeMap<usize, bool>,
}

/// What a rank asks all to do after this step. The last outranks the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum Wish {
    #[default]
    GoOn,
    Pause,
    Stop,
}

impl Offer {
    fn weight(&self) -> f64 {
        self.samples.unwrap_or(1) as f64 + self.earlier_samples as f64
    }

    fn weight_in(&self, parameter: usize) -> f64 {
        (self.samples_each.get(parameter)).map_or(self.weight(), |&samples| samples as f64)
    }
}

/// The share of `own` among `offers`. If none has samples, they count equally.
fn share_among<'a>(own: &Offer, offers: impl Iterator<Item = &'a Offer> + Clone) -> f64 {
    match offers.clone().map(Offer::weight).sum::<f64>() {
        0.0 => 1.0 / offers.count() as f64,
        total => own.weight() / total,
    }
}

/// The same for one parameter. If none has samples of that, they count as in the whole step.
fn share_in<'a>(
    parameter: usize,
    own: &Offer,
    offers: impl Iterator<Item = &'a Offer> + Clone,
) -> f64 {
    match offers
        .clone()
        .map(|offer| offer.weight_in(parameter))
        .sum::<f64>()
    {
        0.0 => share_among(own, offers),
        total => own.weight_in(parameter) / total,
    }
}

/// For each parameter that has samples of its own, what turns the share of `own` into its share of those.
fn corrections(own: &Offer, offers: &[Offer]) -> BTreeMap<usize, f64> {
    let share = share_among(own, offers.iter());
    let correction = |index: usize| {
        let factor = share_in(index, own, offers.iter()) / share;
        factor.is_finite().then_some((index, factor))
    };
    let lens = offers.iter().map(|offer| offer.samples_each.len());
    (0..lens.max().unwrap_or(0))
        .filter_map(correction)
        .collect()
}

/// The model that all ranks last showed each other.
pub(super) type AgreedModel = Arc<Mutex<Description>>;

/// A step that this rank is ready for. It holds all that it needs, so any thread can agree on it.
pub(crate) struct Proposal {
    pub(super) call: Call,
    /// How many ranks the slots are for.
    pub(super) ranks: usize,
    pub(super) parameters: Vec<Parameter>,
    pub(super) agreed_model: AgreedModel,
    /// Whether each rank's values are scaled by its share.
    pub(super) is_mean: bool,
    pub(super) undeclared: Vec<(String, u64)>,
    pub(super) prepared: Result<(Offer, Summation)>,
}

pub(crate) enum Outcome {
    Skipped(Skip),
    Agreed(Box<Summation>),
}

impl Proposal {
    /// Says how many dense exchanges its sum saves, for the statistics.
    pub fn in_place_of(mut self, steps: u64) -> Self {
        if let Ok((_, summation)) = &mut self.prepared {
            summation.dense_exchanges = steps;
        }
        self
    }

    /// Waits for the device, so that another thread can take the values.
    pub(super) fn released(self) -> Self {
        let release = |(offer, own): (Offer, Summation)| Ok((offer, own.released()?));
        Self {
            prepared: self.prepared.and_then(release),
            ..self
        }
    }

    /// Collective. It touches no tensor, since it may run on a thread that waits for no device.
    pub fn agree(self, worker: &Worker) -> Result<Outcome> {
        let mut summation = None;
        let offer = self.prepared.and_then(|(mut offer, own)| {
            offer.is_on_gpu = plans_for_gpu(&own.device, worker);
            offer.deals = worker.deals();
            summation = Some(Box::new(own));
            check_size(self.ranks, worker).map(|()| offer)
        });
        let offers = compare(self.call, offer, &self.agreed_model, worker)?;
        let mut summation = summation.expect("an error would have come back");

        let fits = |offer: &Offer| offer.has_values.len() == self.parameters.len().div_ceil(8);
        if let Some(sender) = offers.iter().position(|offer| !fits(offer)) {
            let misfit = Error::bytes_from(sender, "the gradients do not fit the model");
            return worker.abort_on_error(Err(misfit));
        }
        let non_finite: Vec<_> = offers.iter().map(|offer| offer.non_finite).collect();
        if let Some(skip) =
            worker.abort_on_error(Skip::for_non_finite(&non_finite, &self.parameters))?
        {
            return Ok(Outcome::Skipped(skip));
        }
        if offers
            .iter()
            .any(|offer| offer.undeclared != offers[0].undeclared)
        {
            refuse_undeclared(&worker.all_gather(Call::Merge, Ok(self.undeclared))?)?;
        }
        check_gathers(&offers)?;
        let has_changed = |index| {
            offers
                .iter()
                .any(|offer| offer.replaced.get(&index) == Some(&true))
        };
        let replaced: Vec<usize> = (0..self.parameters.len())
            .filter(|&index| has_changed(index))
            .collect();
        if replaced.is_empty()
            && offers
                .iter()
                .all(|offer| offer.samples == Some(0) && !offer.needs_no_samples)
        {
            return Ok(Outcome::Skipped(Skip::NoSamples));
        }

        let is_active = |(index, parameter): (usize, &Parameter)| {
            let has_values = |offer: &Offer| offer.has_values[index / 8] >> (index % 8) & 1 == 1;
            parameter.len() > 0 && offers.iter().any(has_values)
        };
        summation.schedule.active = self.parameters.iter().enumerate().map(is_active).collect();
        summation.schedule.has_gpu = offers.iter().any(|offer| offer.is_on_gpu);
        summation.flags = StepFlags {
            is_last: offers.iter().any(|offer| offer.wish == Wish::Stop),
            pauses: offers.iter().any(|offer| offer.wish == Wish::Pause),
            replicas_differ: offers
                .iter()
                .any(|offer| offer.checksum != offers[0].checksum),
        };
        summation.was_sent_early = offers.iter().all(|offer| offer.has_sent_early);
        let own = &offers[worker.rank()];
        if self.is_mean {
            summation.weighting.scale = share_among(own, offers.iter());
            summation.corrections = corrections(own, &offers);
            let sketches = offers
                .iter()
                .map(|offer| (share_among(offer, offers.iter()), &offer.sketches[..]));
            summation.clipping.agree(limits::estimates(sketches));
            let fills = offers
                .iter()
                .map(|offer| (share_among(offer, offers.iter()), &offer.fills));
            summation.clipping.bypass_value_limits(fills);
        }
        if let Some(peak) = offers
            .iter()
            .filter_map(|offer| offer.peak)
            .reduce(f64::max)
            && summation.clipping.is_outlier(peak)
        {
            summation.clipping.exact.extend(0..self.parameters.len());
        }
        for index in replaced {
            let editors = offers
                .iter()
                .filter(|offer| offer.replaced.contains_key(&index));
            summation
                .replaced
                .insert(index, share_in(index, own, editors));
        }
        Ok(Outcome::Agreed(summation))
    }
}

/// `all` has each rank's paths and checksums of the tensors that have no gradient and no rule.
pub(crate) fn refuse_undeclared(all: &[Vec<(String, u64)>]) -> Result<()> {
    let mut firsts = BTreeMap::new();
    for (rank, (path, checksum)) in
        (all.iter().enumerate()).flat_map(|(rank, own)| own.iter().map(move |one| (rank, one)))
    {
        let &mut (first, usual) = firsts.entry(path).or_insert((rank, checksum));
        if usual != checksum {
            let reason = format!(
                "has no gradient, and differs between ranks {first} and {rank}; say what it means with \
                 `with_state(\"{path}\", rule)`, where the rule is `StateRule::Mean` as for a codebook, `Sum` \
                 as for a counter, `First` for rank 0's, or `Own` as for a recurrent memory. If nothing \
                 changes it, a `broadcast` is missing"
            );
            return Err(Error::parameter(path, reason));
        }
    }
    Ok(())
}

fn check_gathers(offers: &[Offer]) -> Result<()> {
    let is_right = |own: &Offer, &(rank, ratio): &WeightRatio| {
        let actual = offers.get(rank).map_or(f64::NAN, Offer::weight) / own.weight();
        // With no weight on either side, the gradient counts for nothing.
        ratio.is_finite() && (ratio - actual).abs() <= 1e-9 * ratio || actual.is_nan()
    };
    let fits = |own: &Offer| own.gather_ratios.iter().all(|ratio| is_right(own, ratio));
    offers
        .iter()
        .all(fits)
        .then_some(())
        .ok_or_else(wrong_weights)
}

/// Another optimizer on the same worker may have gone on with fewer ranks.
pub(super) fn check_size(ranks: usize, worker: &Worker) -> Result<()> {
    if ranks == worker.size() {
        return worker.refuse_outsider();
    }
    let reason = format!(
        "it was made for {ranks} ranks, and {} are left; call `recover` on every optimizer, and \
         make each `AllReduce` anew",
        worker.size()
    );
    Err(Error::setting("optimizer", reason))
}

/// Collective. Every rank's offer, if all are taking the same step with the same model.
pub(super) fn compare(
    call: Call,
    offer: Result<Offer>,
    agreed_model: &AgreedModel,
    worker: &Worker,
) -> Result<Vec<Offer>> {
    let mut offers = worker.all_gather(call, offer)?;
    let mut agreed_model = lock(agreed_model);
    check_alike(&offers, &agreed_model)?;
    if let Some(new) = offers[worker.rank()].model.take() {
        *agreed_model = new;
    }
    Ok(offers)
}

pub(super) fn to_bits(flags: impl ExactSizeIterator<Item = bool>) -> Vec<u8> {
    let mut bytes = vec![0; flags.len().div_ceil(8)];
    for (index, flag) in flags.enumerate() {
        bytes[index / 8] |= u8::from(flag) << (index % 8);
    }
    bytes
}

fn check_alike(offers: &[Offer], agreed_model: &Description) -> Result<()> {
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
    check_deals(offers.iter().map(|offer| &offer.deals[..]))?;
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
    )
}
