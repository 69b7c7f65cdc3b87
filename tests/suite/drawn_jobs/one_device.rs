//! The reference: plain Burn on the whole batch.

use burn::module::{ModuleVisitor, Param};
use burn::optim::GradientsParams;
use burn::prelude::*;

use super::draw::{Act, Inner, Job, ROWS};
use super::model::{Model, RATE, optimizer};

/// Multiplies each gradient by `factor`, and adds up the squares from before.
struct Scaler<'a> {
    gradients: &'a mut GradientsParams,
    factor: f64,
    squares: f64,
}

impl ModuleVisitor for Scaler<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(gradient) = self.gradients.remove::<D>(param.id) {
            self.squares += gradient.clone().square().sum().into_scalar::<f64>();
            self.gradients.register(param.id, gradient * self.factor);
        }
    }
}

fn clip(gradients: &mut GradientsParams, model: &Model, limit: f64) {
    let mut scaler = Scaler {
        gradients,
        factor: 1.0,
        squares: 0.0,
    };
    model.visit(&mut scaler);
    scaler.factor = (limit / scaler.squares.sqrt()).min(1.0);
    model.visit(&mut scaler);
}

pub fn train(job: &Job) -> Vec<f32> {
    let inner = match job.inner {
        _ if job.has("local_momentum") => Inner::Momentum,
        _ if job.settings["method"] == "onebit-adam" => Inner::Adam,
        inner => inner,
    };
    let (mut optim, mut model) = (optimizer(inner, None), Model::untied(job, 0));
    let mut delayed = None;
    for &act in &job.acts {
        let due = match act {
            // The ranks hear of the NaN only after they have applied the gradient before it.
            Act::Step(step) if job.spoilt_step == Some(step) => {
                delayed.take_if(|_| job.has("delayed_agreement"))
            }
            Act::Step(step) => {
                let loss = model.loss(job, step, 0..ROWS);
                let mut gradients = GradientsParams::from_grads(loss.backward(), &model);
                if let Some(limit) = job.settings["clip_norm"].as_f64() {
                    clip(&mut gradients, &model, limit);
                }
                match job.has("delay") {
                    true => delayed.replace(gradients),
                    false => Some(gradients),
                }
            }
            Act::Flush => delayed.take(),
            Act::Switch(_) => None,
            Act::Shift => {
                (model, delayed) = (model.shifted(), None);
                None
            }
        };
        if let Some(gradients) = due {
            model = optim.step(RATE, model, gradients);
        }
    }
    model.weights(job)
}
