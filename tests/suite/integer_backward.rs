//! The backward pass in int8, against Burn's `Linear`.

use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;
use burn::tensor::DType;
use burn_compress::BackwardPrecision::{self, Float, Int8, Int8InputGradient};
use burn_compress::twins::{self, Plan};
use burn_compress::{LinearPrecision, QuantizedLinear};
use proptest::sample::select;

use crate::block_reference::{assert_within, distance};
use crate::blocks::transposed;
use crate::integer_reference::Plain;
use crate::support::{check, random, tensor, values};

on_every_backend!(
    each_setting_rounds_its_own_products,
    any_shape_is_within_two_percent,
    large_rows_and_channels_swamp_no_small_ones,
    outliers_spoil_no_other_gradient,
    what_has_no_gradient_gets_exactly_none,
    nan_reaches_the_gradients,
    takes_half_floats_and_empty_batches,
    a_layer_that_is_used_twice_gets_both_gradients,
);

/// A layer, its input, and the gradient of its output.
struct Problem {
    plain: Plain,
    input: Vec<f32>,
    upstream: Vec<f32>,
    is_view: bool,
}

impl Problem {
    fn random([rows, len, channels]: [usize; 3]) -> Self {
        Self {
            plain: Plain::random([len, channels], 1),
            input: random(rows * len, 3),
            upstream: random(rows * channels, 4),
            is_view: false,
        }
    }

    /// Of the input, the weights and the bias.
    fn gradients(
        &self,
        device: &Device,
        forward: impl Fn(Linear, Tensor<2>) -> Tensor<2>,
    ) -> [Vec<f32>; 3] {
        let ([len, channels], device) = (self.plain.dims, &device.clone().autodiff());
        let (rows, mut float) = (self.input.len() / len, self.plain.linear(device));
        if self.is_view {
            let weights = tensor(
                &transposed(&self.plain.weight, channels),
                [channels, len],
                device,
            );
            float.weight = Param::from_tensor(weights.transpose().detach());
        }
        let input = tensor(&self.input, [rows, len], device).require_grad();
        let output = forward(float.clone(), input.clone());
        let grads = (output * tensor(&self.upstream, [rows, channels], device))
            .sum()
            .backward();
        [
            values(input.grad(&grads).unwrap()),
            values(float.weight.grad(&grads).unwrap()),
            values(float.bias.unwrap().grad(&grads).unwrap()),
        ]
    }

    fn exact(&self, device: &Device) -> [Vec<f32>; 3] {
        self.gradients(device, |layer, input| layer.forward(input))
    }

    fn rounded(&self, backward: BackwardPrecision, device: &Device) -> [Vec<f32>; 3] {
        self.gradients(device, |layer, input| {
            QuantizedLinear::from(layer)
                .with_backward(backward)
                .forward(input)
        })
    }
}

fn each_setting_rounds_its_own_products(device: &Device) {
    let problem = Problem::random([40, 70, 50]);
    let exact = problem.exact(device);
    let settings = [
        (Float, [false; 3]),
        (Int8InputGradient, [true, false, false]),
        (Int8, [true, true, false]),
    ];
    for (backward, are_rounded) in settings {
        let twin = |layer: Linear, input| {
            let mut layer = twins::Linear::from(layer);
            Plan::new(LinearPrecision::Int16)
                .with_backward(backward)
                .apply(&mut layer)
                .unwrap();
            layer.forward(input)
        };
        for gradients in [
            problem.rounded(backward, device),
            problem.gradients(device, twin),
        ] {
            for ((actual, exact), is_rounded) in gradients.iter().zip(&exact).zip(are_rounded) {
                let (error, range) = (
                    distance(actual, exact),
                    if is_rounded { 0.003..0.012 } else { 0.0..1e-5 },
                );
                assert!(range.contains(&error), "{backward:?}: {error}");
            }
        }
    }
    let layer = QuantizedLinear::from(problem.plain.linear(device)).with_backward(Int8);
    let layer = layer
        .valid()
        .train()
        .with_precision(LinearPrecision::Int8)
        .to_device(device);
    assert_eq!(layer.backward_precision(), Int8);
}

fn any_shape_is_within_two_percent(device: &Device) {
    let compare = |dims: [usize; 3], is_view| {
        let problem = Problem {
            is_view,
            ..Problem::random(dims)
        };
        for (actual, exact) in problem
            .rounded(Int8, device)
            .iter()
            .zip(problem.exact(device))
        {
            assert_within(actual, &exact, 0.02);
        }
    };
    compare([1, 1, 1], false);
    compare([497, 20, 3], false);
    compare([3, 20, 497], true);
    let sizes = (1..100usize, 1..150usize, 1..150usize);
    check(5, (sizes, select(&[false, true])), |(dims, is_view)| {
        compare(dims.into(), is_view)
    });
}

