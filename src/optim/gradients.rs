//! The methods in which every rank steps its inner optimizer on the same mean.

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;

use super::one_bit_adam;
use super::parameters::{self, Flat, Parameter};
use super::reducer::{Outcome, Weight};
use crate::comm::Call;
use crate::{CompressedOptimizer, Error, Method, Result, StepError};

impl CompressedOptimizer {
    /// What to step on, or `None` if there is nothing to apply.
    pub(super) fn mean(
        &mut self,
        model: &impl Module,
        grads: GradientsParams,
        weight: Weight,
        rates: Option<&ModuleLearningRate>,
    ) -> Result<Option<GradientsParams>> {
        self.refuse_updates()?;
        let (parameters, method) = (parameters::list(model), self.reducer.feedback.config.method);
        let own = self
            .contribution(model, &parameters, (grads, weight), rates)
            .and_then(|mut own| {
                if method == Method::OneBitAdam && self.updated.is_empty() {
                    one_bit_adam::refuse_state(&self.inner, &parameters[0].device)?;
                }
                own.checksum =
                    self.checksum_if_due(model, &parameters, self.reducer.counts.steps)?;
                Ok(own)
            });
        let (reducer, worker) = (&mut self.reducer, &self.worker);
        let mean = match reducer.agree_on(Call::Step, &parameters, own, worker)? {
            Outcome::Skipped(skip) => return self.report(skip).map(|()| None),
            Outcome::Agreed(agreed) if method == Method::OneBitAdam => Some(
                one_bit_adam::directions(reducer, &parameters, agreed, worker)?,
            ),
            Outcome::Agreed(agreed) => reducer.sum(&parameters, agreed, worker)?,
        };
        reducer.counts.steps += 1;
        mean.map(|mean| self.hand_over(model, &parameters, mean))
            .transpose()
    }

    /// The delayed mean, if there is one. The ranks must have met.
    pub(super) fn take_late(
        &mut self,
        model: &impl Module,
        parameters: &[Parameter],
    ) -> Result<Option<GradientsParams>> {
        let late = self.reducer.late.take();
        late.map(|late| self.hand_over(model, parameters, late))
            .transpose()
    }

    pub(super) fn refuse_updates(&self) -> Result<()> {
        match self.reducer.feedback.config.method {
            Method::Updates => Err(Error::setting(
                "method",
                "compressed updates have no mean gradient; change each rank's gradients, and call `step`",
            )),
            _ => Ok(()),
        }
    }

    fn hand_over(
        &mut self,
        model: &impl Module,
        parameters: &[Parameter],
        mean: Flat,
    ) -> Result<GradientsParams> {
        self.updated = mean.iter().map(Option::is_some).collect();
        self.worker
            .alone(parameters::restore_gradients(model, parameters, mean))
    }

    pub(super) fn step_on_the_mean<M: Module>(
        &mut self,
        lr: ModuleLearningRate,
        model: M,
        grads: GradientsParams,
        weight: Weight,
    ) -> Result<M, StepError<M>> {
        match self.mean(&model, grads, weight, Some(&lr)) {
            Ok(Some(mean)) => Ok(self.inner.step(lr, model, mean)),
            Ok(None) => Ok(model),
            Err(error) => Err(StepError::new(error, model)),
        }
    }
}
