//! Finds out when, in a backward pass, each parameter's gradient is first there.
//!
//! That is often long before Burn gives it to the parameter. `Linear` multiplies by a reshaped view
//! of its weight, and such views are the last that Burn comes to. So one pass is studied, and each
//! parameter gets for its ready point the first tensor that had the very values of its gradient.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use burn::module::Module;
use burn::optim::{GradientsAccumulator, GradientsParams};
use burn::tensor::{Shape, Tensor};

use crate::Result;
use crate::comm::lock;
use crate::compat::device::download;
use crate::layout::Precision;
use crate::model::parameters::{self, Parameter};
use crate::ops::flat;
use crate::ops::gradient_hook::{Gradient, GradientHook, with_gradient_hook};

/// A shape, and how many gradients of that shape came before. Another batch size changes neither.
pub(crate) type ReadyPoint = (Shape, usize);

/// The gradients of `loss`. `watcher` is shown each one that the pass makes, and comes back after it.
pub(crate) fn watched<W: Send + 'static>(
    loss: Tensor<1>,
    model: &impl Module,
    watcher: W,
    show: fn(&mut W, ReadyPoint, Gradient),
) -> (GradientsParams, W) {
    let state = Arc::new(Mutex::new((Some(watcher), HashMap::<Shape, usize>::new())));
    // Burn may keep the hook after a panic, and whoever waits for the watcher must see it go.
    let weak = Arc::downgrade(&state);
    let hook = GradientHook(Arc::new(move |gradient: Gradient| {
        if let Some(state) = weak.upgrade()
            && let (Some(watcher), counts) = &mut *lock(&state)
        {
            let count = counts.entry(gradient.shape()).or_default();
            show(watcher, (gradient.shape(), *count), gradient);
            *count += 1;
        }
    }));
    let gradients = GradientsParams::from_grads(with_gradient_hook(loss, hook).backward(), model);
    let watcher = lock(&state).0.take();
    (gradients, watcher.expect("only this takes it"))
}

/// As Burn adds up micro-batches.
pub(crate) fn added<M: Module>(
    earlier: GradientsParams,
    new: GradientsParams,
    model: &M,
) -> GradientsParams {
    let mut all = GradientsAccumulator::new();
    all.accumulate(model, earlier);
    all.accumulate(model, new);
    all.grads()
}

/// The length and the checksum of a gradient's values.
type Fingerprint = (usize, u32);

fn fingerprint_of(gradient: Tensor<1>) -> Result<Fingerprint> {
    let precision = Precision::of(gradient.dtype())?;
    let data = download(flat::cast(gradient, precision.float()))?;
    Ok((data.num_elements(), crc32fast::hash(data.as_bytes())))
}

struct Study {
    lens: HashSet<usize>,
    /// For each print, its place among them and its first ready point.
    firsts: HashMap<Fingerprint, (u32, ReadyPoint)>,
}

/// For each parameter that has a gradient, its ready point and the place of that in the pass.
pub(crate) type ReadyPoints = Vec<Option<(u32, ReadyPoint)>>;

/// The gradients of `loss`, and their ready points. It reads each from the device.
pub(crate) fn studied(
    loss: Tensor<1>,
    model: &impl Module,
    parameters: &[Parameter],
) -> (GradientsParams, ReadyPoints) {
    let study = Study {
        lens: parameters.iter().map(Parameter::len).collect(),
        firsts: HashMap::new(),
    };
    // A fault of the device only leaves a gradient without a ready point. The step reports it.
    let (gradients, study) = watched(loss, model, study, |study, ready_point, gradient| {
        if study.lens.contains(&ready_point.0.num_elements())
            && let Ok(print) = fingerprint_of(gradient.into_flat())
        {
            let place = study.firsts.len() as u32;
            study.firsts.entry(print).or_insert((place, ready_point));
        }
    });
    let all = vec![true; parameters.len()];
    let finals = parameters::copy_gradients(model, parameters, &gradients, &all);
    let ready_point =
        |gradient: Option<_>| study.firsts.get(&fingerprint_of(gradient?).ok()?).cloned();
    (gradients, finals.into_iter().map(ready_point).collect())
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
    use burn::tensor::{Device, Distribution};

    use super::*;

    /// Burn's order is no promise. If it changed, the gradients could all come at the end.
    #[test]
    fn the_matrices_of_burns_transformer_come_long_before_its_pass_ends() {
        let device = Device::flex().autodiff();
        let model = TransformerEncoderConfig::new(4, 8, 2, 3).init(&device);
        let parameters = parameters::list(&model);
        let loss = |batch| {
            let input = Tensor::random([batch, 3, 4], Distribution::Default, &device);
            let output = model.forward(TransformerEncoderInput::new(input.clone()));
            (output * input).sum()
        };
        let (_, ready_points) = studied(loss(2), &model, &parameters);
        let note = |all: &mut Vec<ReadyPoint>, ready_point, _| all.push(ready_point);
        let (_, all) = watched(loss(5), &model, Vec::new(), note);

        for (parameter, ready_point) in parameters.iter().zip(ready_points) {
            if let Some(rest) = parameter.path.strip_prefix("layers.2.")
                && rest.ends_with("weight")
            {
                let place = all
                    .iter()
                    .position(|other| *other == ready_point.as_ref().unwrap().1);
                assert!(place.unwrap() < all.len() / 3, "{}", parameter.path);
            }
        }
    }
}
