//! Clips by the norm of all gradients together, and keeps the residuals clear of what any clipping
//! takes from the mean.

use std::collections::HashMap;

use burn::grad_clipping::GradientClipping;
use burn::optim::ModuleOptimizer;
use burn::tensor::Shape;

use crate::Result;
use crate::collective::{Contribution, NormRatio, Policy};
use crate::model::{Flat, Parameter, probe};
use crate::ops::scan::{norms, total_norm};
use crate::reduce::Slot;

pub(crate) struct Clipping {
    /// The limit on the norm of all gradients together.
    limit: Option<f64>,
    /// Without a mean gradient, each rank clips its own.
    has_mean_gradient: bool,
    /// Whether the inner optimizer steps on each rank's own gradients, before any codec.
    is_local: bool,
    pub last_norm: Option<f64>,
    /// By path, whether the inner optimizer clips that parameter. One of its groups may not.
    is_clipped: HashMap<String, bool>,
}

impl Clipping {
    pub fn new(limit: Option<f64>, has_mean_gradient: bool, is_local: bool) -> Self {
        Self {
            limit,
            has_mean_gradient,
            is_local,
            last_norm: None,
            is_clipped: HashMap::new(),
        }
    }

    /// Clips this rank's gradients, or tells the other ranks how far they are over the limit.
    pub fn before_sum(
        &mut self,
        own: &mut Contribution,
        inner: &ModuleOptimizer,
        policy: &Policy,
        parameters: &[Parameter],
    ) -> Result<()> {
        match self.limit {
            Some(limit) if !self.has_mean_gradient => {
                let norm = *self.last_norm.insert(total_norm(&own.values)?);
                // The step finds what is not finite, and skips.
                if norm.is_finite() && norm > limit {
                    scale(own.values_to_change(), limit / norm);
                }
            }
            Some(limit) if policy.slots(parameters).iter().any(Slot::is_lossy) => {
                own.norm_ratios
                    .extend(ratio_over(None, total_norm(&own.values)?, limit));
            }
            None if !self.is_local => self.anticipate(own, inner, policy, parameters)?,
            _ => {}
        }
        Ok(())
    }

    /// `divisor` is what the ranks have divided their gradients by.
    pub fn after_sum(&mut self, means: &mut Flat, divisor: Option<f64>) -> Result<()> {
        if let Some(limit) = self.limit.filter(|_| self.has_mean_gradient) {
            let norm = total_norm(means)?;
            self.last_norm = Some(norm * divisor.unwrap_or(1.0));
            if norm > limit {
                scale(means, limit / norm);
            }
        }
        Ok(())
    }

    /// Keeps out of the residuals what the inner optimizer's clipping of each tensor will take.
    fn anticipate(
        &mut self,
        own: &mut Contribution,
        inner: &ModuleOptimizer,
        policy: &Policy,
        parameters: &[Parameter],
    ) -> Result<()> {
        let Some(clipping) = inner.grad_clipping() else {
            return Ok(());
        };
        let (GradientClipping::Value(limit) | GradientClipping::Norm(limit)) = *clipping;
        let (limit, is_by_norm) = (
            f64::from(limit),
            matches!(clipping, GradientClipping::Norm(_)),
        );
        // One rank's value of this size takes the mean to twice the limit.
        let bound = 2.0 * limit * policy.ranks as f64;
        let mut suspects: Flat = vec![None; parameters.len()];
        for (index, slot) in policy.slots(parameters).iter().enumerate() {
            let largest = own.largest[index].filter(|largest| largest.is_finite());
            let may_exceed = largest.is_some_and(|largest| match is_by_norm {
                true => largest * (slot.len() as f64).sqrt() > limit,
                false => largest > bound,
            });
            if may_exceed && slot.is_lossy() && self.clips(inner, &parameters[index], limit) {
                if is_by_norm {
                    suspects[index] = own.values[index].clone();
                } else {
                    let values = &mut own.values_to_change()[index];
                    *values = values.take().map(|values| values.clamp(-bound, bound));
                }
            }
        }
        let norms = norms(&suspects)?.into_iter().enumerate();
        (own.norm_ratios)
            .extend(norms.filter_map(|(index, norm)| ratio_over(Some(index), norm?, limit)));
        Ok(())
    }

    /// The inner optimizer clips a parameter if gradients of two sizes, both over the limit, have the same effect.
    fn clips(&mut self, inner: &ModuleOptimizer, parameter: &Parameter, limit: f64) -> bool {
        let effect = |gradient| {
            let shape = Shape::from(vec![2; parameter.shape.num_dims()]);
            let (weights, stepped) = probe::first_step(inner, parameter, shape, gradient)?;
            Some((weights, stepped.into_bytes().ok()?.to_vec()))
        };
        let test = || effect(2.0 * limit).is_some_and(|first| Some(first) == effect(8.0 * limit));
        *self
            .is_clipped
            .entry(parameter.path.clone())
            .or_insert_with(test)
    }
}

fn ratio_over(parameter: Option<usize>, norm: f64, limit: f64) -> Option<NormRatio> {
    let ratio = norm / limit;
    (ratio > 1.0 && ratio.is_finite()).then_some(NormRatio { parameter, ratio })
}

fn scale(flat: &mut Flat, factor: f64) {
    for tensor in flat {
        *tensor = tensor.take().map(|tensor| tensor * factor);
    }
}
