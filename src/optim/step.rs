//! What a step does around its method: it prepares this rank's gradients, and tidies up after.

use burn::module::Module;
use burn::optim::{GradientsParams, ModuleOptimizer};

use super::clipping::Clipping;
use super::mending::Occasion;
use crate::checkpoint::Base;
use crate::collective::{Contribution, Share};
use crate::comm::Call;
use crate::method::{Algorithm, Context, LiveReplica, Replica, Stepper};
use crate::model::{Flat, Parameter, parameters};
use crate::replicas::{ReplicaCheck, statistics};
use crate::{CompressedOptimizer, Error, Method, Result, StepError, Worker};

impl CompressedOptimizer {
    #[cfg(feature = "train")]
    pub(crate) fn worker(&self) -> &Worker {
        &self.worker
    }

    #[cfg(feature = "train")]
    pub(crate) fn local_steps(&self) -> usize {
        self.algorithm.local_steps(&self.reducer.policy) as usize
    }

    /// Whether ranks ever take several steps between two exchanges.
    #[cfg(feature = "train")]
    pub(crate) fn has_local_steps(&self) -> bool {
        self.settings.local_steps > 1
    }

    /// Takes the inner optimizer's state from a run of plain Burn, which had no residuals.
    #[cfg(feature = "train")]
    pub(crate) fn start_from(&mut self, record: burn::optim::OptimizerRecord) {
        self.reset_residuals();
        (self.inner, self.widening) = (self.inner.clone().load_record(record), Default::default());
    }

    /// Checks that all ranks are making this call in the same state, with no sum under way.
    pub(super) fn meet(
        &mut self,
        call: Call,
        parameters: &[Parameter],
        worker: &Worker,
    ) -> Result<()> {
        self.algorithm.settle(&mut self.reducer, worker)?;
        let is_behind = self.algorithm.standing().is_behind;
        self.reducer.meet(call, parameters, is_behind, worker)
    }

    /// After a broadcast.
    pub(super) fn begin_with(&mut self, model: &impl Module) -> Result<()> {
        if self.reducer.counts.steps == 0 && self.saved_at.is_none() {
            self.base = None;
        }
        self.note_base(model)?;
        let parameters = parameters::list(model);
        // In the middle of a run it may be some other model, such as a teacher.
        if self.reducer.counts.steps == 0 {
            self.check.adopt(&parameters);
        }
        if self.settings.rank_seeds {
            self.seeds.part_ways(&parameters, &self.reducer)?;
        }
        Ok(())
    }

    /// The first model that it sees is taken to be the one that a new run would build.
    pub(super) fn note_base(&mut self, model: &impl Module) -> Result<()> {
        if !self.settings.save_frozen && self.base.is_none() {
            self.base = Some(Base::of(model)?);
        }
        Ok(())
    }

    fn contribution(
        &mut self,
        model: &impl Module,
        parameters: &[Parameter],
        grads: GradientsParams,
        share: Share,
    ) -> Result<Contribution> {
        parameters::refuse_none(parameters)?;
        self.reducer.policy.check_groups(parameters)?;
        self.settings.check_auto(self.reducer.policy.current())?;
        // A mean over no samples is often NaN, and must not count.
        let grads = if share == Share::Samples(0) {
            GradientsParams::new()
        } else {
            grads
        };
        let gradients = parameters::take_gradients(model, parameters, grads)?;
        if self.check.updated().is_empty() {
            self.algorithm
                .check_inner(&self.inner, &parameters[0].device)?;
        }
        self.note_base(model)?;
        if self.settings.rank_seeds {
            self.seeds.prepare(parameters, &self.reducer)?;
        }
        let standing = self.algorithm.standing();
        if let Some(live) = self.reducer.live.as_ref().filter(|_| !standing.steps_alone) {
            self.reducer.check(parameters)?;
            // A sum in the background still needs the mask as it is.
            self.worker.wait_idle();
            let trained: Vec<bool> = parameters.iter().map(|one| one.is_trained).collect();
            live.forget_zeros(parameters::read(model, parameters, &trained)?);
        }
        let sent = self.overlap.has_sent(&gradients, share)?;
        let mut own = match sent.filter(|_| self.reducer.has_early_sum()) {
            Some(largest) => Contribution::sent_early(gradients, largest, share),
            None => Contribution::scanned(gradients, share)?,
        };
        // Between two exchanges, the model does not hold the weights that the ranks share.
        if standing.moved.is_none() {
            let read = |chosen: &_| parameters::read(model, parameters, chosen);
            own.checksum = self.check.checksum(parameters, self.exchanges(), read)?;
        }
        let has_mean = self.has_mean_gradient();
        let (clipping, policy) = (&mut self.clipping, &self.reducer.policy);
        match self.settings.clip_norm {
            Some(limit) if !has_mean => clipping.clip_own(&mut own, limit)?,
            Some(limit) => Clipping::report_norm(&mut own, limit, policy, parameters)?,
            None if standing.steps_alone => {}
            None => clipping.anticipate(&mut own, &self.inner, policy, parameters)?,
        }
        Ok(own)
    }

