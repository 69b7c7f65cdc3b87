//! What a `QuantizedLinear` computes. The shapes reach the few-rows, tiled and tensor-core kernels,
//! below, at and above their tile edges.

use burn::nn::{LinearConfig, LinearLayout};
use burn::prelude::*;
use burn::tensor::{DType, Distribution};
use burn_compress::{LinearPrecision, QuantizedLinearConfig};
use proptest::sample::select;

use crate::integer_reference::{PRECISIONS, Plain, extreme_matrix, product_in_i64};
use crate::support::{assert_close, assert_mentions, check, panic_of, random, tensor, values};

on_every_backend!(
    matches_the_reference_at_every_edge,
    matches_the_reference_at_random_shapes,
    equals_i64_on_extreme_inputs,
    a_row_does_not_depend_on_its_batch,
    takes_any_rank_and_views,
    takes_other_float_types,
    zeros_and_subnormals_give_finite_results,
    huge_and_tiny_operands_do_not_overflow,
    nan_stays_in_its_row,
    the_default_is_off_by_at_most_1_4_percent,
    float_inputs_withstand_outliers,
    misuse_names_its_cause,
);

fn compare(dims: [usize; 3], has_bias: bool, precision: LinearPrecision, device: &Device) {
    let [rows, d_input, d_output] = dims;
    let mut plain = Plain::random([d_input, d_output], 1);
    plain.bias.take_if(|_| !has_bias);
    let input = random::<f32>(rows * d_input, 3);
    let output = plain
        .layer(precision, device)
        .forward(tensor(&input, [rows, d_input], device));
    assert_eq!(output.dims(), [rows, d_output]);
    let tolerance = 1e-6 * (10 + d_input) as f64;
    assert_close(
        &values(output),
        &plain.forward(&input, precision),
        tolerance,
    );
}

fn matches_the_reference_at_every_edge(device: &Device) {
    for precision in PRECISIONS {
        for rows in [0, 1, 2, 16, 17] {
            for (d_input, d_output) in [(1, 33), (15, 1), (33, 15)] {
                compare([rows, d_input, d_output], rows != 2, precision, device);
            }
        }
    }
}

fn matches_the_reference_at_random_shapes(device: &Device) {
    let shapes = (1..70usize, 1..600usize, 1..140usize);
    check(12, (shapes, select(&PRECISIONS)), |(dims, precision)| {
        compare(dims.into(), true, precision, device);
    });
}

fn equals_i64_on_extreme_inputs(device: &Device) {
    let int8 = [[3, 1040, 5], [17, 33, 65], [64, 128, 64], [130, 1000, 132]];
    // At 131,072 an int8 sum all but fills an i32, and by 140,000 it has outgrown it.
    let long = [[2, 131_072, 2], [2, 140_000, 2], [17, 140_000, 2]];
    let cases = [
        (LinearPrecision::Int8, 127, [&int8[..], &long].concat()),
        (LinearPrecision::Int8Weights, 127, int8[..2].to_vec()),
        (LinearPrecision::Int16, 32767, int8[..2].to_vec()),
    ];
    let floats = |codes: &[i64]| codes.iter().map(|&code| code as f32).collect::<Vec<_>>();
    for (precision, top, shapes) in cases {
        for [m, k, n] in shapes {
            let (a, b) = (
                extreme_matrix([m, k], top, true),
                extreme_matrix([k, n], top, false),
            );
            let plain = Plain {
                dims: [k, n],
                weight: floats(&b),
                bias: None,
            };
            let actual =
                plain
                    .layer(precision, device)
                    .forward(tensor(&floats(&a), [m, k], device));
            let expected = product_in_i64(&a, &b, [m, k, n]);
            for (actual, expected) in values::<f32, 2>(actual).into_iter().zip(expected) {
                // A GPU rounds a sum twice if it is wider than 32 bits.
                let slack = if i32::try_from(expected).is_ok() {
                    0.0
                } else {
                    f32::EPSILON
                };
                assert!(
                    (actual - expected as f32).abs() <= slack * actual.abs(),
                    "{precision:?}, {m}x{k}x{n}: {actual} is not {expected}"
                );
            }
        }
    }
}

