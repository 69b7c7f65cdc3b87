//! Weights in blocks: the stored form, the product, and the inputs that they are made for.

use burn::module::Param;
use burn::nn;
use burn::prelude::*;
use burn_compress::LinearPrecision::{Int4Blocks, Int8, Int8Blocks};
use burn_compress::twins::{Embedding, Plan};
use burn_compress::{FrozenLinear, LinearPrecision, QuantizedLinearConfig};

use crate::block_reference::{
    BLOCK_PRECISIONS, Stored, assert_within, distance, largest_group_norm, tensors_of,
};
use crate::integer_reference::Plain;
use crate::support::{assert_mentions, fixture, is_exact, panic_of, random, tensor, values};

on_every_backend!(
    weights_and_products_are_those_of_the_format,
    outliers_and_pruned_inputs_cost_little,
    a_row_is_its_own_at_any_size,
    nan_in_a_weight_shows,
    gradients_pass_through,
    a_table_gives_its_rows_and_its_logits,
    version_1_opens_and_moves,
);

fn error_limit(precision: LinearPrecision) -> f64 {
    if precision == Int8Blocks {
        0.008
    } else {
        0.095
    }
}

pub fn unbiased(dims: [usize; 2]) -> Plain {
    Plain {
        bias: None,
        ..Plain::random(dims, 1)
    }
}

pub fn transposed(matrix: &[f32], columns: usize) -> Vec<f32> {
    let column = |index| matrix.iter().skip(index).step_by(columns).copied();
    (0..columns).flat_map(column).collect()
}

pub fn forward(layer: &FrozenLinear, input: &[f32], len: usize) -> Vec<f32> {
    values(layer.forward(tensor(input, [input.len() / len, len], &layer.devices()[0])))
}

/// `rows` has the weights of one channel after another.
pub fn product(input: &[f32], rows: &[f32], len: usize) -> Vec<f32> {
    let dot = |x: &[f32], w: &[f32]| x.iter().zip(w).map(|(x, w)| x * w).sum();
    let outputs = input
        .chunks(len)
        .flat_map(|x| rows.chunks(len).map(move |w| dot(x, w)));
    outputs.collect()
}

fn weights_and_products_are_those_of_the_format(device: &Device) {
    for [rows, len, channels] in [[1, 1, 1], [7, 65, 17], [2, 577, 3], [5, 64, 130]] {
        let (plain, input) = (unbiased([len, channels]), random(rows * len, 3));
        for precision in BLOCK_PRECISIONS {
            let frozen = plain.layer(precision, device).into_frozen();
            let stored = Stored::of(frozen.clone());
            assert_within(
                &stored.rows(),
                &transposed(&plain.weight, channels),
                error_limit(precision),
            );
            assert!(
                stored
                    .channels
                    .iter()
                    .flatten()
                    .all(|block| largest_group_norm(&block.0) <= 204.0)
            );
            // A code on the edge may round the other way.
            assert_within(
                &forward(&frozen, &input, len),
                &stored.forward(&input),
                2e-4,
            );
        }
    }
}

fn outliers_and_pruned_inputs_cost_little(device: &Device) {
    let (len, channels) = (128, 300);
    let error = |plain: &Plain, input: &[f32], precision| {
        let output = forward(&plain.layer(precision, device).into_frozen(), input, len);
        distance(
            &output,
            &product(input, &transposed(&plain.weight, channels), len),
        )
    };
    // As in a real model, a few inputs are huge, and their weights are small.
    let (mut plain, mut input) = (unbiased([len, channels]), random::<f32>(2 * len, 3));
    for outlier in [5, 77] {
        plain.weight[outlier * channels..][..channels]
            .iter_mut()
            .for_each(|weight| *weight /= 300.0);
        (input[outlier], input[len + outlier]) = (300.0, -200.0);
    }
    assert!(error(&plain, &input, Int8) > 0.2);
    assert!(error(&plain, &input, Int8Blocks) < 0.012);

    // Half of the inputs reach only two channels, and have a mean of zero.
    let (mut plain, input) = (unbiased([len, channels]), random::<f32>(2 * len, 3));
    for (index, row) in plain.weight.chunks_mut(channels).enumerate().step_by(2) {
        row.fill(0.0);
        (row[index], row[index + 1]) = (1.0, -1.0);
    }
    assert!(error(&plain, &input, Int8Blocks) < 0.012);
}

fn a_row_is_its_own_at_any_size(device: &Device) {
    let (plain, row) = (Plain::random([70, 5], 1), random::<f32>(70, 3));
    let spoilt = |value| [&row[..69], &[value]].concat();
    let scaled = |power: i32| row.iter().map(|x| x * 2f32.powi(power)).collect::<Vec<_>>();
    for precision in BLOCK_PRECISIONS {
        let layer = plain.layer(precision, device).into_frozen();
        let batch = [
            spoilt(f32::NAN),
            row.clone(),
            vec![0.0; 70],
            spoilt(f32::INFINITY),
            row.clone(),
        ];
        let (output, alone) = (
            forward(&layer, &batch.concat(), 70),
            forward(&layer, &row, 70),
        );
        assert!(
            output[..5]
                .iter()
                .chain(&output[15..20])
                .all(|value| !value.is_finite())
        );
        assert_eq!([&output[5..10], &output[20..]], [&alone; 2]);
        assert_eq!(output[10..15], plain.bias.as_ref().unwrap()[..]);
        assert_eq!(
            layer.forward(Tensor::<3>::zeros([2, 0, 70], device)).dims(),
            [2, 0, 5]
        );

        let layer = unbiased([70, 5]).layer(precision, device).into_frozen();
        for power in [-90, 100] {
            let output = forward(&layer, &scaled(power), 70).into_iter();
            let output: Vec<_> = output.map(|value| value * 2f32.powi(-power)).collect();
            assert_within(&output, &forward(&layer, &row, 70), 1e-6);
        }
    }
}

