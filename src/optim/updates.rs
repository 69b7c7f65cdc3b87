//! Compressed updates: each rank steps its own optimizer, and the ranks average how far they went.

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::Tensor;

use super::parameters::{self, Flat, Parameter};
use super::reducer::{Contribution, Outcome, Weight};
use crate::comm::{Call, Description};
use crate::{CompressedOptimizer, Error, Result, Skip, StepError};

/// The steps since the last exchange.
#[derive(Clone, Default)]
pub(super) struct Round {
    /// The same on every rank, since a skip on one counts too.
    pub steps: u64,
    /// This rank's weight in the mean: its samples, or else the steps that it did not skip.
    samples: usize,
    model: Description,
    /// Where each parameter that this rank has stepped was at the start.
    anchors: Flat,
    /// Of the replicas at the start, when a check is due.
    checksum: Option<u64>,
}

impl Round {
    pub fn has_moved(&self, index: usize) -> bool {
        matches!(self.anchors.get(index), Some(Some(_)))
    }

    fn check(&self, parameters: &[Parameter]) -> Result<()> {
        let model = parameters::describe(parameters);
        if self.steps > 0 && model != self.model {
            let reason = format!(
                "it has changed between exchanges, as {}",
                model.difference(&self.model)
            );
            return Err(Error::setting("model", reason));
        }
        Ok(())
    }
}

impl CompressedOptimizer {
    pub(super) fn step_locally<M: Module>(
        &mut self,
        lr: ModuleLearningRate,
        model: M,
        grads: GradientsParams,
        weight: Weight,
    ) -> Result<M, StepError<M>> {
        let parameters = parameters::list(&model);
        let is_last = self.round.steps + 1 >= self.reducer.feedback.local_steps();
        let gradients =
            match self.screen(&model, &parameters, (grads, weight), is_last.then_some(&lr)) {
                Ok(Some(gradients)) => gradients,
                Ok(None) => return Ok(model),
                Err(error) => return Err(StepError::new(error, model)),
            };
        // An exchange that fails gives the model back as it was.
        let before = is_last.then(|| (model.clone(), self.round.clone()));
        let gradients = match self.count_local_step(&model, &parameters, (gradients, weight)) {
            Ok(gradients) => gradients,
            Err(error) => return Err(StepError::new(error, model)),
        };
        let mut model = self.inner.step(lr, model, gradients);

        if let Some((unchanged, round)) = before {
            match self.exchange_updates(&model, &parameters) {
                Ok(weights) => model = parameters::write(model, &parameters, weights),
                Err(error) => {
                    self.round = round;
                    return Err(StepError::new(error, unchanged));
                }
            }
        }
        self.reducer.counts.steps += 1;
        Ok(model)
    }

    /// Anchors the weights that are about to move for the first time in this round.
    fn count_local_step(
        &mut self,
        model: &impl Module,
        parameters: &[Parameter],
        (gradients, weight): (Flat, Weight),
    ) -> Result<GradientsParams> {
        let round = &mut self.round;
        round.anchors.resize(parameters.len(), None);
        let is_new =
            |(anchor, gradient): (&Option<_>, &Option<_>)| anchor.is_none() && gradient.is_some();
        let new: Vec<bool> = round.anchors.iter().zip(&gradients).map(is_new).collect();
        let weights = self
            .worker
            .alone(parameters::read(model, parameters, &new))?;
        let gradients = parameters::restore_gradients(model, parameters, gradients);
        let gradients = self.worker.alone(gradients)?;

        for (anchor, weights) in round.anchors.iter_mut().zip(weights) {
            *anchor = anchor.take().or(weights);
        }
        round.steps += 1;
        round.samples += match weight {
            _ if self.reducer.last_skip.is_some() => 0,
            Weight::Samples(samples) => samples,
            _ => 1,
        };
        Ok(gradients)
    }

