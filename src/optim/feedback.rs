//! The residuals of one model over their life: none yet, in use, or damaged.

use std::sync::{Arc, Mutex, MutexGuard};

use super::parameters::{self, Flat, Parameter};
use super::{CompressedOptimizerConfig, Residuals};
use crate::comm::{Description, lock};
use crate::reduce::{Buckets, Residual, Slot, Weighting, Work};
use crate::{Compression, Error, Result, Worker};

pub(super) struct Feedback {
    pub config: CompressedOptimizerConfig,
    ranks: usize,
    /// What `set_compression` has put in place of the configured one.
    pub chosen: Option<Compression>,
    /// Steps summed so far, those before a restore included. The warm-up follows it.
    pub steps: u64,
    /// Shared with a sum that runs in the background.
    state: Arc<Mutex<State>>,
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
    buckets: Buckets,
}

/// One step's sum, which all ranks have agreed on, ready to run on any thread.
pub(super) struct Summation {
    gradients: Flat,
    active: Vec<bool>,
    weighting: Weighting,
    /// `None` if there is nothing to do.
    residuals: Option<(Box<Binding>, Arc<Mutex<State>>)>,
}

impl Summation {
    /// The sum over all ranks of each active gradient.
    pub fn run(mut self, worker: &Worker) -> Result<(Flat, Work)> {
        let mut work = Work::default();
        if let Some((mut binding, state)) = self.residuals {
            let buckets = &mut binding.buckets;
            work = buckets.sum(&mut self.gradients, &self.active, self.weighting, worker)?;
            *lock(&state) = State::Bound(binding);
        }
        Ok((self.gradients, work))
    }
}

impl State {
    fn binding(&self) -> Result<Option<&Binding>> {
        match self {
            Self::Fresh => Ok(None),
            Self::Bound(binding) => Ok(Some(binding)),
            Self::Damaged => Err(Error::ResidualsDamaged),
        }
    }
}

impl Feedback {
    pub fn new(config: CompressedOptimizerConfig, ranks: usize) -> Self {
        Self {
            config,
            ranks,
            chosen: None,
            steps: 0,
            state: Arc::new(Mutex::new(State::Fresh)),
        }
    }

    /// The compression of the next step.
    pub fn compression(&self) -> Compression {
        self.chosen
            .unwrap_or_else(|| self.config.compression_at(self.steps))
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
        let (len, precision) = (parameter.len(), parameter.precision());
        self.config
            .stages(self.compression(), len, precision, self.ranks)
    }

    /// Waits for a sum in the background, which has the residuals meanwhile.
    fn state(&self, worker: &Worker) -> MutexGuard<'_, State> {
        worker.settle();
        lock(&self.state)
    }

    /// Refuses parameters that these residuals cannot serve.
    pub fn check(&self, parameters: &[Parameter], worker: &Worker) -> Result<()> {
        let state = self.state(worker);
        let Some(binding) = state.binding()? else {
            return Ok(());
        };
        let model = parameters::describe(parameters);
        let change = if binding.model != model {
            model.difference(&binding.model)
        } else if *binding.buckets.device() != parameters[0].device {
            format!("it has moved to {:?}", parameters[0].device)
        } else {
            return Ok(());
        };
        let reason = format!(
            "it is not the one that the residuals belong to, as {change}; use one optimizer or \
             `AllReduce` for each, or call `reset_residuals`"
        );
        Err(Error::setting("model or tensor list", reason))
    }

    /// Counts a step, in which this rank's gradients are multiplied by `scale`.
    pub fn begin(
        &mut self,
        parameters: &[Parameter],
        (gradients, active): (Flat, Vec<bool>),
        scale: f64,
    ) -> Summation {
        let momentum = self.config.momentum;
        let mut state = lock(&self.state);
        // A lone worker's gradients are the sum, once any restored residual has been delivered.
        let is_trivial = self.ranks == 1
            && momentum == 0.0
            && !matches!(&*state, State::Bound(binding) if binding.buckets.unsent().next().is_some());
        let mut residuals = None;
        // With a delay it binds all the same, so that a late gradient cannot meet another model.
        if !is_trivial || self.config.delay {
            // Damaged until proven whole, so that a caught panic leaves it that way too.
            let binding = match std::mem::replace(&mut *state, State::Damaged) {
                State::Bound(binding) if binding.compression == self.compression() => binding,
                State::Bound(binding) => self.bind(parameters, binding.buckets.residuals()),
                _ => self.bind(parameters, vec![Residual::default(); parameters.len()]),
            };
            match is_trivial {
                true => *state = State::Bound(binding),
                false => residuals = Some((binding, Arc::clone(&self.state))),
            }
        }
        self.steps += 1;
        let weighting = Weighting { scale, momentum };
        Summation {
            gradients,
            active,
            weighting,
            residuals,
        }
    }

    pub fn slots(&self, parameters: &[Parameter]) -> Vec<Slot> {
        let tensors = parameters.iter().map(|parameter| {
            (
                parameter.len(),
                parameter.precision(),
                self.stages(parameter),
            )
        });
        Slot::list(tensors, self.config.sizes, self.ranks)
    }

    fn bind(&self, parameters: &[Parameter], residuals: Vec<Residual>) -> Box<Binding> {
        let (slots, device) = (self.slots(parameters), &parameters[0].device);
        Box::new(Binding {
            model: parameters::describe(parameters),
            compression: self.compression(),
            paths: parameters
                .iter()
                .map(|parameter| parameter.path.clone())
                .collect(),
            buckets: Buckets::new(slots, residuals, self.config.sizes.bucket, device.clone()),
        })
    }

    pub fn save(&self, worker: &Worker) -> Result<Residuals> {
        let mut saved = Residuals::new(worker, self.steps);
        if let Some(Binding { paths, buckets, .. }) = self.state(worker).binding()? {
            for ((path, slot), residual) in
                paths.iter().zip(buckets.slots()).zip(buckets.residuals())
            {
                saved.add(path, slot, residual)?;
            }
        }
        Ok(saved)
    }

    /// Replaces the residuals, with one for each parameter. With no parameters any model will do.
    pub fn replace(&mut self, parameters: &[Parameter], residuals: Vec<Residual>, worker: &Worker) {
        *self.state(worker) = match parameters.is_empty() {
            true => State::Fresh,
            false => State::Bound(self.bind(parameters, residuals)),
        };
    }

    /// The L2 norm of all residuals together.
    pub fn norm(&self, worker: &Worker) -> Result<f64> {
        let (state, mut squares) = (self.state(worker), 0.0f64);
        let buckets = state.binding()?.map(|binding| &binding.buckets);
        for tensor in buckets.into_iter().flat_map(Buckets::unsent) {
            let sum = (tensor.clone() * tensor.clone()).sum().try_into_data()?;
            squares += sum.iter::<f64>().sum::<f64>();
        }
        Ok(squares.sqrt())
    }
}
