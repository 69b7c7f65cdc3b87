//! One rank's model and inner optimizer, with the model's type hidden.

use burn::module::Module;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{GradientsParams, ModuleOptimizer, SgdConfig};
use burn::tensor::{DType, Tensor};

use crate::compat::{FloatSnapshot, apply_running_updates, step_alone};
use crate::model::{Flat, Parameter, are_present, parameters, probe, ties};
use crate::ops::{flat, scan};
use crate::{Result, Worker};

pub(crate) trait Replica {
    /// The weights of the chosen parameters.
    fn read(&self, chosen: &[bool]) -> Result<Flat>;

    fn write(&mut self, weights: Flat) -> Result<()>;

    fn step_inner(&mut self, gradients: Flat) -> Result<()>;

    /// Steps the inner optimizer on one parameter's `weights` and gradient, which may be a piece of it.
    /// The model stays as it is.
    fn step_piece(&mut self, index: usize, weights_and_gradient: [Tensor<1>; 2]) -> Tensor<1>;

    fn inner(&mut self) -> &mut ModuleOptimizer;

    /// Whether [`step_inner`](Self::step_inner) does nothing but step the inner optimizer.
    fn steps_plainly(&self) -> Result<bool>;

    /// If the call fails later, its caller gets back the model as it is now.
    fn keep_copy(&mut self);

    /// If the call fails later, the inner optimizer goes back to the state that it has now.
    fn keep_inner(&mut self);
}

type Optimize<M> = fn(M, &mut ModuleOptimizer, ModuleLearningRate, GradientsParams) -> M;

/// How the inner optimizer is to step.
pub(crate) struct Stepper<M> {
    pub rate: ModuleLearningRate,
    /// What the user has put in place of the optimizer's own step.
    pub optimize: Option<Optimize<M>>,
}

impl<M: Module> Stepper<M> {
    pub fn plain(rate: impl Into<ModuleLearningRate>) -> Self {
        Self {
            rate: rate.into(),
            optimize: None,
        }
    }
}

pub(crate) struct LiveReplica<'a, M> {
    /// Empty only while Burn has the model.
    model: Option<M>,
    copy: Option<M>,
    inner_copy: Option<ModuleOptimizer>,
    parameters: &'a [Parameter],
    inner: &'a mut ModuleOptimizer,
    stepper: Stepper<M>,
    /// The type in which narrower parameters step, if not in their own.
    wide: Option<DType>,
    worker: &'a Worker,
}

impl<'a, M: Module> LiveReplica<'a, M> {
    pub fn new(
        model: M,
        parameters: &'a [Parameter],
        inner: &'a mut ModuleOptimizer,
        (stepper, wide): (Stepper<M>, Option<DType>),
        worker: &'a Worker,
    ) -> Self {
        Self {
            model: Some(model),
            copy: None,
            inner_copy: None,
            parameters,
            inner,
            stepper,
            wide,
            worker,
        }
    }

    pub fn model(&self) -> &M {
        self.model.as_ref().expect("Burn has given the model back")
    }

    /// The model after a call that has or has not failed.
    pub fn into_model(self, has_failed: bool) -> M {
        if let Some(inner) = self.inner_copy.filter(|_| has_failed) {
            *self.inner = inner;
        }
        let copy = self.copy.filter(|_| has_failed);
        let model = copy.or(self.model).expect("Burn has given the model back");
        ties::restore(model, self.parameters)
    }

    /// Gives the chosen parameters the types that they have in `parameters`.
    fn cast(&mut self, chosen: &[bool], parameters: &[Parameter]) -> Result<()> {
        let weights = self.read(chosen);
        self.write_as(self.worker.abort_on_error(weights)?, parameters)
    }

    fn write_as(&mut self, weights: Flat, parameters: &[Parameter]) -> Result<()> {
        let weights = self
            .worker
            .abort_on_error(parameters::send_home(weights, parameters))?;
        let write = |model| parameters::write(model, parameters, weights);
        self.model = self.model.take().map(write);
        Ok(())
    }

    fn optimize(&mut self, gradients: Flat, parameters: &[Parameter]) -> Result<()> {
        let gradients = parameters::restore_gradients(self.model(), parameters, gradients);
        let gradients = self.worker.abort_on_error(gradients)?;
        let Stepper { rate, optimize } = &self.stepper;
        let step = |model| match optimize {
            Some(optimize) => optimize(model, self.inner, rate.clone(), gradients),
            None => self.inner.step(rate.clone(), model, gradients),
        };
        self.model = self.model.take().map(step);
        Ok(())
    }
}

impl<M: Module> Replica for LiveReplica<'_, M> {
    fn read(&self, chosen: &[bool]) -> Result<Flat> {
        parameters::read(self.model(), self.parameters, chosen)
    }

    fn write(&mut self, weights: Flat) -> Result<()> {
        self.write_as(weights, self.parameters)
    }

    fn step_inner(&mut self, gradients: Flat) -> Result<()> {
        let Some(wide) = self.wide else {
            return self.optimize(gradients, self.parameters);
        };
        let (mut widened, mut chosen) = (self.parameters.to_vec(), are_present(&gradients));
        for (parameter, is_chosen) in widened.iter_mut().zip(&mut chosen) {
            *is_chosen &= parameter.is_narrower_than(wide);
            if *is_chosen {
                parameter.dtype = wide;
            }
        }
        self.cast(&chosen, &widened)?;
        self.optimize(gradients, &widened)?;
        self.cast(&chosen, self.parameters)
    }

    fn step_piece(&mut self, index: usize, both: [Tensor<1>; 2]) -> Tensor<1> {
        let (parameter, float) = (&self.parameters[index], both[0].dtype());
        let wide = self.wide.filter(|&wide| parameter.is_narrower_than(wide));
        let shape = probe::piece_shape(&parameter.shape, both[0].dims()[0]);
        let both = both.map(|flat| flat::cast(flat, wide.unwrap_or(parameter.dtype)));
        let stepped = step_alone(
            self.inner,
            self.stepper.rate.clone(),
            (&parameter.path, parameter.id),
            &shape,
            both,
        );
        flat::cast(
            stepped.expect("Burn steps tensors of one to eight dimensions"),
            float,
        )
    }

    fn inner(&mut self) -> &mut ModuleOptimizer {
        self.inner
    }

    fn steps_plainly(&self) -> Result<bool> {
        let Some(optimize) = self.stepper.optimize else {
            return Ok(true);
        };
        // So large a step makes any clamp or clipping show.
        let gradients = || {
            let large = |one: &Parameter| {
                let is_stepped = one.is_trained && one.tie.is_none() && one.len() > 0;
                is_stepped
                    .then(|| flat::zeros(one.len(), one.precision().float(), &one.device) + 1e3)
            };
            parameters::restore_gradients(
                self.model(),
                self.parameters,
                self.parameters.iter().map(large).collect(),
            )
        };
        let checksums = |model: M| {
            apply_running_updates(&model);
            scan::checksums(&parameters::read(
                &model,
                self.parameters,
                &vec![true; self.parameters.len()],
            )?)
        };
        let sgd = &mut SgdConfig::new().init();
        let plain = checksums(sgd.step(1.0, self.model().clone(), gradients()?))?;
        let before = FloatSnapshot::of(self.model());
        let own = checksums(optimize(
            self.model().clone(),
            sgd,
            1.0.into(),
            gradients()?,
        ));
        before.put_back(self.model());
        Ok(plain == own?)
    }

    fn keep_copy(&mut self) {
        self.copy = self.model.clone();
    }

    fn keep_inner(&mut self) {
        self.inner_copy = Some(self.inner.clone());
    }
}
