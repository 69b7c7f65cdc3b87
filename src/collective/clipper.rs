//! Clips the mean, and keeps a huge gradient's coding error out of the residuals.
//!
//! That error would arrive in later steps, where no clipping tells it from a gradient. So gradients
//! whose mean is far over a limit are divided by a *unit* before they are encoded, and their mean is
//! multiplied by it again. A unit stays while it roughly fits, so a backward pass can use the last one.

use std::collections::{BTreeMap, BTreeSet};
use std::f64::consts::SQRT_2;

use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::limits::{Estimate, Limits, Scope};
use crate::Result;
use crate::model::Flat;
use crate::ops::scan::{largest, norms};

/// A unit stays until it is wrong by this factor.
const UNIT_SLACK: f64 = 4.0;
/// A decoded mean whose norm is within this factor of the estimate has the better norm of the two.
const SKETCH_SLACK: f64 = 1.15;
/// With no limit known, gradients are an outlier if they are this many times their recent peak.
const OUTLIER: f64 = 32.0;
/// How slowly the recent peak forgets.
const PEAK_DECAY: f64 = 0.9;

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Unit {
    /// What the values are divided by.
    pub size: f64,
    /// Their mean's norm after that, as a multiple of the limit.
    pub fill: f64,
}

impl Unit {
    const ONE: Self = Self {
        size: 1.0,
        fill: 1.0,
    };
}

/// A scope that is under its limit has none.
pub(crate) type Units = BTreeMap<Scope, Unit>;

/// Dividing by it changes no bit of a tensor that goes uncompressed.
fn nearest_power_of_two(value: f64) -> f64 {
    f64::from_bits((value * SQRT_2).to_bits() >> 52 << 52)
}

/// The state is the same on every rank.
#[derive(Clone, Default)]
pub(crate) struct Clipper {
    pub units: Units,
    /// The largest magnitude in the recent gradients, if the user may clip them unseen.
    pub peak: f64,
    /// The coding error that would have taken a mean over the inner optimizer's limit. Later means have it.
    pub deferred: Flat,
    pub last_norm: Option<f64>,
}

/// How one sum is clipped.
#[derive(Clone, Default)]
pub(crate) struct Terms {
    pub(super) limits: Limits,
    /// The parameters that go uncompressed.
    pub(super) exact: BTreeSet<usize>,
    /// Without a mean gradient, the units themselves clip, and nothing multiplies back.
    pub(super) has_mean: bool,
    pub(super) units: Units,
    pub(super) peak: f64,
    estimates: BTreeMap<Scope, Estimate>,
}

impl Terms {
    pub(super) fn agree(&mut self, estimates: BTreeMap<Scope, Estimate>) {
        let (last, mut whole_excess) = (std::mem::take(&mut self.units), 1.0);
        // The limit on all parameters comes first, and the others see what it leaves.
        for (&scope, limit) in &self.limits.norms {
            let norm = estimates.get(&scope).map_or(0.0, |estimate| estimate.norm);
            let excess = (norm / whole_excess / limit).clamp(1.0, 1e30);
            let Unit { size, fill } = last.get(&scope).copied().unwrap_or(Unit::ONE);
            let size = match self.has_mean {
                _ if excess == 1.0 => 1.0,
                true if (1.0 / UNIT_SLACK..=UNIT_SLACK).contains(&(excess / size)) => size,
                // The values keep about the size that they had, and so their weight beside the residuals.
                true => nearest_power_of_two(
                    excess / fill.clamp(SQRT_2 / UNIT_SLACK, UNIT_SLACK / SQRT_2),
                )
                .max(1.0),
                false => excess,
            };
            let fill = excess / size;
            self.units
                .extend((excess > 1.0).then_some((scope, Unit { size, fill })));
            if scope.is_none() {
                whole_excess = excess;
            }
        }
        self.estimates = estimates;
    }

    /// Only an exact mean shows which values are over a limit, so a parameter that may have one goes
    /// uncompressed. `offers` has each rank's weight in the mean, and its largest magnitudes over the limits.
    pub(super) fn bypass_value_limits<'a>(
        &mut self,
        offers: impl Iterator<Item = (f64, &'a BTreeMap<usize, f64>)>,
    ) {
        let mut bounds = BTreeMap::<usize, f64>::new();
        for (share, fills) in offers {
            for (&index, fill) in fills {
                *bounds.entry(index).or_default() += share * fill;
            }
        }
        // The limit on all parameters comes first.
        let whole = self.limits.norms.get(&None).zip(self.estimates.get(&None));
        let factor = whole.map_or(1.0, |(limit, mean)| {
            (SKETCH_SLACK * limit / mean.norm).min(1.0)
        });
        bounds.retain(|_, bound| factor * *bound > 1.0);
        self.exact.extend(bounds.into_keys());
    }

    /// Notes the ranks' largest magnitude, and says whether it is an outlier.
    pub(super) fn is_outlier(&mut self, peak: f64) -> bool {
        let is_outlier = self.peak > 0.0 && peak > OUTLIER * self.peak;
        // If the gradients stay so large, they soon count as usual.
        self.peak = if is_outlier {
            2.0 * self.peak
        } else {
            peak.max(PEAK_DECAY * self.peak)
        };
        is_outlier
    }

