//! Brings the replicas together: it applies what is delayed, exchanges local steps, and merges buffers.

use burn::module::Module;
use burn::optim::GradientsParams;

use super::mending::Occasion;
use crate::comm::Call;
use crate::method::{Stepper, local};
use crate::model::{Parameter, parameters};
use crate::{CompressedOptimizer, Error, Result, StepError, Worker};

impl CompressedOptimizer {
    pub(crate) fn flush_with<M: Module>(
        &mut self,
        stepper: Stepper<M>,
        model: M,
    ) -> Result<M, StepError<M>> {
        let parameters = parameters::list(&model);
        let has_delayed = self.algorithm.standing().is_behind && !self.settings.method.is_local();
        let can_step = parameters.iter().any(|one| one.is_trained);
        if has_delayed && !can_step {
            let reason = "it needs no gradient, so the delayed one cannot be applied; flush the model \
                          that you train, and call `valid` after that";
            return Err(StepError::new(Error::setting("model", reason), model));
        }
        let parameters = &self.features.check.as_trained(parameters);
        self.with_edits(model, parameters, |this, model| {
            let met = this.meet(Call::Flush, parameters, &this.worker.clone());
            if let Err(error) =
                met.and_then(|()| this.features.widening.decide(&mut this.inner, parameters))
            {
                return Err(StepError::new(error, model));
            }
            let model = this.with_merged(model, parameters, None, |this, model| {
                this.with_replica(model, parameters, stepper, |step, replica| {
                    step.algorithm.converge(replica, &mut step.context)?;
                    let delayed = can_step.then(|| step.algorithm.take_delayed()).flatten();
                    step.noted(delayed)
                        .map_or(Ok(()), |means| replica.step_inner(means))
                })
            })?;
            let mended = this.mend(Occasion::End, &model, parameters, &this.worker.clone());
            let mended = mended.map_err(|error| StepError::new(error, model))?;
            if can_step {
                this.features.buffers.commit(&mended);
            }
            Ok(mended)
        })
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
        let means = self.step_parts(parameters).0.noted(delayed);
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
}
