//! Adam with a dense warm-up, and then a frozen variance and a compressed momentum.
//!
//! What is compressed is the momentum over the root of the variance, which is the step itself. The
//! codec's error is then alike for all weights, and cannot be blown up by a small variance.

use burn::module::Param;
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::{Device, Tensor};

use super::parameters::{Flat, Parameter};
use super::reducer::{Agreed, Reducer};
use crate::ops::device::catch_fault;
use crate::ops::flat;
use crate::{Error, Result, Worker};

/// Adam on top of Adam would train badly and say nothing.
pub(super) fn refuse_state(inner: &ModuleOptimizer, device: &Device) -> Result<()> {
    if inner.has_gradient_clipping() {
        let reason = "under 1-bit Adam it would clip the step and not the gradient; clip each rank's gradients before `step`";
        return Err(Error::setting("inner optimizer", reason));
    }
    let ones = || Tensor::<2>::ones([2, 2], device);
    let (mut probe, param) = (inner.clone(), Param::from_tensor(ones().autodiff()));
    let mut gradients = GradientsParams::new();
    gradients.register(param.id, ones());
    probe.step(0.0, param, gradients);
    match catch_fault(|| probe.to_record())?.is_empty() {
        true => Ok(()),
        false => Err(Error::setting(
            "inner optimizer",
            "1-bit Adam keeps the moments itself; wrap `SgdConfig::new()`, with any weight decay",
        )),
    }
}

/// The direction to step each active parameter in. After an error the moments are as they were.
pub(super) fn directions(
    reducer: &mut Reducer,
    parameters: &[Parameter],
    agreed: Agreed,
    worker: &Worker,
) -> Result<Flat> {
    let config = &reducer.feedback.config;
    let (warmup, age) = (config.dense_warmup, reducer.moments.of(parameters).age + 1);
    let adam = Adam {
        betas: config.adam_betas,
        epsilon: config.adam_epsilon,
        age,
        warmup,
    };
    let directions = match age <= warmup {
        true => adam.warm_up(reducer, parameters, agreed, worker)?,
        false => adam.go_on(reducer, parameters, agreed, worker)?,
    };
    reducer.moments.age = age;
    let correction = 1.0 - adam.betas[0].powf(age as f64);
    Ok(directions
        .into_iter()
        .map(|direction| Some(direction? / correction))
        .collect())
}

struct Adam {
    betas: [f64; 2],
    epsilon: f64,
    /// Counting this step.
    age: u64,
    warmup: u64,
}

impl Adam {
    fn warm_up(
        &self,
        reducer: &mut Reducer,
        parameters: &[Parameter],
        agreed: Agreed,
        worker: &Worker,
    ) -> Result<Flat> {
        let means = reducer.sum(parameters, agreed, worker)?.unwrap_or_default();
        let moments = &mut reducer.moments;
        let states = moments.first.iter_mut().zip(&mut moments.second);
        let direction =
            |(mean, (first, second)): (Option<Tensor<1>>, (&mut Option<_>, &mut Option<_>))| {
                let mean = mean?;
                *second = Some(blend(
                    second.take(),
                    mean.clone() * mean.clone(),
                    self.betas[1],
                ));
                *first = Some(blend(first.take(), mean, self.betas[0]));
                Some(first.clone()? / self.deviation(second.clone()?))
            };
        Ok(means.into_iter().zip(states).map(direction).collect())
    }

    fn go_on(
        &self,
        reducer: &mut Reducer,
        parameters: &[Parameter],
        mut agreed: Agreed,
        worker: &Worker,
    ) -> Result<Flat> {
        // A weight with no variance, or whose gradient has outgrown it, moves by the sign alone.
        // The limit leaves room for the noise of one rank, which the mean takes out.
        let limit = (3.0 * (1.0 - self.betas[0]) * (worker.size() as f64).sqrt()).max(1.0);
        let mut deviations: Flat = vec![None; parameters.len()];
        for (index, parameter) in parameters
            .iter()
            .enumerate()
            .filter(|&(index, _)| agreed.active[index])
        {
            let zeros = || {
                flat::zeros(
                    parameter.len(),
                    parameter.precision().float(),
                    &parameters[0].device,
                )
            };
            let gradient = agreed.values[index].take().unwrap_or_else(zeros);
            let momentum = blend(
                reducer.moments.first[index].clone(),
                gradient,
                self.betas[0],
            );
            let deviation =
                self.deviation(reducer.moments.second[index].clone().unwrap_or_else(zeros));
            agreed.values[index] = Some((momentum / deviation.clone()).clamp(-limit, limit));
            deviations[index] = Some(deviation);
        }
        let directions = reducer.sum(parameters, agreed, worker)?.unwrap_or_default();
        for ((first, direction), deviation) in reducer
            .moments
            .first
            .iter_mut()
            .zip(&directions)
            .zip(deviations)
        {
            if let Some((direction, deviation)) = direction.clone().zip(deviation) {
                *first = Some(deviation * direction);
            }
        }
        Ok(directions)
    }

    fn deviation(&self, second: Tensor<1>) -> Tensor<1> {
        let correction = 1.0 - self.betas[1].powf(self.age.min(self.warmup) as f64);
        (second / correction).sqrt() + self.epsilon
    }
}

fn blend(average: Option<Tensor<1>>, value: Tensor<1>, beta: f64) -> Tensor<1> {
    let value = value * (1.0 - beta);
    match average {
        Some(average) => value + average * beta,
        None => value,
    }
}
