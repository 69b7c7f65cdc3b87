//! The residuals of one model over their life: none yet, in use, or damaged.

use burn::module::Module;
use burn::tensor::{Device, Tensor};

use super::parameters::{self, Parameter};
use super::{CompressedOptimizerConfig, Residuals};
use crate::comm::Description;
use crate::reduce::{AllReduce, Residual, Slot, Work};
use crate::{Compression, Error, Result, Worker};

pub(super) struct Feedback {
    config: CompressedOptimizerConfig,
    worker: Worker,
    state: State,
    /// Steps summed so far, those before a restore included. The warm-up follows it.
    steps: u64,
}

enum State {
    /// No residuals, so any model will do.
    Fresh,
    Bound(Box<Binding>),
    Damaged,
}

/// Residuals, and the model that they belong to.
struct Binding {
    model: Description,
    paths: Vec<String>,
    /// What the slots were made for.
    compression: Compression,
    all_reduce: AllReduce,
}

impl Feedback {
    pub fn new(config: CompressedOptimizerConfig, worker: Worker) -> Self {
        Self {
            config,
            worker,
            state: State::Fresh,
            steps: 0,
        }
    }

    /// The compression of the next step.
    pub fn compression(&self) -> Compression {
        self.config.compression_at(self.steps)
    }

    pub fn set_compression(&mut self, compression: Compression) {
        self.config.compression = compression;
        self.config.density_warmup = 0;
    }

    /// The largest gradient that the next step can take for `parameter` without overflow.
    pub fn largest_input(&self, parameter: &Parameter) -> f64 {
        let limits = self
            .stages(parameter)
            .map(|stage| stage.largest_input(parameter.precision()));
        // A velocity grows to this multiple of a steady gradient.
        limits[0].min(limits[1]) * (1.0 - self.config.momentum)
    }

    fn stages(&self, parameter: &Parameter) -> [Compression; 2] {
        self.config.stages(
            self.compression(),
            parameter.len(),
            parameter.precision(),
            self.worker.size(),
        )
    }

    /// Refuses a step that these residuals cannot serve.
    pub fn check(&self, model: &Description, device: &Device) -> Result<()> {
        let Some(binding) = self.binding()? else {
            return Ok(());
        };
        let change = if binding.model != *model {
            model.difference(&binding.model)
        } else if binding.all_reduce.device() != device {
            format!("it has moved to {device:?}")
        } else {
            return Ok(());
        };
        let reason = format!(
            "it is not the one that the residuals belong to, as {change}; use one optimizer for \
             each model, or call `reset_residuals`"
        );
        Err(Error::setting("model", reason))
    }

    /// Replaces the active gradients with their mean over all ranks.
    pub fn sum(
        &mut self,
        parameters: &[Parameter],
        flat: &mut [Option<Tensor<1>>],
        active: &[bool],
        share: f64,
        work: &mut Work,
    ) -> Result<()> {
        let momentum = self.config.momentum;
        if self.worker.size() == 1 && momentum == 0.0 {
            self.steps += 1;
            return Ok(());
        }
        // Damaged until proven whole, so that a caught panic leaves it that way too.
        let mut binding = match std::mem::replace(&mut self.state, State::Damaged) {
            State::Bound(binding) if binding.compression == self.compression() => binding,
            State::Bound(binding) => self.bind(parameters, binding.all_reduce.residuals()),
            _ => self.bind(parameters, vec![Residual::default(); parameters.len()]),
        };
        binding
            .all_reduce
            .sum(flat, active, (share, momentum), work)?;
        self.steps += 1;
        self.state = State::Bound(binding);
        Ok(())
    }

    fn slots(&self, parameters: &[Parameter]) -> Vec<Slot> {
        let tensors = parameters.iter().map(|parameter| {
            (
                parameter.len(),
                parameter.precision(),
                self.stages(parameter),
            )
        });
        Slot::list(
            tensors,
            (self.config.block_size, self.config.dense_below),
            self.worker.size(),
        )
    }

    fn bind(&self, parameters: &[Parameter], residuals: Vec<Residual>) -> Box<Binding> {
        let (slots, device) = (self.slots(parameters), parameters[0].device.clone());
        Box::new(Binding {
            model: parameters::describe(parameters),
            compression: self.compression(),
            paths: parameters
                .iter()
                .map(|parameter| parameter.path.clone())
                .collect(),
            all_reduce: AllReduce::new(
                slots,
                residuals,
                self.config.bucket_size,
                &self.worker,
                device,
            ),
        })
    }

    fn binding(&self) -> Result<Option<&Binding>> {
        match &self.state {
            State::Fresh => Ok(None),
            State::Bound(binding) => Ok(Some(binding)),
            State::Damaged => Err(Error::ResidualsDamaged),
        }
    }

    pub fn save(&self) -> Result<Residuals> {
        let mut saved = Residuals::new(&self.worker, self.steps);
        if let Some(Binding {
            paths, all_reduce, ..
        }) = self.binding()?
        {
            for ((path, slot), residual) in paths
                .iter()
                .zip(all_reduce.slots())
                .zip(all_reduce.residuals())
            {
                saved.add(path, slot, residual)?;
            }
        }
        Ok(saved)
    }

    pub fn load(&mut self, model: &impl Module, saved: &Residuals) -> Result<()> {
        let parameters = parameters::list(model);
        let residuals = saved.upload(&parameters, &self.slots(&parameters), &self.worker)?;
        self.steps = saved.steps;
        self.state = match parameters.is_empty() {
            true => State::Fresh,
            false => State::Bound(self.bind(&parameters, residuals)),
        };
        Ok(())
    }

    pub fn reset(&mut self) {
        self.state = State::Fresh;
    }

    pub fn norm(&self) -> Result<f64> {
        self.binding()?
            .map_or(Ok(0.0), |binding| binding.all_reduce.residual_norm())
    }
}