fn a_row_does_not_depend_on_its_batch(device: &Device) {
    let (rows, d_input) = (70, 1100);
    let input = tensor(&random::<f32>(rows * d_input, 3), [rows, d_input], device);
    for precision in PRECISIONS {
        let layer = Plain::random([d_input, 20], 1).layer(precision, device);
        let whole = layer.forward(input.clone());
        for part in [69..70, 3..5, 7..23, 30..47] {
            assert_eq!(
                values::<f32, 2>(layer.forward(input.clone().slice(part.clone()))),
                values::<f32, 2>(whole.clone().slice(part.clone())),
                "{precision:?}, rows {part:?}"
            );
        }
    }
}

fn takes_any_rank_and_views(device: &Device) {
    let (plain, input) = (Plain::random([16, 7], 1), random::<f32>(6 * 16, 3));
    for precision in PRECISIONS {
        let layer = plain.layer(precision, device);
        let matrix = tensor(&input, [6, 16], device);
        let expected = values::<f32, 2>(layer.forward(matrix.clone()));

        let output = layer.forward(tensor(&input[..16], [16], device));
        assert_eq!(
            (output.dims(), values(output)),
            ([7], expected[..7].to_vec())
        );
        let output = layer.forward(tensor(&input, [2, 1, 3, 16], device));
        assert_eq!(
            (output.dims(), values(output)),
            ([2, 1, 3, 7], expected.clone())
        );
        assert_eq!(
            layer.forward(Tensor::<3>::zeros([2, 0, 16], device)).dims(),
            [2, 0, 7]
        );

        let transposed = tensor(
            &values::<f32, 2>(matrix.clone().transpose()),
            [16, 6],
            device,
        );
        let wider = Tensor::cat(vec![matrix.ones_like(), matrix.clone()], 1);
        for view in [transposed.transpose(), wider.narrow(1, 16, 16)] {
            assert_eq!(values::<f32, 2>(layer.forward(view)), expected);
        }
        let repeated = layer.forward(matrix.narrow(0, 0, 1).expand([3, 16]));
        assert_eq!(values::<f32, 2>(repeated), expected[..7].repeat(3));
    }
    let config = QuantizedLinearConfig::new(16, 7).with_layout(LinearLayout::Col);
    let layer = config
        .with_bias(false)
        .with_precision(LinearPrecision::Int8)
        .init(device);
    let output = layer.forward(tensor(&input, [6, 16], device));
    let plain = Plain {
        dims: [16, 7],
        weight: values(layer.weight().val()),
        bias: None,
    };
    assert_close(
        &values(output),
        &plain.forward(&input, LinearPrecision::Int8),
        1e-5,
    );
}

fn takes_other_float_types(device: &Device) {
    let plain = Plain::random([20, 7], 1);
    let input = tensor(&random::<f32>(3 * 20, 3), [3, 20], device);
    let types = [DType::F32, DType::F64, DType::F16, DType::BF16];
    for dtype in types
        .into_iter()
        .filter(|&dtype| device.supports_dtype(dtype))
    {
        let input = input.clone().cast(dtype);
        let output = plain
            .layer(LinearPrecision::Int8, device)
            .forward(input.clone());
        assert_eq!(output.dtype(), dtype);
        let expected = plain.forward(&values(input), LinearPrecision::Int8);
        assert_close(&values(output), &expected, 0.04);
    }
}

fn zeros_and_subnormals_give_finite_results(device: &Device) {
    let sizes = [0.0, 1e-45, 1e-39, f32::MIN_POSITIVE, 1e-36, 1.0];
    let mut plain = Plain::random([8, sizes.len()], 1);
    plain.weight = sizes.repeat(8);
    let input: Vec<f32> = sizes.iter().flat_map(|&size| [size; 8]).collect();
    for precision in PRECISIONS {
        let output =
            plain
                .layer(precision, device)
                .forward(tensor(&input, [sizes.len(), 8], device));
        let mut expected = plain.bias.clone().unwrap().repeat(sizes.len());
        *expected.last_mut().unwrap() += 8.0;
        assert_close(&values(output), &expected, 1e-5);
    }
}

