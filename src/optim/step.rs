//! The phases of a step. This file calls each feature in its phase. Broadcasts and saves call some too.

use burn::module::Module;
use burn::optim::{GradientsParams, ModuleOptimizer};

use super::mending::Occasion;
use crate::collective::{Contribution, Share};
use crate::features::Clipping;
use crate::method::{Algorithm, Context, LiveReplica, Replica, Stepped, Stepper};
use crate::model::{Flat, Parameter, parameters};
use crate::replicas::ReplicaCheck;
use crate::{CompressedOptimizer, Result, StepError};

impl CompressedOptimizer {
    /// One whole step. After an error, the caller gets back its model as it was.
    pub(crate) fn step_with<M: Module>(
        &mut self,
        stepper: Stepper<M>,
        model: M,
        grads: GradientsParams,
        share: Share,
    ) -> Result<M, StepError<M>> {
        let parameters = &parameters::list(&model);
        // Mend: replicas that the last agreement has shown to differ take rank 0's weights.
        let model = self.mend_if_drifted(model, parameters)?;
        // Prepare: this rank's gradients are checked and clipped. An error stays in `own`, so that the
        // agreement reports it to all ranks.
        let own = (self.prepare(&model, parameters, grads, share))
            .and_then(|own| self.prepare_update(own, &model, parameters, &stepper));
        let model = self.with_replica(model, parameters, stepper, |step, replica| {
            // Agree and sum: the method makes its exchanges, and the residuals move on.
            let stepped = step.algorithm.step(replica, own, &mut step.context)?;
            // Commit: the step counts, and its means are clipped.
            let means = step.commit(stepped)?;
            // Apply: the inner optimizer steps on the means.
            means.map_or(Ok(()), |means| replica.step_inner(means))
        })?;
        // Sync: the tensors without a gradient are merged, and the seeds move on.
        Ok(self.sync(model, parameters))
    }

    /// The phases of a step that do not change the model, for [`reduce`](Self::reduce).
    pub(super) fn reduce_with(
        &mut self,
        model: &impl Module,
        grads: GradientsParams,
        share: Share,
    ) -> Result<Option<GradientsParams>> {
        let parameters = &parameters::list(model);
        if self.reducer.flags().replicas_differ {
            self.refuse_real_difference(Occasion::Step, model, parameters)?;
        }
        let own = self.prepare(model, parameters, grads, share);
        self.features.widening.is_stepped_by_hand = true;
        let (mut step, _) = self.step_parts(parameters);
        let stepped = step.algorithm.mean(own, &mut step.context)?;
        let means = step.commit(stepped)?;
        self.features.seeds.after_step(parameters, &self.reducer);
        self.as_gradients(means, model, parameters)
    }

    fn prepare(
        &mut self,
        model: &impl Module,
        parameters: &[Parameter],
        grads: GradientsParams,
        share: Share,
    ) -> Result<Contribution> {
        let exchanges = self.exchanges();
        let (features, reducer) = (&mut self.features, &mut self.reducer);
        let read = |chosen: &[bool]| parameters::read(model, parameters, chosen);
        parameters::refuse_none(parameters)?;
        reducer.policy().check_groups(parameters)?;
        self.settings
            .check_combinations(reducer.policy().current())?;
        // A mean over no samples is often NaN, and must not count.
        let grads = if share == Share::Samples(0) {
            GradientsParams::new()
        } else {
            grads
        };
        let gradients = parameters::take_gradients(model, parameters, grads)?;
        if features.check.updated().is_empty() {
            self.algorithm
                .check_inner(&self.inner, &parameters[0].device)?;
        }
        features.base.note(model)?;
        features.seeds.before_step(parameters, reducer)?;
        if let Some(mask) = reducer.mask().filter(|_| !self.settings.method.is_local()) {
            reducer.store().check(parameters)?;
            // A sum in the background still needs the mask as it is.
            self.worker.wait_idle();
            mask.forget_zeros(read(&Vec::from_iter(
                parameters.iter().map(|one| one.is_trained),
            ))?);
        }
        // This scans the gradients, unless `backward` has sent them.
        let mut own = features.overlap.contribution(gradients, share, reducer)?;
        // Between two exchanges, the model does not hold the weights that the ranks share.
        if self.algorithm.standing().moved.is_none() {
            own.checksum = features.check.checksum(parameters, exchanges, read)?;
        }
        features
            .clipping
            .before_sum(&mut own, &self.inner, reducer.policy(), parameters)?;
        Ok(own)
    }