    /// The norm of a parameter's mean, and how far that is over its limit once it has been multiplied by `factor`.
    fn excess(&self, index: usize, factor: f64) -> Option<(f64, f64)> {
        let limit = *self.limits.norms.get(&Some(index))?;
        let norm = self.estimates.get(&Some(index))?.norm;
        Some((norm, factor * norm / limit)).filter(|&(_, excess)| excess > 1.0)
    }

    /// Whether the mean of a parameter is under its limit, once it has been multiplied by `factor`.
    /// A rank that has sent no sketch is under that limit.
    fn is_under(&self, index: usize, factor: f64) -> Option<f64> {
        let limit = *self.limits.norms.get(&Some(index))?;
        let Estimate { norm, share } = self
            .estimates
            .get(&Some(index))
            .copied()
            .unwrap_or_default();
        (factor * (norm + (1.0 - share) * limit) <= limit).then_some(limit)
    }
}

/// What the values of a parameter are divided by.
pub(super) fn unit_of(units: &Units, index: usize) -> f64 {
    [None, Some(index)]
        .iter()
        .filter_map(|scope| Some(units.get(scope)?.size))
        .product()
}

pub(super) fn times(values: Tensor<1>, factor: f64) -> Tensor<1> {
    if factor == 1.0 {
        values
    } else {
        values * factor
    }
}

impl Clipper {
    pub(super) fn terms(&self, has_mean: bool) -> Terms {
        Terms {
            has_mean,
            units: self.units.clone(),
            peak: self.peak,
            ..Terms::default()
        }
    }

    /// Gives the `means` of a sum their true size, as far as the limit on all of them allows.
    /// `whole_norm` turns the norm of this rank's means into that of all.
    pub(super) fn finish(
        &mut self,
        means: &mut Flat,
        terms: &Terms,
        whole_norm: impl FnOnce(f64) -> Result<f64>,
    ) -> Result<()> {
        (self.units, self.peak) = (terms.units.clone(), terms.peak);
        let estimate = terms.estimates.get(&None).map(|estimate| estimate.norm);
        if !terms.has_mean {
            self.last_norm = estimate.or(self.last_norm);
            return Ok(());
        }
        let mut factor = 1.0;
        if let Some(limit) = terms.limits.norms.get(&None).copied() {
            let norm = match estimate {
                Some(estimate) if estimate <= limit => estimate,
                _ => {
                    let whole = |(index, norm): (usize, Option<f64>)| {
                        Some(norm? * unit_of(&self.units, index))
                    };
                    let decoded = norms(means)?
                        .into_iter()
                        .enumerate()
                        .filter_map(whole)
                        .fold(0.0, f64::hypot);
                    let decoded = whole_norm(decoded)?;
                    let is_far = |estimate: &f64| {
                        !(1.0 / SKETCH_SLACK..=SKETCH_SLACK).contains(&(decoded / estimate))
                    };
                    estimate.filter(is_far).unwrap_or(decoded)
                }
            };
            (self.last_norm, factor) = (Some(norm), (limit / norm).min(1.0));
        }
        // The inner optimizer would raise to its limit the little that top-K has sent of a huge mean.
        let excesses = Vec::from_iter((0..means.len()).map(|index| terms.excess(index, factor)));
        let over: Flat = means
            .iter()
            .zip(&excesses)
            .map(|(mean, excess)| excess.and_then(|_| mean.clone()))
            .collect();
        for (index, (mean, decoded)) in means.iter_mut().zip(norms(&over)?).enumerate() {
            let mut factor = factor * unit_of(&self.units, index);
            if let Some((decoded, (estimate, excess))) = decoded.zip(excesses[index])
                && decoded * unit_of(&self.units, index) * SKETCH_SLACK < estimate
            {
                factor /= excess;
            }
            *mean = mean.take().map(|mean| times(mean, factor));
        }
        self.defer(means, terms, factor)
    }

    /// The inner optimizer would cut off a coding error for good, and its opposite would arrive later.
    fn defer(&mut self, means: &mut Flat, terms: &Terms, factor: f64) -> Result<()> {
        self.deferred.resize(means.len(), None);
        let (mut by_norm, mut by_value) = (vec![None; means.len()], vec![None; means.len()]);
        for (index, (mean, deferred)) in means.iter_mut().zip(&mut self.deferred).enumerate() {
            if mean.is_some() && !terms.exact.contains(&index) {
                *mean = mean
                    .take()
                    .into_iter()
                    .chain(deferred.take())
                    .reduce(Tensor::add);
                by_norm[index] = terms.is_under(index, factor).and_then(|_| mean.clone());
                by_value[index] = terms.limits.values.get(&index).and_then(|_| mean.clone());
            }
        }
        for (index, norm) in norms(&by_norm)?.into_iter().enumerate() {
            if let Some(((norm, limit), mean)) =
                (norm.zip(terms.is_under(index, factor))).zip(by_norm[index].take())
                && norm > limit
            {
                self.deferred[index] = Some(mean.clone() * (1.0 - limit / norm));
                means[index] = Some(mean * (limit / norm));
            }
        }
        for (index, largest) in largest(&by_value)?.into_iter().enumerate() {
            if let Some(((largest, &limit), mean)) =
                (largest.zip(terms.limits.values.get(&index))).zip(by_value[index].take())
                && largest > limit
            {
                let clipped = mean.clone().clamp(-limit, limit);
                self.deferred[index] = Some(mean - clipped.clone());
                means[index] = Some(clipped);
            }
        }
        Ok(())
    }
}
