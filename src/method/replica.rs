//! One rank's model and inner optimizer, with the model's type hidden.

use burn::module::Module;
use burn::optim::ModuleOptimizer;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;

use crate::model::{Flat, Parameter, parameters};
use crate::{Result, Worker};

pub(crate) trait Replica {
    /// The weights of the chosen parameters.
    fn read(&self, chosen: &[bool]) -> Result<Flat>;

    fn write(&mut self, weights: Flat) -> Result<()>;

    fn step_inner(&mut self, gradients: Flat) -> Result<()>;

    /// If the call fails later, its caller gets back the model as it is now.
    fn keep_copy(&mut self);
}

pub(crate) struct LiveReplica<'a, M> {
    /// Empty only while Burn has the model.
    model: Option<M>,
    copy: Option<M>,
    parameters: &'a [Parameter],
    inner: &'a mut ModuleOptimizer,
    rate: ModuleLearningRate,
    worker: &'a Worker,
}

impl<'a, M: Module> LiveReplica<'a, M> {
    pub fn new(
        model: M,
        parameters: &'a [Parameter],
        inner: &'a mut ModuleOptimizer,
        rate: ModuleLearningRate,
        worker: &'a Worker,
    ) -> Self {
        Self {
            model: Some(model),
            copy: None,
            parameters,
            inner,
            rate,
            worker,
        }
    }

    pub fn model(&self) -> &M {
        self.model.as_ref().expect("Burn has given the model back")
    }

    /// The model after a call that has or has not failed.
    pub fn into_model(self, has_failed: bool) -> M {
        let copy = self.copy.filter(|_| has_failed);
        copy.or(self.model).expect("Burn has given the model back")
    }
}

impl<M: Module> Replica for LiveReplica<'_, M> {
    fn read(&self, chosen: &[bool]) -> Result<Flat> {
        parameters::read(self.model(), self.parameters, chosen)
    }

    fn write(&mut self, weights: Flat) -> Result<()> {
        let weights = self
            .worker
            .alone(parameters::send_home(weights, self.parameters))?;
        let write = |model| parameters::write(model, self.parameters, weights);
        self.model = self.model.take().map(write);
        Ok(())
    }

    fn step_inner(&mut self, gradients: Flat) -> Result<()> {
        let gradients = parameters::restore_gradients(self.model(), self.parameters, gradients);
        let gradients = self.worker.alone(gradients)?;
        let step = |model| self.inner.step(self.rate.clone(), model, gradients);
        self.model = self.model.take().map(step);
        Ok(())
    }

    fn keep_copy(&mut self) {
        self.copy = self.model.clone();
    }
}
