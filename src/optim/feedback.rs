//! The residuals of one model over their life: none yet, in use, or damaged.

use std::sync::{Arc, Mutex, MutexGuard};

use super::Residuals;
use super::config::Settings;
use super::parameters::{self, Flat, Parameter};
use crate::comm::{Description, lock};
use crate::ops::device::download;
use crate::reduce::{Buckets, Residual, Slot, Weighting, Work};
use crate::{Compression, Error, Method, Result, Worker};

pub(super) struct Feedback {
    pub config: Settings,
    ranks: usize,
    /// What `set_compression` has put in place of the configured one.
    pub chosen: Option<Compression>,
    /// Exchanges so far, those before a restore included. The warm-ups follow it.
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
    compressions: Vec<Compression>,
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
    pub fn new(config: Settings, ranks: usize) -> Self {
        Self {
            config,
            ranks,
            chosen: None,
            steps: 0,
            state: Arc::new(Mutex::new(State::Fresh)),
        }
    }

    /// The compression of the next exchange, outside any group.
    pub fn compression(&self) -> Compression {
        self.chosen
            .unwrap_or_else(|| self.config.compression_at(self.steps))
    }

    pub fn is_warming_up(&self) -> bool {
        self.chosen.is_none() && self.steps < self.config.dense_warmup
    }

    fn compression_of(&self, parameter: &Parameter) -> Compression {
        let own = self
            .config
            .group_compression(parameter)
            .filter(|_| !self.is_warming_up());
        own.unwrap_or_else(|| self.compression())
    }

    fn compressions(&self, parameters: &[Parameter]) -> Vec<Compression> {
        parameters
            .iter()
            .map(|parameter| self.compression_of(parameter))
            .collect()
    }

    /// Differs between ranks if any parameter's next compression does.
    pub fn summary(&self, parameters: &[Parameter]) -> String {
        let compression = self.compression();
        if self.config.groups.is_empty() {
            return compression.to_string();
        }
        let names: Vec<_> = self
            .compressions(parameters)
            .iter()
            .map(Compression::to_string)
            .collect();
        format!(
            "{compression} with groups {:08x}",
            crc32fast::hash(names.join(" ").as_bytes())
        )
    }

    /// How many steps the next exchange is for.
    pub fn local_steps(&self) -> u64 {
        if self.is_warming_up() {
            1
        } else {
            self.config.local_steps
        }
    }

    /// The largest gradient that the next step can take for `parameter` without overflow.
    pub fn largest_input(&self, parameter: &Parameter) -> f64 {
        let limits = self
            .stages(parameter)
            .map(|stage| stage.largest_input(parameter.precision()));
        match self.config.method {
            // A velocity grows to this multiple of a steady gradient.
            Method::Gradients => limits[0].min(limits[1]) * (1.0 - self.config.local_momentum),
            // An overflow in Adam's variance would be for good.
            _ => limits[0]
                .min(limits[1])
                .min(parameter.precision().max().sqrt() / 2.0),
        }
    }

    fn stages(&self, parameter: &Parameter) -> [Compression; 2] {
        let (len, precision) = (parameter.len(), parameter.precision());
        self.config
            .stages(self.compression_of(parameter), len, precision, self.ranks)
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
        let momentum = self.config.local_momentum;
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
                State::Bound(binding) if binding.compressions == self.compressions(parameters) => {
                    binding
                }
                State::Bound(binding) => self.bind(parameters, binding.buckets.residuals()),
                _ => self.bind(parameters, vec![Residual::default(); parameters.len()]),
            };
            match is_trivial {
                true => *state = State::Bound(binding),
                false => residuals = Some((binding, Arc::clone(&self.state))),
            }
        }
        self.steps = self.steps.saturating_add(1);
        let weighting = Weighting {
            scale,
            momentum,
            decay: self.config.residual_decay,
        };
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
        Slot::list(tensors, self.config.sizes(), self.ranks)
    }

    fn bind(&self, parameters: &[Parameter], residuals: Vec<Residual>) -> Box<Binding> {
        let (slots, device) = (self.slots(parameters), &parameters[0].device);
        Box::new(Binding {
            model: parameters::describe(parameters),
            compressions: self.compressions(parameters),
            paths: parameters
                .iter()
                .map(|parameter| parameter.path.clone())
                .collect(),
            buckets: Buckets::new(slots, residuals, self.config.bucket_size, device.clone()),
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
            let sum = download((tensor.clone() * tensor.clone()).sum())?;
            squares += sum.iter::<f64>().sum::<f64>();
        }
        Ok(squares.sqrt())
    }
}