    /// The part of preparing that is only for a step that updates the model itself.
    fn prepare_update<M: Module>(
        &mut self,
        mut own: Contribution,
        model: &M,
        parameters: &[Parameter],
        stepper: &Stepper<M>,
    ) -> Result<Contribution> {
        own.rates = parameters::distinct_rates(&stepper.rate, parameters);
        self.features.widening.decide(&self.inner, parameters)?;
        let is_thorough = ReplicaCheck::is_due(self.reducer.counts().steps);
        own.buffer_checksum = self
            .features
            .buffers
            .digest(model, parameters, is_thorough)?;
        Ok(own)
    }

    fn sync<M: Module>(&mut self, model: M, parameters: &[Parameter]) -> M {
        let differ = self.reducer.take_buffers_differ();
        let model = self
            .features
            .buffers
            .after_step(model, parameters, differ, &self.worker);
        self.features.seeds.after_step(parameters, &self.reducer);
        model
    }

    pub(super) fn step_parts<'a>(
        &'a mut self,
        parameters: &'a [Parameter],
    ) -> (Step<'a>, &'a mut ModuleOptimizer) {
        let context = Context {
            parameters,
            reducer: &mut self.reducer,
            check: &mut self.features.check,
            worker: &self.worker,
        };
        let (algorithm, clipping) = (&mut *self.algorithm, &mut self.features.clipping);
        (
            Step {
                algorithm,
                clipping,
                context,
            },
            &mut self.inner,
        )
    }

    /// Lends `work` the model and the inner optimizer, with the model's type hidden.
    pub(super) fn with_replica<M: Module>(
        &mut self,
        model: M,
        parameters: &[Parameter],
        stepper: Stepper<M>,
        work: impl FnOnce(&mut Step, &mut dyn Replica) -> Result<()>,
    ) -> Result<M, StepError<M>> {
        let stepper = (stepper, self.features.widening.dtype());
        let (mut step, inner) = self.step_parts(parameters);
        let mut replica = LiveReplica::new(model, parameters, inner, stepper, step.context.worker);
        match work(&mut step, &mut replica) {
            Ok(()) => Ok(replica.into_model(false)),
            Err(error) => Err(StepError::new(error, replica.into_model(true))),
        }
    }

    pub(super) fn as_gradients(
        &self,
        means: Option<Flat>,
        model: &impl Module,
        parameters: &[Parameter],
    ) -> Result<Option<GradientsParams>> {
        let restored = means.map(|means| parameters::restore_gradients(model, parameters, means));
        self.worker.abort_on_error(restored.transpose())
    }
}

/// The parts of an optimizer that a step needs while the replica has the inner one.
pub(super) struct Step<'a> {
    pub algorithm: &'a mut dyn Algorithm,
    pub context: Context<'a>,
    clipping: &'a mut Clipping,
}

impl Step<'_> {
    fn commit(&mut self, stepped: Stepped) -> Result<Option<Flat>> {
        let Stepped::Taken(means) = stepped else {
            return Ok(None);
        };
        self.context.reducer.count_step();
        self.finish_means(means)
    }

    /// Clips the means, and notes which parameters they update.
    pub fn finish_means(&mut self, mut means: Option<Flat>) -> Result<Option<Flat>> {
        let Context {
            parameters,
            reducer,
            check,
            worker,
        } = &mut self.context;
        if let Some(means) = &mut means {
            worker.abort_on_error(self.clipping.after_sum(means, reducer.flags().divisor))?;
            check.note(parameters, means);
        }
        Ok(means)
    }
}