    /// The gradients to step on, or `None` if all ranks skip. They agree on the step that has an
    /// exchange, for which `rates` is given. Any other step is this rank's own affair.
    fn screen(
        &mut self,
        model: &impl Module,
        parameters: &[Parameter],
        (grads, weight): (GradientsParams, Weight),
        rates: Option<&ModuleLearningRate>,
    ) -> Result<Option<Flat>> {
        let own = self.round.check(parameters).and_then(|()| {
            let mut own = self.contribution(model, parameters, (grads, weight), rates)?;
            if self.round.steps == 0 {
                self.round.model = parameters::describe(parameters);
                self.round.checksum =
                    self.checksum_if_due(model, parameters, self.reducer.feedback.steps)?;
            }
            own.checksum = self.round.checksum;
            Ok(own)
        });
        self.reducer.last_skip = None;
        if rates.is_some() {
            return match self
                .reducer
                .agree_on(Call::Step, parameters, own, &self.worker)?
            {
                Outcome::Agreed(agreed) => Ok(Some(agreed.values)),
                Outcome::Skipped(skip) => self.report(skip).map(|()| None),
            };
        }
        let scanned = own.and_then(|Contribution { gradients, .. }| {
            let (reducer, worker) = (&self.reducer, &self.worker);
            let index = reducer.first_non_finite(&gradients, parameters, weight, worker)?;
            Ok((gradients, index))
        });
        // The others would wait for this rank at the next exchange.
        if let Err(error @ Error::Device(_)) = &scanned {
            self.worker.abort(error);
        }
        let (gradients, index) = scanned?;
        let Some(index) = index else {
            return Ok(Some(gradients));
        };
        let skip = Skip::NonFinite {
            ranks: vec![self.worker.rank()],
            path: parameters[index].path.clone(),
        };
        log::warn!("skipping a local step: {skip}");
        self.reducer.counts.skipped_steps += 1;
        self.reducer.last_skip = Some(skip);
        Ok(Some(Flat::new()))
    }

    /// Ends the round. Returns the new weights of the parameters that any rank has stepped.
    pub(super) fn exchange_updates(
        &mut self,
        model: &impl Module,
        parameters: &[Parameter],
    ) -> Result<Flat> {
        let moved: Vec<bool> = (0..parameters.len())
            .map(|index| self.round.has_moved(index))
            .collect();
        let own = self.round.check(parameters).and_then(|()| {
            let weights = parameters::read(model, parameters, &moved)?.into_iter();
            let update = |(now, anchor): (Option<Tensor<1>>, &Option<Tensor<1>>)| {
                Some(now? - anchor.clone()?)
            };
            Ok(Contribution {
                gradients: weights.zip(&self.round.anchors).map(update).collect(),
                weight: Weight::Samples(self.round.samples),
                checksum: self.round.checksum,
                ..Contribution::default()
            })
        });
        let mut agreed = match self
            .reducer
            .agree_on(Call::Update, parameters, own, &self.worker)?
        {
            Outcome::Agreed(agreed) => agreed,
            // Some rank's weights have overflowed, so all go back to where they last agreed.
            Outcome::Skipped(skip) => {
                self.report(skip)?;
                let anchors = std::mem::take(&mut self.round).anchors;
                return self
                    .worker
                    .alone(parameters::send_home(anchors, parameters));
            }
        };
        let config = &self.reducer.feedback.config;
        let (momentum, rate) = match self.reducer.feedback.is_warming_up() {
            true => (0.0, 1.0),
            false => (config.outer_momentum, config.outer_rate),
        };
        // The sum of a lone worker's anchor and update would differ from its weights by rounding.
        let is_there = self.worker.size() == 1
            && (momentum, rate) == (0.0, 1.0)
            && self.residual_norm()? == 0.0;

        agreed.steps = self.round.steps;
        let means = self
            .reducer
            .sum(parameters, agreed, &self.worker)?
            .unwrap_or_default();
        self.updated = means.iter().map(Option::is_some).collect();
        let anchors = std::mem::take(&mut self.round).anchors;
        if is_there {
            return Ok(Flat::new());
        }
        // What this rank has not stepped is still at its anchor.
        let resting: Vec<bool> = self
            .updated
            .iter()
            .zip(moved)
            .map(|(&is_active, moved)| is_active && !moved)
            .collect();
        let resting = self
            .worker
            .alone(parameters::read(model, parameters, &resting))?;
        let anchors = anchors.into_iter().zip(resting);
        let velocities = &mut self.reducer.moments.of(parameters).first;

        let mut weights = Flat::new();
        for (((anchor, resting), mean), velocity) in anchors.zip(means).zip(velocities) {
            weights.push(anchor.or(resting).zip(mean).map(|(anchor, mean)| {
                let step = accelerate(mean, velocity, momentum);
                anchor + if rate == 1.0 { step } else { step * rate }
            }));
        }
        self.worker
            .alone(parameters::send_home(weights, parameters))
    }
}

/// Nesterov's momentum, as in CNTK's block momentum and in DiLoCo.
fn accelerate(mean: Tensor<1>, velocity: &mut Option<Tensor<1>>, momentum: f64) -> Tensor<1> {
    if momentum == 0.0 {
        return mean;
    }
    let next = velocity
        .take()
        .map_or_else(|| mean.clone(), |old| old * momentum + mean.clone());
    mean + velocity.insert(next).clone() * momentum
}
