//! Clips by the norm of all gradients together, and keeps the residuals clear of what any clipping
//! takes from the mean.

use std::collections::HashMap;

use burn::grad_clipping::GradientClipping;
use burn::optim::ModuleOptimizer;
use burn::tensor::{Shape, Transaction};

use crate::Result;
use crate::collective::{Contribution, Excess, Policy};
use crate::comm::Call;
use crate::method::Context;
use crate::model::{Flat, Parameter, probe};
use crate::ops::device::download_all;
use crate::reduce::Slot;

/// Brings any f32 to where its square is finite.
const SHRINK: f64 = 1.0 / (1u128 << 80) as f64;

#[derive(Default)]
pub(super) struct Clipping {
    pub last_norm: Option<f64>,
    /// By path, whether the inner optimizer clips it. One of its groups may not.
    is_clipped: HashMap<String, bool>,
}

impl Clipping {
    /// For a method with no mean gradient.
    pub fn clip_own(&mut self, own: &mut Contribution, limit: f64) -> Result<()> {
        let norm = norm_of_all(&own.values)?;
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
            own.excesses
                .extend(excess(None, norm_of_all(&own.values)?, limit));
        }
        Ok(())
    }

    pub fn clip_mean(&mut self, means: &mut Flat, limit: f64, context: &Context) -> Result<()> {
        let (mut norm, news) = (norm_of_all(means)?, context.reducer.news);
        if news.has_gpu {
            // A GPU's sums come in no fixed order, and replicas need the very same factor. The step is
            // committed, so if this fails, it is the next call that says so.
            let all = context.worker.all_gather(Call::Clip, Ok(norm));
            norm = context.worker.alone(all).map_or(norm, |all| all[0]);
        }
        let true_norm = norm * news.divisor.unwrap_or(1.0);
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
        (own.excesses).extend(norms.filter_map(|(index, norm)| excess(Some(index), norm, limit)));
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

fn excess(parameter: Option<usize>, norm: f64, limit: f64) -> Option<Excess> {
    let ratio = norm / limit;
    (ratio > 1.0 && ratio.is_finite()).then_some(Excess { parameter, ratio })
}

fn scale_to(flat: &mut Flat, limit: f64, norm: f64) {
    if norm > limit {
        for tensor in flat {
            *tensor = tensor.take().map(|tensor| tensor * (limit / norm));
        }
    }
}

fn norm_of_all(flat: &Flat) -> Result<f64> {
    Ok(norms(flat)?.into_iter().fold(0.0, f64::hypot))
}

/// Each tensor's L2 norm, with one wait for the device unless a square overflows.
fn norms(flat: &Flat) -> Result<Vec<f64>> {
    let at_scale = |scale: f64| -> Result<Vec<f64>> {
        let squares = flat.iter().flatten().map(|tensor| match scale {
            1.0 => tensor.clone().square().sum(),
            _ => (tensor.clone() * scale).square().sum(),
        });
        let sums = download_all(squares.fold(Transaction::default(), Transaction::register))?;
        let mut norms = sums
            .iter()
            .flat_map(|sum| sum.iter::<f64>())
            .map(|sum| sum.sqrt() / scale);
        let norm_of = |tensor: &Option<_>| tensor.as_ref().and_then(|_| norms.next());
        Ok(flat
            .iter()
            .map(norm_of)
            .map(Option::unwrap_or_default)
            .collect())
    };
    if flat.iter().all(Option::is_none) {
        return Ok(Vec::new());
    }
    match at_scale(1.0)? {
        norms if norms.iter().any(|norm| norm.is_infinite()) => at_scale(SHRINK),
        norms => Ok(norms),
    }
}
