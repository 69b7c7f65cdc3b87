//! Brings the replicas together: it applies what is delayed, exchanges local steps, and merges buffers.

use burn::module::Module;
use burn::optim::GradientsParams;

use super::mending::Occasion;
use crate::comm::Call;
use crate::method::{Stepper, local};
use crate::model::{Flat, Parameter, parameters};
use crate::replicas::statistics;
use crate::{CompressedOptimizer, Error, Result, StepError, Worker};

impl CompressedOptimizer {
    pub(crate) fn flush_with<M: Module>(
        &mut self,
        stepper: Stepper<M>,
        model: M,
    ) -> Result<M, StepError<M>> {
        let parameters = parameters::list(&model);
        let has_delayed = self.algorithm.standing().is_behind && !self.settings.method.is_local();
        if has_delayed && !parameters.iter().any(|one| one.is_trained) {
            let reason = "it needs no gradient, so the delayed one cannot be applied; flush the model \
                          that you train, and call `valid` after that";
            return Err(StepError::new(Error::setting("model", reason), model));
        }
        let parameters = &self.features.check.as_trained(parameters);
        let (statistics, model) = match self.merge_buffers(&model, parameters) {
            Ok(both) => {
                drop(model);
                both
            }
            Err(error) => return Err(StepError::new(error, model)),
        };
        let model = self.with_replica(model, parameters, stepper, |step, replica| {
            step.algorithm.converge(replica, &mut step.context)?;
            replica.write(statistics)?;
            let delayed = step.algorithm.take_delayed();
            (step.finish_means(delayed)?).map_or(Ok(()), |means| replica.step_inner(means))
        })?;
        let mended = self.mend(Occasion::End, &model, parameters, &self.worker.clone());
        mended.map_err(|error| StepError::new(error, model))
    }

    /// The part of a flush that does not change the model, for [`reduce_flush`](Self::reduce_flush).
    pub(super) fn delayed_mean(&mut self, model: &impl Module) -> Result<Option<GradientsParams>> {
        if self.settings.method.is_local() {
            return Err(local::no_mean());
        }
        let parameters = &parameters::list(model);
        self.meet(Call::Flush, parameters, &self.worker.clone())?;
        self.refuse_real_difference(Occasion::End, model, parameters)?;
        let delayed = self.algorithm.take_delayed();
        let means = self.step_parts(parameters).0.finish_means(delayed)?;
        self.as_gradients(means, model, parameters)
    }

    /// Collective. Checks that all ranks are making this call in the same state, with no sum under way.
    pub(super) fn meet(
        &mut self,
        call: Call,
        parameters: &[Parameter],
        worker: &Worker,
    ) -> Result<()> {
        self.algorithm.finish_sum(&mut self.reducer, worker)?;
        let is_behind = self.algorithm.standing().is_behind;
        self.reducer.meet(call, parameters, is_behind, worker)
    }

    /// Collective. The means of the floats that have no gradient, and the model with equal integers.
    fn merge_buffers<M: Module>(
        &mut self,
        model: &M,
        parameters: &[Parameter],
    ) -> Result<(Flat, M)> {
        self.meet(Call::Flush, parameters, &self.worker.clone())?;
        let moved = self.algorithm.standing().moved.unwrap_or_default();
        let is_buffer =
            |index: usize| !parameters[index].is_trained && moved.get(index) != Some(&true);
        let eligible: Vec<bool> = (0..parameters.len()).map(is_buffer).collect();
        let means = statistics::means(model, parameters, &eligible, &self.worker)?;
        let merged = self
            .features
            .buffers
            .with_equal_integers(model, parameters, &self.worker)?;
        self.features.widening.decide(&self.inner, parameters)?;
        Ok((means, merged))
    }
}
