//! Finds out what an optimizer does with one of a model's parameters, which Burn does not show.

use burn::grad_clipping::GradientClipping;
use burn::optim::ModuleOptimizer;
use burn::tensor::{DType, Shape, Tensor, TensorData};

use super::Parameter;
use crate::compat::device::catch_fault;
use crate::compat::{OptimizerState, Trial, step_alone, trial_step, without_state};

/// A search for a limit covers this factor on either side of 1.
const RANGE: f64 = (1u64 << 30) as f64;
/// A limit is confirmed if gradients this much under and over it act differently.
const MARGIN: f64 = 1.001;

/// A [`trial_step`] on `parameter`. Returns `None` if the optimizer cannot take it.
pub(crate) fn first_step(
    optimizer: &ModuleOptimizer,
    Parameter {
        path, id, device, ..
    }: &Parameter,
    shape: Shape,
    trial: Trial,
) -> Option<(TensorData, ModuleOptimizer)> {
    catch_fault(|| trial_step(optimizer, (path, *id), (shape, device), trial)).ok()?
}

/// On a GPU, each of these many small steps would wait for the device.
fn on_a_cpu(parameter: &Parameter) -> Parameter {
    Parameter {
        #[cfg(feature = "flex")]
        device: burn::tensor::Device::flex(),
        ..parameter.clone()
    }
}

/// Whether each value's step and state are its own, as under Adam, so that the optimizer can take
/// `parameter` in pieces. They are not under Muon, LAMB or a limit on the norm.
pub(crate) fn is_elementwise(optimizer: &ModuleOptimizer, parameter: &Parameter) -> bool {
    // Some optimizers factor their state only from 128 rows and columns on.
    const MOST: usize = 128;
    let (parameter, mut dims) = (on_a_cpu(parameter), parameter.shape.to_vec());
    let mut longest = Vec::from_iter(0..dims.len());
    longest.sort_by_key(|&axis| std::cmp::Reverse(dims[axis]));
    for (place, axis) in longest.into_iter().enumerate() {
        dims[axis] = dims[axis].min(if place < 2 { MOST } else { 2 });
    }
    let (shape, kept) = (Shape::from(dims), 3);
    let steps = |shape: Shape| {
        let (mut fresh, len) = (without_state(optimizer), shape.num_elements());
        // The values beyond the first few are far larger, so they would decide any norm.
        let made_up = |phase: f32, size: f32| {
            let value = |index: usize| {
                (index as f32 * 1.7 + phase).sin() * if index < kept { size } else { 100.0 * size }
            };
            Tensor::<1>::from_data(
                TensorData::new((0..len).map(value).collect(), [len]),
                (&parameter.device, DType::F32),
            )
        };
        let mut weights = made_up(0.5, 1.0);
        for (phase, size) in [(1.0, 1e-3), (2.0, RANGE as f32)] {
            let name = (&*parameter.path, parameter.id);
            weights = step_alone(
                &mut fresh,
                1.0.into(),
                name,
                &shape,
                [weights, made_up(phase, size)],
            )?;
        }
        let state = OptimizerState::of(&fresh).ok()?;
        let is_of_each_value = state.tensors.iter().all(|tensor| tensor.shape == shape);
        // Adam's step hides the size of its gradient, and its state does not.
        let firsts = weights
            .into_data()
            .iter::<f64>()
            .take(kept)
            .collect::<Vec<_>>();
        is_of_each_value.then(|| {
            [
                firsts,
                state.floats().chunks(len).map(|values| values[0]).collect(),
            ]
            .concat()
        })
    };
    let piece = piece_shape(&shape, kept.min(shape.num_elements()));
    let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-4 * b.abs();
    let alike = || {
        Some(
            steps(shape.clone())?
                .iter()
                .zip(&steps(piece)?)
                .all(is_close),
        )
    };
    matches!(catch_fault(alike), Ok(Some(true)))
}

/// The shape in which an optimizer takes `len` values of a tensor of `shape`.
pub(crate) fn piece_shape(shape: &Shape, len: usize) -> Shape {
    if len == shape.num_elements() {
        return shape.clone();
    }
    let ones = std::iter::repeat_n(1, shape.num_dims() - 1);
    Vec::from_iter(ones.chain([len])).into()
}

/// The weights and then the state after a step on a stand-in of so many rows.
fn outcome(
    optimizer: &ModuleOptimizer,
    parameter: &Parameter,
    rows: usize,
    trial: Trial,
) -> Option<(f64, Vec<f64>)> {
    let mut shape = vec![1; parameter.shape.num_dims()];
    *shape.first_mut()? = rows;
    let parameter = &on_a_cpu(parameter);
    let (weights, stepped) = first_step(optimizer, parameter, shape.into(), trial)?;
    Some((
        weights.iter::<f64>().next()?,
        OptimizerState::of(&stepped).ok()?.floats(),
    ))
}

/// Whether the optimizer has state, and shrinks the weights apart from it, as AdamW does. Burn's
/// record cannot tell such an optimizer from one that has the same state and does not.
pub(crate) fn decays_apart(optimizer: &ModuleOptimizer, parameter: &Parameter) -> Option<bool> {
    let step = |weight| {
        outcome(
            optimizer,
            parameter,
            2,
            Trial {
                weight,
                gradient: 0.0,
                rate: 1e4,
            },
        )
    };
    let ((weight, state), (_, at_zero)) = (step(1.0)?, step(0.0)?);
    (!state.is_empty()).then_some((weight - 1.0).abs() > 1e-5 && state == at_zero)
}