fn nan_in_a_weight_shows(device: &Device) {
    for (precision, value) in [(Int8Blocks, f32::NAN), (Int4Blocks, f32::INFINITY)] {
        let mut plain = unbiased([70, 5]);
        plain.weight[7] = value;
        let output = forward(
            &plain.layer(precision, device).into_frozen(),
            &[1.0; 70],
            70,
        );
        assert!(!output[2].is_finite(), "{output:?}");
    }
    let zeros = Plain {
        weight: vec![0.0; 350],
        ..unbiased([70, 5])
    };
    for precision in BLOCK_PRECISIONS {
        assert_eq!(
            forward(
                &zeros.layer(precision, device).into_frozen(),
                &[1.0; 70],
                70
            ),
            [0.0; 5]
        );
    }
}

fn gradients_pass_through(device: &Device) {
    let (plain, device) = (Plain::random([70, 5], 1), &device.clone().autodiff());
    let upstream = random::<f32>(2 * 5, 4);
    let gradient = |forward: &dyn Fn(Tensor<3>) -> Tensor<3>| {
        let input = tensor(&random::<f32>(140, 3), [1, 2, 70], device).require_grad();
        let grads = (forward(input.clone()) * tensor(&upstream, [1, 2, 5], device))
            .sum()
            .backward();
        values::<f32, 3>(input.grad(&grads).unwrap())
    };
    for precision in BLOCK_PRECISIONS {
        let layer = plain.layer(precision, device);
        assert_within(
            &gradient(&|x| layer.forward(x)),
            &product(&upstream, &plain.weight, 5),
            1e-6,
        );
        let frozen = layer.into_frozen();
        let decoded = transposed(&Stored::of(frozen.clone()).rows(), 70);
        assert_within(
            &gradient(&|x| frozen.forward(x)),
            &product(&upstream, &decoded, 5),
            1e-5,
        );
        let empty = frozen.forward(Tensor::<3>::zeros([2, 0, 70], device));
        assert!(empty.is_autodiff() && empty.dims() == [2, 0, 5]);
    }
}

fn a_table_gives_its_rows_and_its_logits(device: &Device) {
    let (floats, input) = (random::<f32>(19 * 70, 1), random::<f32>(2 * 70, 3));
    let new_table = |device| {
        Embedding::from(nn::Embedding {
            weight: Param::from_tensor(tensor(&floats, [19, 70], device)),
        })
    };
    let ids = |ids: [[i32; 2]; 2], device| Tensor::<2, Int>::from_ints(ids, device);
    for precision in BLOCK_PRECISIONS {
        let mut table = new_table(device);
        Plan::new(precision).freeze(&mut table).unwrap();
        let stored = Stored::of(table.clone());
        let rows = stored.rows();
        assert_within(&rows, &floats, error_limit(precision));
        let expected = [18, 0, 16, 18].map(|id| &rows[id * 70..][..70]).concat();
        assert_within(
            &values(table.forward(ids([[18, 0], [16, 18]], device))),
            &expected,
            1e-6,
        );
        assert_within(
            &values(table.logits(tensor(&input, [2, 70], device))),
            &stored.forward(&input),
            2e-4,
        );
        assert_eq!(
            table.forward(Tensor::zeros([3, 0], device)).dims(),
            [3, 0, 70]
        );

        let outside = || values::<f32, 3>(table.forward(ids([[19, -1], [0, 0]], device)));
        match is_exact(device) {
            true => assert_mentions(panic_of(outside), &["no row 19 in a table of 19"]),
            false => assert!(outside()[..140].iter().all(|value| value.is_nan())),
        }
    }

    let device = &device.clone().autodiff();
    let table = new_table(device);
    let loss = table.forward(ids([[1, 1], [0, 1]], device)).sum()
        + table.logits(Tensor::<1>::ones([70], device)).sum();
    let gradient = values::<f32, 2>(table.weight().unwrap().grad(&loss.backward()).unwrap());
    assert_eq!([gradient[0], gradient[70], gradient[140]], [2.0, 4.0, 1.0]);
}

#[derive(Module, Debug)]
struct Model {
    layers: Vec<FrozenLinear>,
}

fn version_1_opens_and_moves(device: &Device) {
    let (plain, input) = (Plain::random([130, 3], 1), random::<f32>(130, 3));
    let config = |precision| QuantizedLinearConfig::new(130, 3).with_precision(precision);
    let layers = BLOCK_PRECISIONS
        .map(|precision| config(precision).init_frozen(device))
        .into();
    let loaded = Model { layers }
        .try_load_file(fixture("blocks_v1.bpk"))
        .unwrap();
    for (layer, precision) in loaded.layers.into_iter().zip(BLOCK_PRECISIONS) {
        let stored = Stored::of(layer.clone());
        assert_within(
            &stored.rows(),
            &transposed(&plain.weight, 3),
            error_limit(precision),
        );
        let expected = stored
            .forward(&input)
            .into_iter()
            .zip(plain.bias.as_ref().unwrap());
        let expected: Vec<_> = expected.map(|(product, bias)| product + bias).collect();
        assert_within(&forward(&layer, &input, 130), &expected, 2e-4);

        // With several backends enabled, this is another one for all but one of them.
        let moved = layer.clone().to_device(&Device::default());
        assert_within(&forward(&moved, &input, 130), &expected, 2e-4);
        assert_eq!(tensors_of(moved), tensors_of(layer));
    }
}
