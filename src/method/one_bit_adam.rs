//! Adam with a dense warm-up, and then a frozen variance and a compressed momentum.
//!
//! What is compressed is the momentum over the root of the variance, which is the step itself. The
//! codec's error is then alike for all weights, and cannot be blown up by a small variance.

use burn::module::Param;
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::{Device, Tensor};

use super::algorithm::Arrays;
use super::{Algorithm, Context, Standing, State, Stepped};
use crate::collective::{Contribution, Summation};
use crate::comm::Call;
use crate::compat::device::catch_fault;
use crate::model::{Flat, Parameter};
use crate::ops::flat;
use crate::{Error, Result};

pub(crate) struct OneBitAdam {
    betas: [f64; 2],
    epsilon: f64,
    warmup: u64,
    moments: Arrays<2>,
}

impl OneBitAdam {
    pub fn new(betas: [f64; 2], epsilon: f64, warmup: u64) -> Self {
        Self {
            betas,
            epsilon,
            warmup,
            moments: Arrays::named(["adam-momentum", "adam-variance"]),
        }
    }

    /// What divides the momentum in the step that is under way.
    fn deviation(&self, variance: Tensor<1>) -> Tensor<1> {
        let steps = self.warmup.min(self.moments.age + 1);
        let correction = 1.0 - self.betas[1].powf(steps as f64);
        (variance / correction).sqrt() + self.epsilon
    }

    fn step_dense(&mut self, summation: Summation, context: &mut Context) -> Result<Flat> {
        let direction = |(index, mean): (usize, Option<Tensor<1>>)| {
            let (mean, [momenta, variances]) = (mean?, &mut self.moments.flats);
            let variance = blend(
                variances[index].take(),
                mean.clone() * mean.clone(),
                self.betas[1],
            );
            let momentum = blend(momenta[index].take(), mean, self.betas[0]);
            (momenta[index], variances[index]) = (Some(momentum.clone()), Some(variance.clone()));
            Some(momentum / self.deviation(variance))
        };
        Ok(context
            .sum(summation)?
            .into_iter()
            .enumerate()
            .map(direction)
            .collect())
    }

    /// Collective. The moments of another model start afresh, so its steps must be dense again.
    fn agree(&self, own: Result<Contribution>, context: &mut Context) -> Result<Option<Summation>> {
        let exchanges = context.reducer.policy().exchanges;
        if !self.moments.are_of(context.parameters) {
            context.reducer.set_warmup_progress(0);
        }
        let agreed = context.agree(Call::Step, own);
        if !matches!(agreed, Ok(Some(_))) {
            context.reducer.set_warmup_progress(exchanges);
        }
        agreed
    }

    /// Restarts the warm-up when a tensor gets its first gradient, which has no variance to be divided by.
    fn restart_warmup(&mut self, directions: &Flat, context: &mut Context) {
        let [momenta, variances] = &mut self.moments.flats;
        let is_new = |(direction, variance): (&Option<_>, &Option<_>)| {
            direction.is_some() && variance.is_none()
        };
        // `set_compression` has ended all dense steps.
        let can_be_dense = context.reducer.policy().chosen.is_none();
        if can_be_dense && directions.iter().zip(&*variances).any(is_new) {
            for (index, direction) in directions.iter().enumerate() {
                if let Some(direction) = direction {
                    // Zeros and not `None`, or a rarely used layer would do this time and again.
                    (momenta[index], variances[index]) = (None, Some(direction.zeros_like()));
                }
            }
            self.moments.age = 0;
            context.reducer.set_warmup_progress(0);
            // The residuals hold steps, and a warm-up sums gradients.
            context.reducer.reset_residuals(context.worker);
        }
    }

    fn step_compressed(&mut self, mut summation: Summation, context: &mut Context) -> Result<Flat> {
        // A weight with no variance, or whose gradient has outgrown it, moves by the sign alone.
        // The limit leaves room for the noise of one rank, which the mean takes out.
        let limit = (3.0 * (1.0 - self.betas[0]) * (context.worker.size() as f64).sqrt()).max(1.0);
        let (parameters, [momenta, variances]) = (context.parameters, &self.moments.flats);
        let mut deviations: Flat = vec![None; parameters.len()];
        for (index, parameter) in parameters.iter().enumerate() {
            if !summation.schedule.active[index] {
                continue;
            }
            let zeros = || {
                flat::zeros(
                    parameter.len(),
                    parameter.precision().float(),
                    &parameters[0].device,
                )
            };
            let gradient = summation.values[index].take().unwrap_or_else(zeros);
            let momentum = blend(momenta[index].clone(), gradient, self.betas[0]);
            let deviation = self.deviation(variances[index].clone().unwrap_or_else(zeros));
            summation.values[index] = Some((momentum / deviation.clone()).clamp(-limit, limit));
            deviations[index] = Some(deviation);
        }
        let directions = context.sum(summation)?;
        let [momenta, _] = &mut self.moments.flats;
        for ((momentum, direction), deviation) in
            momenta.iter_mut().zip(&directions).zip(deviations)
        {
            if let Some((direction, deviation)) = direction.clone().zip(deviation) {
                *momentum = Some(deviation * direction);
            }
        }
        Ok(directions)
    }
}

impl Algorithm for OneBitAdam {
    /// The direction to step each active parameter in. After an error the moments are as they were.
    fn mean(&mut self, own: Result<Contribution>, context: &mut Context) -> Result<Stepped> {
        let Some(mut summation) = self.agree(own, context)? else {
            return Ok(Stepped::Skipped);
        };
        summation.divide_by_units();
        let directions = if self.moments.of(context.parameters).age < self.warmup {
            self.step_dense(summation, context)?
        } else {
            self.step_compressed(summation, context)?
        };
        self.moments.age += 1;
        let correction = 1.0 - self.betas[0].powf(self.moments.age as f64);
        self.restart_warmup(&directions, context);
        let correct = |direction: Option<Tensor<1>>| Some(direction? / correction);
        Ok(Stepped::Taken(Some(
            directions.into_iter().map(correct).collect(),
        )))
    }

    /// Adam on top of Adam would train badly and say nothing.
    fn check_inner(&self, inner: &ModuleOptimizer, device: &Device) -> Result<()> {
        if inner.has_gradient_clipping() {
            let reason = "under 1-bit Adam it would clip the step and not the gradient; use `with_clip_norm`";
            return Err(Error::setting("inner optimizer", reason));
        }
        let ones = || Tensor::<2>::ones([2, 2], device);
        let (mut probe, param) = (inner.clone(), Param::from_tensor(ones().autodiff()));
        let mut gradients = GradientsParams::new();
        gradients.register(param.id, ones());
        probe.step(0.0, param, gradients);
        if !catch_fault(|| probe.to_record())?.is_empty() {
            let reason = "1-bit Adam keeps the moments itself; wrap `SgdConfig::new()`, with any weight decay";
            return Err(Error::setting("inner optimizer", reason));
        }
        Ok(())
    }

    fn standing(&self) -> Standing {
        Standing {
            has_moments: true,
            ..Standing::default()
        }
    }

    fn save(&self, parameters: &[Parameter]) -> State {
        self.moments.save(parameters)
    }

    fn load(&mut self, state: State, parameters: &[Parameter]) {
        self.moments.of(parameters).load(state);
    }
}

fn blend(average: Option<Tensor<1>>, value: Tensor<1>, beta: f64) -> Tensor<1> {
    let value = value * (1.0 - beta);
    match average {
        Some(average) => value + average * beta,
        None => value,
    }
}
