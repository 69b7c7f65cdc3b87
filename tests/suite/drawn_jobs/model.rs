//! A drawn job's model, loss and inner optimizer.

use std::ops::Range;

use burn::grad_clipping::GradientClipping;
use burn::module::{ModuleMapper, Param};
use burn::nn::Linear;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamConfig, ModuleOptimizer, Optimizer, SgdConfig};
use burn::prelude::*;
use burn_compress::QuantizedLinear;

use super::draw::{Inner, Job, ROWS};
use crate::replicas::Jitter;
use crate::support::{tensor, values};

pub const RATE: f64 = 0.0625;

#[derive(Module, Debug)]
pub enum AnyParam {
    Vector(Param<Tensor<1>>),
    Matrix(Param<Tensor<2>>),
    Filters(Param<Tensor<4>>),
}

impl AnyParam {
    fn new(values: &[f32], shape: &[usize]) -> Self {
        fn param<const D: usize>(values: &[f32], dims: [usize; D]) -> Param<Tensor<D>> {
            Param::from_tensor(tensor(values, dims, &Device::flex().autodiff()))
        }
        match *shape {
            [len] => Self::Vector(param(values, [len])),
            [rows, width] => Self::Matrix(param(values, [rows, width])),
            _ => Self::Filters(param(values, shape.try_into().unwrap())),
        }
    }

    fn flat(&self) -> Tensor<1> {
        match self {
            Self::Vector(param) => param.val(),
            Self::Matrix(param) => param.val().reshape([-1]),
            Self::Filters(param) => param.val().reshape([-1]),
        }
    }
}

#[derive(Module, Debug)]
pub struct Model {
    tensors: Vec<AnyParam>,
    /// A mean, a sum, rank 0's and each rank's own.
    state: Vec<Param<Tensor<1>>>,
}

/// Values from -1 to 1. A generator would take most of an unoptimised test's time.
fn noise(len: usize, seed: usize) -> impl Iterator<Item = f32> {
    (0..len as u32).map(move |index| {
        let bits = (index + 4096 * seed as u32).wrapping_mul(0x9e37_79b1);
        ((bits ^ bits >> 15).wrapping_mul(0x85eb_ca6b) >> 16) as f32 / 32768.0 - 1.0
    })
}

impl Model {
    /// Without the tie, which plain Burn cannot train. Each `seed` gives other weights.
    pub fn untied(job: &Job, seed: usize) -> Self {
        let param = |(position, shape): (usize, &&[usize])| {
            let values = noise(shape.iter().product(), 1000 + 10 * seed + position);
            AnyParam::new(&Vec::from_iter(values), shape)
        };
        Self {
            tensors: job.shapes.iter().enumerate().map(param).collect(),
            state: (0..4 * usize::from(job.has_state))
                .map(|_| {
                    Param::from_tensor(Tensor::zeros([1], &Device::flex().autodiff())).no_grad()
                })
                .collect(),
        }
    }

    pub fn new(job: &Job, seed: usize) -> Self {
        let mut model = Self::untied(job, seed);
        let twin = job.tied.map(|position| model.tensors[position].clone());
        model.tensors.extend(twin);
        model
    }

    /// The mean loss of some samples. Each sample's gradient is one pattern plus a multiple of another.
    pub fn loss(&self, job: &Job, step: usize, rows: Range<usize>) -> Tensor<1> {
        let multiple = (rows.start + rows.end - 1) as f32 / ROWS as f32 - 1.0;
        let uses = (0..job.shapes.len()).chain(job.tied).enumerate();
        let term = |(place, position): (usize, usize)| {
            let param = self.tensors.get(place).unwrap_or(&self.tensors[position]);
            let weights = param.flat();
            let ([len], seed) = (weights.dims(), 20 * step + 2 * place);
            let (share, multiple) = match job.rare == Some(position) {
                true if step % 3 != 1 || rows.start > 0 => return None,
                true => (10.0 / rows.len() as f32, 0.0),
                false => (1.0, multiple),
            };
            let patterns = noise(len, seed).zip(noise(len, seed + 1));
            let slopes = Vec::from_iter(patterns.map(|(first, second)| first + multiple * second));
            let mut slopes = tensor(&slopes, [len], &weights.device());
            if let (AnyParam::Matrix(weight), Some(backward)) = (param, job.backward) {
                // The output for the identity has the gradient of the weights themselves.
                let layer = QuantizedLinear::from(Linear {
                    weight: weight.clone(),
                    bias: None,
                });
                let identity = Tensor::<2>::eye(weight.dims()[0], &weights.device());
                let output = layer
                    .with_backward(backward)
                    .forward(identity.require_grad());
                let bowl = weights.square().sum() * (job.curvature / 2.0);
                return Some(((output.reshape([-1]) * slopes).sum() + bowl) * share);
            }
            if job.curvature > 0.0 {
                slopes = slopes + weights.clone() * (job.curvature / 2.0);
            }
            Some((weights * slopes).sum() * share)
        };
        let loss = uses.filter_map(term).reduce(Tensor::add).unwrap();
        match job.spoilt_step == Some(step) && rows.start == 0 {
            true => loss * f32::NAN,
            false => loss,
        }
    }

    /// Changes the state by a rank's samples. One device adds 1, `ROWS`, 1 and 1.
    pub fn observe(mut self, rows: Range<usize>, id: usize) -> Self {
        let mean = (rows.start + rows.end) as f32 / ROWS as f32;
        for (state, change) in
            self.state
                .iter_mut()
                .zip([mean, rows.len() as f32, 1.0, 1.0 + id as f32])
        {
            *state = state.clone().map(|old| old + change);
        }
        self
    }

    pub fn state(&self) -> Vec<f32> {
        self.state
            .iter()
            .map(|state| values(state.val())[0])
            .collect()
    }

    pub fn shifted(self) -> Self {
        struct Shifter;
        impl ModuleMapper for Shifter {
            fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
                param.map(|old| (old + 0.5).detach().require_grad())
            }
        }
        burn_compress::retie(Self {
            tensors: self.tensors.map(&mut Shifter),
            ..self
        })
    }

    /// Those of each tensor, with a tied one once.
    pub fn weights(&self, job: &Job) -> Vec<f32> {
        let mut all: Vec<Vec<f32>> = self.tensors.iter().map(|one| values(one.flat())).collect();
        for twin in all.split_off(job.shapes.len()) {
            assert!(twin == all[job.tied.unwrap()], "the tie has come apart");
        }
        all.concat()
    }
}

/// With `jitter`, it moves each weight by that many units in the last place.
pub fn optimizer(inner: Inner, jitter: Option<usize>) -> ModuleOptimizer {
    fn wrap(inner: impl Optimizer, jitter: Option<usize>) -> ModuleOptimizer {
        match jitter {
            Some(units) => Jitter { inner, units }.into(),
            None => inner.into(),
        }
    }
    let (sgd, momentum) = (SgdConfig::new(), MomentumConfig::new().with_momentum(0.5));
    match inner {
        Inner::Sgd => wrap(sgd.build(), jitter),
        Inner::Momentum => wrap(
            sgd.with_momentum(Some(momentum.with_dampening(0.0)))
                .build(),
            jitter,
        ),
        // With the usual epsilon, a gradient's last bit would decide a step near zero.
        Inner::Adam => wrap(AdamConfig::new().with_epsilon(ADAM_EPSILON).build(), jitter),
        Inner::Clipped => wrap(sgd.build(), jitter).with_grad_clipping(GradientClipping::Norm(4.0)),
    }
}

pub const ADAM_EPSILON: f32 = 1e-2;
