//! Says which limits the mean of the gradients will meet, and sketches this rank's gradients for them.

use std::collections::HashMap;

use burn::grad_clipping::GradientClipping;
use burn::optim::ModuleOptimizer;

use crate::Result;
use crate::collective::{Contribution, Policy};
use crate::model::{Flat, Parameter, probe};
use crate::ops::scan::total_norm;
use crate::ops::sketch::{Sketch, sketches};
use crate::reduce::Slot;

pub(crate) struct Clipping {
    /// The limit on the norm of all gradients together.
    limit: Option<f64>,
    /// Whether the inner optimizer steps on each rank's own gradients, before any codec.
    is_local: bool,
    /// The norm of this rank's last gradients, if it has clipped them itself.
    pub own_norm: Option<f64>,
    /// By path, how the inner optimizer clips that parameter.
    inner: HashMap<String, Option<GradientClipping>>,
    /// The one limit that Burn shows. If it changes, the user has replaced the inner optimizer.
    first_limit: Option<f32>,
}

impl Clipping {
    pub fn new(limit: Option<f64>, is_local: bool) -> Self {
        Self {
            limit,
            is_local,
            own_norm: None,
            inner: HashMap::new(),
            first_limit: None,
        }
    }

    /// Clips this rank's gradients if they will have no mean, and else adds the limits to `own`.
    pub fn before_sum(
        &mut self,
        own: &mut Contribution,
        inner: &ModuleOptimizer,
        policy: &Policy,
        parameters: &[Parameter],
    ) -> Result<()> {
        if self.is_local {
            return self.limit.map_or(Ok(()), |limit| self.clip_own(own, limit));
        }
        let is_finite = own
            .largest
            .iter()
            .flatten()
            .all(|largest| largest.is_finite());
        if self.limit.is_none() && !inner.has_gradient_clipping() || !is_finite {
            return Ok(());
        }
        let (slots, limits) = (policy.slots(parameters), &mut own.limits);
        limits.norms.extend(self.limit.map(|norm| (None, norm)));
        for (index, parameter) in parameters.iter().enumerate() {
            if !parameter.is_trained || !slots[index].is_lossy() || !inner.has_gradient_clipping() {
                continue;
            }
            match self.inner_limit(inner, parameter) {
                Some(&GradientClipping::Norm(norm)) => {
                    limits.norms.insert(Some(index), norm.into())
                }
                Some(&GradientClipping::Value(value)) if policy.has_mean_gradient => {
                    limits.values.insert(index, value.into())
                }
                // The inner optimizer clips a velocity, so it is enough to keep a huge batch out of that.
                Some(&GradientClipping::Value(value)) => {
                    let most = f64::from(value) * (parameter.len() as f64).sqrt();
                    limits.norms.insert(Some(index), most)
                }
                None => None,
            };
        }
        // An exact mean shows its norm itself.
        let sketches_all =
            self.limit.is_some() && (!policy.has_mean_gradient || slots.iter().any(Slot::is_lossy));
        let limit_of = |index: usize| *limits.norms.get(&Some(index)).unwrap_or(&f64::INFINITY);
        let wanted = |(index, values): (usize, &Option<_>)| {
            let most = own.largest[index]? * (slots[index].len() as f64).sqrt();
            values
                .clone()
                .filter(|_| sketches_all || most > limit_of(index))
        };
        let all = sketches(
            &own.values.iter().enumerate().map(wanted).collect::<Flat>(),
            &own.largest,
        )?;
        let mut sent = Vec::from_iter(sketches_all.then(|| {
            (
                None,
                all.iter().flatten().fold(Sketch::zero(), Sketch::joined),
            )
        }));
        let over = |(index, sketch): (usize, Option<Sketch>)| {
            Some((
                Some(index),
                sketch.filter(|one| one.norm > limit_of(index))?,
            ))
        };
        sent.extend(all.into_iter().enumerate().filter_map(over));
        own.sketches = sent;
        Ok(())
    }

    /// For an inner optimizer that may be replaced, since Burn shows only its first group's limit.
    pub fn forget_inner_limits(&mut self) {
        self.inner.clear();
    }

    fn clip_own(&mut self, own: &mut Contribution, limit: f64) -> Result<()> {
        let norm = *self.own_norm.insert(total_norm(&own.values)?);
        // The step finds what is not finite, and skips.
        if norm.is_finite() && norm > limit {
            for values in own.values_to_change() {
                *values = values.take().map(|values| values * (limit / norm));
            }
        }
        Ok(())
    }

    fn inner_limit(
        &mut self,
        inner: &ModuleOptimizer,
        parameter: &Parameter,
    ) -> Option<&GradientClipping> {
        let first_limit = inner.grad_clipping().map(probe::limit_of);
        if std::mem::replace(&mut self.first_limit, first_limit) != first_limit {
            self.inner.clear();
        }
        if !self.inner.contains_key(&parameter.path) {
            // Most parameters share a few limits, which are quicker to confirm than to find.
            let mut known = Vec::from_iter(inner.grad_clipping().cloned());
            known.extend(self.inner.values().flatten().cloned());
            let found = probe::clipping(inner, parameter, &known);
            self.inner.insert(parameter.path.clone(), found);
        }
        self.inner[&parameter.path].as_ref()
    }
}