    fn has_mean_gradient(&self) -> bool {
        self.settings.method == Method::Gradients && self.settings.local_momentum == 0.0
    }

    /// Where each rank has an optimizer of its own, the replicas differ until a flush anyway.
    pub(super) fn merges_state(&self) -> bool {
        self.settings.state_merging
            && self.worker.size() > 1
            && !self.algorithm.standing().steps_alone
    }

    pub(crate) fn step_with<M: Module>(
        &mut self,
        stepper: Stepper<M>,
        model: M,
        grads: GradientsParams,
        share: Share,
    ) -> Result<M, StepError<M>> {
        let parameters = &parameters::list(&model);
        let model = self.mend_if_drifted(model, parameters)?;
        let own = self
            .contribution(&model, parameters, grads, share)
            .and_then(|mut own| {
                own.rates = parameters::distinct_rates(&stepper.rate, parameters);
                self.widening.decide(&self.inner, parameters)?;
                if self.merges_state() {
                    let is_thorough = ReplicaCheck::is_due(self.reducer.counts.steps);
                    own.state = self.buffers.digest(&model, parameters, is_thorough)?;
                }
                Ok(own)
            });
        let clips = self.limit_of_mean().is_some();
        let mut model =
            self.with_replica(model, parameters, stepper, |this, replica, context| {
                if !clips {
                    return this.algorithm.step(replica, own, context);
                }
                let means = this.algorithm.mean(own, context)?;
                this.apply(means, replica, context)
            })?;
        if std::mem::take(&mut self.reducer.news.state_differs) || self.buffers.is_busy {
            // The step is committed, so it is the next call that fails.
            match self
                .worker
                .abort_on_error(self.buffers.merged(&model, parameters, &self.worker))
            {
                Ok(merged) => model = merged,
                Err(error) => log::warn!("cannot merge the tensors that have no gradient: {error}"),
            }
        }
        self.buffers.note(&model);
        self.seeds.advance(parameters, &self.reducer);
        Ok(model)
    }

    pub(crate) fn flush_with<M: Module>(
        &mut self,
        stepper: Stepper<M>,
        model: M,
    ) -> Result<M, StepError<M>> {
        let (parameters, standing) = (parameters::list(&model), self.algorithm.standing());
        if standing.is_behind
            && !standing.steps_alone
            && !parameters.iter().any(|one| one.is_trained)
        {
            let reason = "it needs no gradient, so the delayed one cannot be applied; flush the model \
                          that you train, and call `valid` after that";
            return Err(StepError::new(Error::setting("model", reason), model));
        }
        let parameters = &self.check.as_trained(parameters);
        let (statistics, model) = match self.open_flush(&model, parameters) {
            Ok(both) => {
                drop(model);
                both
            }
            Err(error) => return Err(StepError::new(error, model)),
        };
        let model = self.with_replica(model, parameters, stepper, |this, replica, context| {
            this.algorithm.converge(replica, context)?;
            replica.write(statistics)?;
            let means = this.algorithm.take_delayed();
            this.apply(means, replica, context)
        })?;
        let worker = self.worker.clone();
        self.mend(Occasion::End, &model, parameters, &worker)
            .map_err(|error| StepError::new(error, model))
    }

