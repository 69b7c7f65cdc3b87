//! The phases of a step. This file calls each feature in its phase. Broadcasts and saves call some too.

use burn::module::Module;
use burn::optim::{GradientsParams, ModuleOptimizer};

use super::mending::Occasion;
use crate::collective::{Contribution, Share};
use crate::comm::{WeightRatio, wrong_weights};
use crate::method::{Algorithm, Context, LiveReplica, Replica, Stepped, Stepper};
use crate::model::{Flat, Parameter, are_present, parameters};
use crate::replicas::{Buffer, Effort, ReplicaCheck};
use crate::twins::waiting;
use crate::{CompressedOptimizer, Error, Result, StepError};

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
        // Receive: the method hears of any weights that the user has changed.
        let model = self.with_edits(model, parameters, |this, model| {
            // Mend: replicas that the last agreement has shown to differ take rank 0's weights.
            let model = this.mend_if_drifted(model, parameters)?;
            // Merge: the declared tensors without a gradient get the values of one device.
            this.with_merged(model, parameters, Some(share), |this, model| {
                // Prepare: this rank's gradients are checked. An error stays in `own`, so that the
                // agreement reports it to all ranks.
                let buffers = this.buffers(&model, parameters);
                let own =
                    (this.prepare(&model, (parameters, &buffers), grads, share)).and_then(|own| {
                        this.prepare_update(own, &model, (parameters, &buffers), &stepper)
                    });
                drop(buffers);
                this.with_replica(model, parameters, stepper, |step, replica| {
                    // Agree and sum: the method makes its exchanges, and the residuals move on.
                    let stepped = step.algorithm.step(replica, own, &mut step.context)?;
                    // Commit and apply: the step counts, and the inner optimizer steps on the means.
                    step.commit(stepped)
                        .map_or(Ok(()), |means| replica.step_inner(means))
                })
            })
        })?;
        self.features.buffers.after_step(&model);
        self.features.buffers.commit(&model);
        self.end_step(parameters);
        Ok(model)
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
        // The user's own steps would pass for edits.
        self.features.edits = Default::default();
        let buffers = &self.buffers(model, parameters);
        let own = self.prepare(model, (parameters, buffers), grads, share);
        let own = own.and_then(|own| self.prepare_reduce(own, model, (parameters, buffers)));
        let (mut step, _) = self.step_parts(parameters);
        let stepped = step.algorithm.mean(own, &mut step.context)?;
        let means = step.commit(stepped);
        self.end_step(parameters);
        self.as_gradients(means, model, parameters)
    }

    fn prepare(
        &mut self,
        model: &impl Module,
        (parameters, buffers): (&[Parameter], &[Buffer]),
        grads: GradientsParams,
        share: Share,
    ) -> Result<Contribution> {
        self.worker.refuse_outsider()?;
        let gather_ratios = self.close_gathers(share)?;
        let exchanges = self.exchanges();
        let is_shared = self.algorithm.standing().moved.is_none();
        let (features, reducer) = (&mut self.features, &mut self.reducer);
        let read = |chosen: &[bool]| parameters::read(model, parameters, chosen);
        parameters::refuse_none(parameters)?;
        reducer.policy().check_groups(parameters)?;
        features.buffers.check_rules(model)?;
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
            waiting::refuse_random_base(model)?;
            self.algorithm
                .check_inner(&self.inner, &parameters[0].device)?;
        }
        features.base.note(model)?;
        if !features.settings.is_alone {
            (features.buffers).count_statistics(
                buffers,
                parameters,
                &are_present(&gradients),
                share.weight(),
            );
        }
        features.seeds.before_step(parameters, reducer)?;
        if let Some(mask) = reducer.mask().filter(|_| is_shared) {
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
        if is_shared {
            own.checksum = features.check.checksum(parameters, exchanges, read)?;
        }
        features
            .clipping
            .before_sum(&mut own, &self.inner, reducer.policy(), parameters)?;
        own.gather_ratios = gather_ratios;
        Ok(own)
    }

    /// The part of preparing that is only for a step that updates the model itself.
    fn prepare_update<M: Module>(
        &mut self,
        mut own: Contribution,
        model: &M,
        (parameters, buffers): (&[Parameter], &[Buffer]),
        stepper: &Stepper<M>,
    ) -> Result<Contribution> {
        own.rates = parameters::distinct_rates(&stepper.rate, parameters);
        self.features.widening.is_stepped_by_hand = false;
        self.features.widening.decide(&mut self.inner, parameters)?;
        let effort = self.effort(Effort::Replaced);
        own.undeclared =
            (self.features.buffers).undeclared_in_step(model, buffers, parameters, effort)?;
        Ok(own)
    }

    /// The part of preparing that is only for a mean which goes to the user.
    fn prepare_reduce(
        &mut self,
        mut own: Contribution,
        model: &impl Module,
        (parameters, buffers): (&[Parameter], &[Buffer]),
    ) -> Result<Contribution> {
        self.features.widening.is_stepped_by_hand = true;
        own.may_be_clipped = own.limits.is_empty() && self.reducer.policy().has_mean_gradient;
        if self.features.buffers.merges_in_steps() {
            let reason = "`reduce` only borrows the model, so it cannot merge declared state; use `step`, or turn \
                          `with_state_merging` off and call `flush` whenever the state is to be merged";
            return Err(Error::setting("state", reason));
        }
        if self.worker.size() > 1 {
            self.features
                .buffers
                .count_means(buffers, own.share.weight());
        }
        // The user's own step replaces every `Param`, so that is no sign of a change.
        let effort = self.effort(Effort::Small);
        own.undeclared =
            (self.features.buffers).undeclared_in_step(model, buffers, parameters, effort)?;
        Ok(own)
    }

    /// Now and then a step reads all buffers.
    fn effort(&self, usual: Effort) -> Effort {
        if ReplicaCheck::is_due(self.reducer.counts().steps) {
            Effort::All
        } else {
            usual
        }
    }

    /// The weights that this step's gathers have assumed, for the agreement to check.
    fn close_gathers(&self, share: Share) -> Result<Vec<WeightRatio>> {
        let (id, has_several) = (self.reducer.id(), self.worker.has_several_optimizers());
        let gathers = self
            .worker
            .gathers()
            .close(id, has_several, share != Share::Equal)?;
        if !self.settings.method.is_local() {
            return Ok(gathers.ratios);
        }
        // A local step has no agreement, so each rank checks its own weight.
        let is_right = |(&(_, ratio), &weight): (&WeightRatio, &usize)| match share {
            Share::Samples(samples) => weight == samples && ratio.is_finite(),
            _ => ratio == 1.0,
        };
        let fits = gathers.ratios.iter().zip(&gathers.weights).all(is_right);
        fits.then(Vec::new).ok_or_else(wrong_weights)
    }

    fn end_step(&mut self, parameters: &[Parameter]) {
        self.features.seeds.after_step(parameters, &self.reducer);
        self.worker.gathers().step += 1;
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
        let algorithm = &mut *self.algorithm;
        (Step { algorithm, context }, &mut self.inner)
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
}

impl Step<'_> {
    fn commit(&mut self, stepped: Stepped) -> Option<Flat> {
        let Stepped::Taken(means) = stepped else {
            return None;
        };
        self.context.reducer.count_step();
        self.noted(means)
    }

    /// Notes which parameters the means are about to update.
    pub fn noted(&mut self, means: Option<Flat>) -> Option<Flat> {
        means.inspect(|means| self.context.check.note(self.context.parameters, means))
    }
}
