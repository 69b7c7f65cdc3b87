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

#[derive(Default)]
pub(super) struct Clipping {
    pub last_norm: Option<f64>,
    /// By path, whether the inner optimizer clips it. One of its groups may not.
    is_clipped: HashMap<String, bool>,
}

impl Clipping {
    /// For a method with no mean gradient.
    pub fn clip_own(&mut self, own: &mut Contribution, limit: f64) -> Result<()> {
        let norm = total_norm(&own.values)?;
        self.last_norm = Some(norm);
        // The step finds what is not finite, and skips.
        if norm.is_finite() {
            scale_to(&mut own.values, limit, norm);
            own.was_sent_early &= norm <= limit;
        }
        Ok(())
    }

    /// Tells the other ranks if this one's gradients are over the limit.
    pub fn report_norm(
        own: &mut Contribution,
        limit: f64,
        policy: &Policy,
        parameters: &[Parameter],
    ) -> Result<()> {
        if policy.slots(parameters).iter().any(Slot::is_lossy) {
            own.norm_ratios
                .extend(excess(None, total_norm(&own.values)?, limit));
        }
        Ok(())
    }

    /// `divisor` is what the ranks have divided their gradients by.
    pub fn clip_mean(&mut self, means: &mut Flat, limit: f64, divisor: Option<f64>) -> Result<()> {
        let norm = total_norm(means)?;
        let true_norm = norm * divisor.unwrap_or(1.0);
        self.last_norm = Some(true_norm);
        scale_to(means, limit, norm);
        Ok(())
    }

    /// Like [`report_norm`](Self::report_norm), for the clipping of each tensor by the inner optimizer.
    pub fn anticipate(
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
                let values = &mut own.values[index];
                if is_by_norm {
                    suspects[index] = values.clone();
                } else {
                    *values = values.take().map(|values| values.clamp(-bound, bound));
                    own.was_sent_early = false;
                }
            }
        }
        let norms = norms(&suspects)?.into_iter().enumerate();
        (own.norm_ratios)
            .extend(norms.filter_map(|(index, norm)| excess(Some(index), norm?, limit)));
        Ok(())
    }

    /// It does if gradients of two sizes, both over the limit, have the same effect.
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

fn excess(parameter: Option<usize>, norm: f64, limit: f64) -> Option<NormRatio> {
    let ratio = norm / limit;
    (ratio > 1.0 && ratio.is_finite()).then_some(NormRatio { parameter, ratio })
}

fn scale_to(flat: &mut Flat, limit: f64, norm: f64) {
    if norm > limit {
        for tensor in flat {
            *tensor = tensor.take().map(|tensor| tensor * (limit / norm));
        }
    }
}