    /// The means of the floats that have no gradient, and the model with equal integers.
    fn open_flush<M: Module>(&mut self, model: &M, parameters: &[Parameter]) -> Result<(Flat, M)> {
        self.meet(Call::Flush, parameters, &self.worker.clone())?;
        let moved = self.algorithm.standing().moved.unwrap_or_default();
        let is_statistic =
            |index: usize| !parameters[index].is_trained && moved.get(index) != Some(&true);
        let eligible: Vec<bool> = (0..parameters.len()).map(is_statistic).collect();
        let means = statistics::means(model, parameters, &eligible, &self.worker)?;
        let merged = self
            .buffers
            .with_equal_integers(model, parameters, &self.worker)?;
        self.widening.decide(&self.inner, parameters)?;
        Ok((means, merged))
    }

    fn limit_of_mean(&self) -> Option<f64> {
        self.settings.clip_norm.filter(|_| self.has_mean_gradient())
    }

    fn parts<'a>(
        &'a mut self,
        parameters: &'a [Parameter],
    ) -> (Driver<'a>, &'a mut ModuleOptimizer, Context<'a>) {
        let driver = Driver {
            limit: self.limit_of_mean(),
            algorithm: &mut *self.algorithm,
            clipping: &mut self.clipping,
        };
        let context = Context {
            parameters,
            reducer: &mut self.reducer,
            check: &mut self.check,
            worker: &self.worker,
        };
        (driver, &mut self.inner, context)
    }

    fn with_replica<M: Module>(
        &mut self,
        model: M,
        parameters: &[Parameter],
        stepper: Stepper<M>,
        work: impl FnOnce(&mut Driver, &mut dyn Replica, &mut Context) -> Result<()>,
    ) -> Result<M, StepError<M>> {
        let stepper = (stepper, self.widening.dtype());
        let (mut driver, inner, mut context) = self.parts(parameters);
        let mut replica = LiveReplica::new(model, parameters, inner, stepper, context.worker);
        match work(&mut driver, &mut replica, &mut context) {
            Ok(()) => Ok(replica.into_model(false)),
            Err(error) => Err(StepError::new(error, replica.into_model(true))),
        }
    }

    pub(super) fn mean(
        &mut self,
        model: &impl Module,
        grads: GradientsParams,
        share: Share,
    ) -> Result<Option<GradientsParams>> {
        let parameters = &parameters::list(model);
        if self.reducer.replicas_differ {
            self.refuse_real_difference(Occasion::Step, model, parameters)?;
        }
        let own = self.contribution(model, parameters, grads, share);
        self.widening.is_stepped_by_hand = true;
        let (driver, _, mut context) = self.parts(parameters);
        let means = driver.algorithm.mean(own, &mut context)?;
        self.seeds.advance(parameters, &self.reducer);
        self.hand_over(means, model, parameters)
    }

    pub(super) fn hand_over(
        &mut self,
        means: Option<Flat>,
        model: &impl Module,
        parameters: &[Parameter],
    ) -> Result<Option<GradientsParams>> {
        let (mut driver, _, mut context) = self.parts(parameters);
        let restore = |means| {
            let means = driver.finished(means, &mut context)?;
            let restored = parameters::restore_gradients(model, parameters, means);
            context.worker.abort_on_error(restored)
        };
        means.map(restore).transpose()
    }
}

/// The method, and what happens to its means.
struct Driver<'a> {
    algorithm: &'a mut dyn Algorithm,
    clipping: &'a mut Clipping,
    limit: Option<f64>,
}

impl Driver<'_> {
    fn finished(&mut self, mut means: Flat, context: &mut Context) -> Result<Flat> {
        if let Some(limit) = self.limit {
            let divisor = context.reducer.news.divisor;
            let clipped = self.clipping.clip_mean(&mut means, limit, divisor);
            context.worker.abort_on_error(clipped)?;
        }
        context.check.note(context.parameters, &means);
        Ok(means)
    }

    fn apply(
        &mut self,
        means: Option<Flat>,
        replica: &mut dyn Replica,
        context: &mut Context,
    ) -> Result<()> {
        means.map_or(Ok(()), |means| {
            replica.step_inner(self.finished(means, context)?)
        })
    }
}