/// Each large value meets a small gradient, so every row and every channel matters as much as any other.
fn large_rows_and_channels_swamp_no_small_ones(device: &Device) {
    let mut problem = Problem::random([48, 40, 36]);
    let scale = |values: &mut [f32], factor: &dyn Fn(usize) -> f32| {
        values
            .iter_mut()
            .enumerate()
            .for_each(|(index, value)| *value *= factor(index));
    };
    let size = |index: usize| if index.is_multiple_of(7) { 1e3 } else { 1.0 };
    scale(&mut problem.plain.weight, &|index| {
        size(index % 36) / size(index / 36)
    });
    scale(&mut problem.input, &|index| {
        size(index / 40) * size(index % 40)
    });
    scale(&mut problem.upstream, &|index| {
        1.0 / size(index / 36) / size(index % 36)
    });
    let [mut actual, mut exact] = [problem.rounded(Int8, device), problem.exact(device)];
    for [input, weights, _] in [&mut actual, &mut exact] {
        scale(input, &|index| size(index / 40) * size(index % 40));
        scale(weights, &|index| size(index % 36) / size(index / 36));
    }
    assert_within(&actual[0], &exact[0], 0.015);
    assert_within(&actual[1], &exact[1], 0.015);
}

/// Adam would make a full step of any noise there.
fn outliers_spoil_no_other_gradient(device: &Device) {
    let [rows, len, channels] = [512, 128, 48];
    for every in [rows, 16, 2] {
        let mut problem = Problem::random([rows, len, channels]);
        for row in problem.input.chunks_mut(len).step_by(every) {
            row[3] = 150.0;
        }
        problem.plain.weight[5 * channels + 7] = 150.0;
        let [rounded, exact] = [problem.rounded(Int8, device), problem.exact(device)];
        let of_inputs = |[input, weights, _]: [Vec<f32>; 3]| (transposed(&input, len), weights);
        let (rounded, exact) = (of_inputs(rounded), of_inputs(exact));
        for (rounded, exact, width) in [(rounded.0, exact.0, rows), (rounded.1, exact.1, channels)]
        {
            for (rounded, exact) in rounded.chunks(width).zip(exact.chunks(width)) {
                assert_within(rounded, exact, 0.06);
            }
        }
    }
}

fn what_has_no_gradient_gets_exactly_none(device: &Device) {
    let mut problem = Problem::random([20, 30, 10]);
    problem.input.chunks_mut(30).for_each(|row| row[4] = 0.0);
    problem.upstream.chunks_mut(10).for_each(|row| row[7] = 0.0);
    problem.upstream[..10].fill(0.0);
    problem.input[30..60].fill(0.0);
    // This input's weights start at zero, and must still learn.
    problem.plain.weight[50..60].fill(0.0);
    let (actual, exact) = (problem.rounded(Int8, device), problem.exact(device));
    for (actual, exact) in actual.iter().zip(&exact) {
        assert!(
            actual
                .iter()
                .zip(exact)
                .all(|(&actual, &exact)| exact != 0.0 || actual == 0.0)
        );
        assert_within(actual, exact, 0.015);
    }
    assert_within(&actual[1][50..60], &exact[1][50..60], 0.02);

    problem.plain.weight.fill(0.0);
    let [input, weights, _] = problem.rounded(Int8, device);
    assert_eq!((input, weights), (vec![0.0; 600], actual[1].clone()));
}

/// Or the optimizer wrapper could not skip the step.
fn nan_reaches_the_gradients(device: &Device) {
    for value in [f32::NAN, f32::INFINITY] {
        let mut problem = Problem::random([5, 6, 4]);
        problem.upstream[1] = value;
        let [input, weights, _] = problem.rounded(Int8, device);
        assert!(!input[0].is_finite() && input[6].is_finite() && !weights[1].is_finite());

        let mut problem = Problem::random([5, 6, 4]);
        problem.input[1] = value;
        assert!(!problem.rounded(Int8, device)[1][4].is_finite());
    }
}

fn takes_half_floats_and_empty_batches(device: &Device) {
    let problem = Problem::random([6, 15, 7]);
    for dtype in [DType::F16, DType::F32]
        .into_iter()
        .filter(|&dtype| device.supports_dtype(dtype))
    {
        let device = &device.clone().autodiff().gradient_checkpointing();
        let gradients = problem.gradients(device, |layer, input| {
            let layer = QuantizedLinear::from(layer).with_backward(Int8);
            let none = layer.forward(Tensor::<2>::zeros([0, 15], device)).sum();
            layer.forward(input.cast(dtype)).cast(DType::F32) + none.unsqueeze()
        });
        for (actual, exact) in gradients.iter().zip(problem.exact(device)) {
            assert_within(actual, &exact, 0.015);
        }
    }
}

fn a_layer_that_is_used_twice_gets_both_gradients(device: &Device) {
    let problem = Problem::random([9, 24, 24]);
    let exact = problem.gradients(device, |layer, input| layer.forward(layer.forward(input)));
    let actual = problem.gradients(device, |layer, input| {
        let layer = QuantizedLinear::from(layer).with_backward(Int8);
        layer.forward(layer.forward(input))
    });
    for (actual, exact) in actual.iter().zip(exact) {
        assert_within(actual, &exact, 0.025);
    }
}