fn huge_and_tiny_operands_do_not_overflow(device: &Device) {
    for precision in [LinearPrecision::Int8, LinearPrecision::Int16] {
        // Vulkan and WGSL may give zero for a division by as much as the last.
        for (x, w) in [(1e37f32, 1e-30), (1e-30, 1e37), (2e38, 5e-32)] {
            let plain = Plain {
                dims: [100, 1],
                weight: vec![w; 100],
                bias: None,
            };
            let output = plain
                .layer(precision, device)
                .forward(tensor(&[x; 100], [100], device));
            assert_close(&values(output), &[1e9f32], 1e3);
        }
    }
}

fn nan_stays_in_its_row(device: &Device) {
    let plain = Plain::random([33, 5], 1);
    for precision in PRECISIONS {
        for rows in [4, 70] {
            let layer = plain.layer(precision, device);
            let mut input = random::<f32>(rows * 33, 3);
            let clean = values::<f32, 2>(layer.forward(tensor(&input, [rows, 33], device)));
            (input[33], input[3 * 33 - 1]) = (f32::NAN, f32::NEG_INFINITY);
            let output = values::<f32, 2>(layer.forward(tensor(&input, [rows, 33], device)));
            assert!(
                output[5..10].iter().all(|value| value.is_nan()),
                "{precision:?}"
            );
            assert!(!output[10..15].iter().any(|value| value.is_finite()));
            assert_eq!((&output[..5], &output[15..]), (&clean[..5], &clean[15..]));
        }
        let mut damaged = plain.clone();
        damaged.weight[5 + 2] = f32::NAN;
        let output = damaged
            .layer(precision, device)
            .forward(Tensor::<1>::ones([33], device));
        let is_nan: Vec<_> = values::<f32, 1>(output)
            .into_iter()
            .map(f32::is_nan)
            .collect();
        assert_eq!(is_nan, [false, false, true, false, false]);
    }
}

fn relative_error(actual: Tensor<2>, expected: Tensor<2>) -> f32 {
    let norm = |tensor: Tensor<2>| tensor.square().sum().sqrt().into_scalar::<f32>();
    norm(actual - expected.clone()) / norm(expected)
}

fn the_default_is_off_by_at_most_1_4_percent(device: &Device) {
    // The error grows with the input width alone, so few channels show it.
    for d_input in [32, 768, 4096] {
        let layer = QuantizedLinearConfig::new(d_input, 32).init(device);
        let input = Tensor::random([64, d_input], Distribution::Normal(0.0, 1.0), device);
        let expected = burn::nn::Linear::from(layer.clone()).forward(input.clone());
        let error = relative_error(layer.forward(input), expected);
        assert!((0.002..0.014).contains(&error), "{error} at {d_input}");
    }
}

fn float_inputs_withstand_outliers(device: &Device) {
    let mut plain = Plain::random([64, 16], 1);
    plain.weight[..16].fill(0.0);
    let mut input = random::<f32>(64, 3);
    input[0] = 500.0;
    let input = tensor(&input, [1, 64], device);
    let expected = plain.linear(device).forward(input.clone());
    let error = |precision| {
        relative_error(
            plain.layer(precision, device).forward(input.clone()),
            expected.clone(),
        )
    };
    assert!(error(LinearPrecision::Int8) > 0.3 && error(LinearPrecision::Int8Weights) < 0.02);
}

fn misuse_names_its_cause(device: &Device) {
    let config = QuantizedLinearConfig::from(LinearConfig::new(4, 3));
    let message = panic_of(|| {
        config
            .init(device)
            .forward(Tensor::<2>::ones([2, 5], device))
    });
    assert_mentions(message, &["QuantizedLinear", "[2, 5]", "[4, 3]"]);
    let message = panic_of(|| QuantizedLinearConfig::new(0, 3).init_frozen(device));
    assert_mentions(message, &["FrozenLinear", "[0, 3]", "empty"]);
}