pub(crate) fn limit_of(
    &(GradientClipping::Value(limit) | GradientClipping::Norm(limit)): &GradientClipping,
) -> f32 {
    limit
}

/// How the optimizer clips `parameter`. It tries the `likely` ways first.
pub(crate) fn clipping(
    optimizer: &ModuleOptimizer,
    parameter: &Parameter,
    likely: &[GradientClipping],
) -> Option<GradientClipping> {
    let step = |rows, gradient| {
        outcome(
            optimizer,
            parameter,
            rows,
            Trial {
                weight: 0.0,
                gradient,
                rate: 1.0,
            },
        )
    };
    let at_most = [step(1, 4.0 * RANGE)?, step(4, 4.0 * RANGE)?];
    // A gradient is clipped if it has the effect of a far larger one.
    let is_clipped = |rows: usize, gradient: f64| {
        let (weight, state) = &at_most[rows / 4];
        let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= 2e-6 * b.abs();
        step(rows, gradient)
            .is_some_and(|own| is_close((&own.0, weight)) && own.1.iter().zip(state).all(is_close))
    };
    let (mut under, mut over) = (1.0 / RANGE, RANGE);
    if !is_clipped(1, over) || is_clipped(1, under) {
        return None;
    }
    let mut likely = Vec::from_iter(likely.iter().map(limit_of));
    likely.sort_by(f32::total_cmp);
    likely.dedup();
    let is_limit = |&limit: &f32| {
        is_clipped(1, f64::from(limit) * MARGIN) && !is_clipped(1, f64::from(limit) / MARGIN)
    };
    let limit = likely.into_iter().find(is_limit).unwrap_or_else(|| {
        while over > under * (1.0 + 1e-5) {
            let middle = (under * over).sqrt();
            *(if is_clipped(1, middle) {
                &mut over
            } else {
                &mut under
            }) = middle;
        }
        // Four digits are the same on every device.
        format!("{over:.3e}").parse().expect("it is a number")
    });
    // Four values of three quarters of the limit are over it by their norm, and not by their size.
    Some(match is_clipped(4, 0.75 * f64::from(limit)) {
        true => GradientClipping::Norm(limit),
        false => GradientClipping::Value(limit),
    })
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::module::ParamGroup;
    use burn::nn::LinearConfig;
    use burn::optim::{
        AdamConfig, AdamWConfig, RmsPropConfig, SgdConfig, decay::WeightDecayConfig,
    };
    use burn::tensor::Device;

    use super::*;
    use crate::model::parameters;

    fn weight_and_bias() -> Vec<Parameter> {
        parameters::list(&LinearConfig::new(3, 2).init(&Device::flex().autodiff()))
    }

    #[test]
    fn the_clipping_of_any_group_is_found() {
        let text = |clipping: Option<GradientClipping>| match clipping {
            Some(GradientClipping::Norm(limit)) => format!("norm {limit}"),
            Some(GradientClipping::Value(limit)) => format!("value {limit}"),
            None => String::new(),
        };
        for clipping in [
            GradientClipping::Norm(0.25),
            GradientClipping::Norm(300.0),
            GradientClipping::Value(0.007),
        ] {
            let (group, some) = (ParamGroup::from_path("weight"), Some(clipping));
            let first = || AdamConfig::new().init();
            for optimizer in [
                first().with_group(group.clone(), SgdConfig::new().build(), some.clone()),
                first().with_group(group.clone(), AdamWConfig::new().build(), some.clone()),
                first().with_group(group.clone(), RmsPropConfig::new().build(), some.clone()),
            ] {
                for likely in [&[GradientClipping::Norm(1.0)][..], some.as_slice()] {
                    let found = weight_and_bias()
                        .into_iter()
                        .map(|one| text(super::clipping(&optimizer, &one, likely)));
                    assert_eq!(Vec::from_iter(found), [text(some.clone()), String::new()]);
                }
            }
        }
    }

    #[test]
    fn optimizers_that_need_whole_tensors_are_told_from_the_others() {
        use burn::grad_clipping::GradientClippingConfig::{Norm, Value};
        use burn::optim::{AdafactorConfig, LambConfig, LionConfig, MuonConfig};
        let weight =
            &parameters::list(&LinearConfig::new(300, 200).init(&Device::flex().autodiff()))[0];
        let clipped = |clipping| AdamConfig::new().with_grad_clipping(Some(clipping)).init();
        let sgd = |clipping| SgdConfig::new().with_gradient_clipping(clipping).init();
        for optimizer in [
            sgd(None),
            AdamWConfig::new().init(),
            LionConfig::new().init(),
            RmsPropConfig::new().init(),
            clipped(Value(1.0)),
        ] {
            assert!(is_elementwise(&optimizer, weight));
        }
        let others = [
            MuonConfig::new().init(),
            LambConfig::new().init(),
            AdafactorConfig::new().init(),
            sgd(Some(Norm(1e4))),
        ];
        for (index, optimizer) in others
            .into_iter()
            .chain([1e-3, 1.0, 1e4].map(|limit| clipped(Norm(limit))))
            .enumerate()
        {
            assert!(!is_elementwise(&optimizer, weight), "{index}");
        }
    }

    #[test]
    fn adamw_is_told_from_adam() {
        let coupled = AdamConfig::new().with_weight_decay(Some(WeightDecayConfig::new(0.1)));
        let all = [
            AdamWConfig::new().init(),
            AdamConfig::new().init(),
            coupled.init(),
            SgdConfig::new().init(),
        ];
        let found = all.map(|optimizer| decays_apart(&optimizer, &weight_and_bias()[0]));
        assert_eq!(found, [Some(true), Some(false), Some(false), None]);
    }
}
