//! The default precision: its stored form, its product, and the inputs that it is made for.

use burn::module::Param;
use burn::nn;
use burn::prelude::*;
use burn::store::{ModuleSnapshot, SafetensorsStore};
use burn::tensor::DType;
use burn_compress::LinearPrecision::{Int4Blocks, Int8, Int8Blocks, Int8Rotated};
use burn_compress::twins::{Embedding, Plan};
use burn_compress::{FrozenLinear, LinearPrecision, QuantizedLinear, QuantizedLinearConfig};

use crate::block_reference::{assert_within, distance, tensors_of};
use crate::blocks::{forward, product, transposed, unbiased};
use crate::integer_reference::Plain;
use crate::rotated_reference::Stored;
use crate::support::{
    assert_close, assert_mentions, check, fixture, is_exact, panic_of, random, tensor, values,
};

on_every_backend!(
    weights_and_products_are_those_of_the_format,
    outliers_and_a_shared_part_cost_little,
    no_precision_lets_a_large_channel_swamp_a_small_one,
    a_channel_with_inputs_of_its_own_is_not_drowned,
    a_tiny_input_with_huge_weights_costs_little,
    a_row_is_its_own_at_any_size,
    a_channel_is_its_own_at_any_size,
    takes_other_float_types,
    gradients_pass_through_it_when_frozen,
    a_table_gives_its_rows_and_its_logits,
    version_1_opens_and_moves,
    a_default_layer_opens_a_file_of_int8,
);

pub fn frozen(plain: &Plain, device: &Device) -> FrozenLinear {
    QuantizedLinear::from(plain.linear(device)).into_frozen()
}

pub fn exact(plain: &Plain, input: &[f32]) -> Vec<f32> {
    product(
        input,
        &transposed(&plain.weight, plain.dims[1]),
        plain.dims[0],
    )
}

fn weights_and_products_are_those_of_the_format(device: &Device) {
    let compare = |[rows, len, channels]: [usize; 3], is_view: bool| {
        let (plain, input) = (unbiased([len, channels]), random(rows * len, 3));
        let (mut float, weights) = (plain.linear(device), transposed(&plain.weight, channels));
        if is_view {
            float.weight =
                Param::from_tensor(tensor(&weights, [channels, len], device).transpose());
        }
        let frozen = QuantizedLinear::from(float).into_frozen();
        let stored = Stored::of(frozen.clone());
        assert_within(&stored.rows(), &weights, 0.009);
        // A code on the edge may round the other way.
        assert_within(
            &forward(&frozen, &input, len),
            &stored.forward(&input),
            1e-3,
        );
    };
    // Between them, these have blocks of every size, and a line too long for one cube's registers.
    for (index, dims) in [
        [1, 1, 1],
        [7, 65, 17],
        [2, 749, 3],
        [18, 32, 200],
        [2, 4400, 2],
    ]
    .into_iter()
    .enumerate()
    {
        compare(dims, index % 2 == 1);
    }
    check(5, (1..20usize, 1..600usize, 1..70usize), |dims| {
        compare(dims.into(), dims.0 % 2 == 1)
    });
}

fn outliers_and_a_shared_part_cost_little(device: &Device) {
    let (len, channels) = (272, 300);
    let errors = |plain: &Plain, input: &[f32]| {
        [Int8, Int8Rotated].map(|precision| {
            let output = forward(&plain.layer(precision, device).into_frozen(), input, len);
            // Logits matter only up to what they have in common.
            let centred = |output: Vec<f32>| {
                let mean = output.iter().sum::<f32>() / channels as f32;
                Vec::from_iter(output.iter().map(|value| value - mean))
            };
            distance(&centred(output), &centred(exact(plain, input)))
        })
    };
    let assert_mended = |[plain, rotated]: [f64; 2], limit| {
        assert!(plain > 2.0 * limit && rotated < limit, "{plain}, {rotated}")
    };

    // As in a real model, a few inputs are huge, and their weights are small.
    let (mut plain, mut input) = (unbiased([len, channels]), random::<f32>(len, 3));
    for outlier in [5, 270] {
        plain.weight[outlier * channels..][..channels]
            .iter_mut()
            .for_each(|weight| *weight /= 300.0);
        input[outlier] = 300.0;
    }
    assert_mended(errors(&plain, &input), 0.015);

    // As in GPT-2's output layer, the channels are much alike, each to its own degree.
    let (mut plain, shared) = (unbiased([len, channels]), random::<f32>(len, 7));
    for (index, weight) in plain.weight.iter_mut().enumerate() {
        *weight += 30.0 * shared[index / channels];
    }
    assert_mended(errors(&plain, &random(len, 3)), 0.015);

    // Half of the inputs reach only one channel, which no sample of the channels would show.
    let mut plain = unbiased([len, channels]);
    for (index, row) in plain.weight.chunks_mut(channels).enumerate().step_by(2) {
        // Zeros would keep them from being rotated.
        row.iter_mut().for_each(|weight| *weight *= 1e-6);
        row[index] = 1.0;
    }
    for input in [random(len, 3), vec![1.0; len], [1.0, -1.0].repeat(len / 2)] {
        assert!(errors(&plain, &input)[1] < 0.015);
    }
}

/// One head gives a box in pixels and two scores. Some inputs matter only to the scores.
fn no_precision_lets_a_large_channel_swamp_a_small_one(device: &Device) {
    small_channels_are_within(device, 0.0, 0.2);
    // With no zeros, the default is rotated.
    small_channels_are_within(device, 1e-6, 0.35);
}

fn small_channels_are_within(device: &Device, leak: f32, int4_limit: f64) {
    let (mut plain, input) = (unbiased([128, 6]), random::<f32>(40 * 128, 3));
    let scores =
        |output: Vec<f32>| Vec::from_iter(output.chunks(6).flat_map(|row| [row[4], row[5]]));
    for (index, row) in plain.weight.chunks_mut(6).enumerate() {
        row[..4]
            .iter_mut()
            .for_each(|weight| *weight *= if index % 50 == 0 { leak } else { 300.0 });
    }
    let limits = [
        (Int8Rotated, 0.02),
        (Int8, 0.02),
        (Int8Blocks, 0.02),
        (Int4Blocks, int4_limit),
    ];
    let others =
        [LinearPrecision::Int16, LinearPrecision::Int8Weights].map(|precision| (precision, 0.02));
    for (precision, limit) in limits.into_iter().chain(others) {
        let output = forward(&plain.layer(precision, device).into_frozen(), &input, 128);
        assert_within(&scores(output), &scores(exact(&plain, &input)), limit);
    }
}

/// Only the first channel reads the first inputs, and it reads no others.
fn a_channel_with_inputs_of_its_own_is_not_drowned(device: &Device) {
    for (own, leak) in [(8, 0.0), (8, 1e-6), (8, 1e-3), (128, 0.0), (128, 1e-6)] {
        let (len, channels) = (256, 2000);
        let (mut plain, input) = (unbiased([len, channels]), random::<f32>(16 * len, 3));
        for (index, weight) in plain.weight.iter_mut().enumerate() {
            if (index / channels < own) != (index % channels == 0) {
                *weight *= leak;
            }
        }
        let first = |output: Vec<f32>| Vec::from_iter(output.into_iter().step_by(channels));
        for (precision, limit) in [(Int8Rotated, 0.07), (Int8Blocks, 0.1)] {
            let output = forward(&plain.layer(precision, device).into_frozen(), &input, len);
            assert_within(&first(output), &first(exact(&plain, &input)), limit);
        }
    }
}

fn a_tiny_input_with_huge_weights_costs_little(device: &Device) {
    let (len, channels) = (512, 128);
    for shared in [0.0, 0.3, 1.0] {
        let (mut plain, mut input) = (unbiased([len, channels]), random::<f32>(16 * len, 3));
        let weights = &mut plain.weight[5 * channels..][..channels];
        weights
            .iter_mut()
            .for_each(|weight| *weight = 1e3 * (*weight + shared));
        input.chunks_mut(len).for_each(|row| row[5] /= 1e3);
        let output = forward(&frozen(&plain, device), &input, len);
        assert_within(&output, &exact(&plain, &input), 0.025);
    }
}

fn a_row_is_its_own_at_any_size(device: &Device) {
    let (plain, row) = (Plain::random([70, 5], 1), random::<f32>(70, 3));
    let (layer, spoilt) = (frozen(&plain, device), |value| {
        [&row[..69], &[value]].concat()
    });
    let batch = [
        spoilt(f32::NAN),
        row.clone(),
        vec![0.0; 70],
        spoilt(f32::INFINITY),
        row.repeat(15),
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
    assert_eq!(
        (&output[5..10], &output[20..]),
        (&alone[..], &alone.repeat(15)[..])
    );
    assert_eq!(output[10..15], plain.bias.unwrap()[..]);
    assert_eq!(
        layer.forward(Tensor::<3>::zeros([2, 0, 70], device)).dims(),
        [2, 0, 5]
    );

    let layer = frozen(&unbiased([70, 5]), device);
    for factor in [2f32.powi(-90), 2f32.powi(100)] {
        let output = forward(&layer, &Vec::from_iter(row.iter().map(|x| x * factor)), 70);
        assert_within(
            &Vec::from_iter(output.iter().map(|y| y / factor)),
            &forward(&layer, &row, 70),
            1e-6,
        );
    }
}

fn a_channel_is_its_own_at_any_size(device: &Device) {
    let (mut plain, input) = (unbiased([70, 8]), random::<f32>(30 * 70, 3));
    let (expected, sizes) = (
        exact(&plain, &input),
        [1.0, 1e30, 1e-25, 1.0, 0.0, 1e-42, f32::NAN, f32::INFINITY],
    );
    for row in plain.weight.chunks_mut(8) {
        row.iter_mut()
            .zip(sizes)
            .for_each(|(weight, size)| *weight *= size);
    }
    let output = forward(&frozen(&plain, device), &input, 70);
    let channel = |values: &[f32], index, size: f32| {
        Vec::from_iter(values.chunks(8).map(|row| row[index] / size))
    };
    for (index, &size) in sizes[..4].iter().enumerate() {
        assert_within(
            &channel(&output, index, size),
            &channel(&expected, index, 1.0),
            0.02,
        );
    }
    assert!(
        output
            .chunks(8)
            .all(|row| row[4] == 0.0 && row[5].abs() < 1e-35)
    );
    assert!(
        output
            .chunks(8)
            .all(|row| !row[6].is_finite() && !row[7].is_finite())
    );

    plain.weight.fill(0.0);
    assert_eq!(forward(&frozen(&plain, device), &input[..70], 70), [0.0; 8]);
}

fn takes_other_float_types(device: &Device) {
    let (plain, input) = (unbiased([20, 7]), random::<f32>(3 * 20, 3));
    let types = [DType::F64, DType::F16, DType::BF16];
    for dtype in types
        .into_iter()
        .filter(|&dtype| device.supports_dtype(dtype))
    {
        let (layer, input) = (
            frozen(&plain, device),
            tensor(&input, [3, 20], device).cast(dtype),
        );
        let expected = layer.forward(input.clone().cast(DType::F32)).cast(dtype);
        assert_eq!(layer.forward(input).into_data(), expected.into_data());
    }
}

fn gradients_pass_through_it_when_frozen(device: &Device) {
    let (layer, upstream) = (
        frozen(&Plain::random([300, 5], 1), device),
        random::<f32>(2 * 5, 4),
    );
    let device = &device.clone().autodiff();
    let input = Tensor::<3>::ones([1, 2, 300], device).require_grad();
    let loss = (layer.forward(input.clone()) * tensor(&upstream, [1, 2, 5], device)).sum();
    let decoded = transposed(&Stored::of(layer).rows(), 300);
    assert_within(
        &values(input.grad(&loss.backward()).unwrap()),
        &product(&upstream, &decoded, 5),
        1e-5,
    );
}

fn a_table_gives_its_rows_and_its_logits(device: &Device) {
    let (mut floats, input) = (random::<f32>(19 * 370, 1), random::<f32>(2 * 370, 3));
    floats[..370].fill(0.0);
    floats[16 * 370..][..370]
        .iter_mut()
        .for_each(|value| *value /= 1e4);
    let weight = Param::from_tensor(tensor(&floats, [19, 370], device));
    let mut table = Embedding::from(nn::Embedding { weight });
    Plan::default().freeze(&mut table).unwrap();
    let look_up = |ids: [i32; 3]| values::<f32, 3>(table.forward(Tensor::from_ints([ids], device)));

    let (stored, rows) = (Stored::of(table.clone()), look_up([18, 16, 0]));
    for (row, id) in rows.chunks(370).zip([18, 16]) {
        assert_within(row, &stored.rows()[id * 370..][..370], 1e-6);
        assert_within(row, &floats[id * 370..][..370], 0.01);
    }
    assert_eq!(rows[2 * 370..], [0.0; 370]);
    assert_within(
        &values(table.logits(tensor(&input, [2, 370], device))),
        &stored.forward(&input),
        1e-3,
    );
    match is_exact(device) {
        true => assert_mentions(
            panic_of(|| look_up([19, -1, 0])),
            &["no row 19 in a table of 19"],
        ),
        false => assert!(
            look_up([19, -1, 0])[..2 * 370]
                .iter()
                .all(|value| value.is_nan())
        ),
    }
}

fn version_1_opens_and_moves(device: &Device) {
    let (plain, input) = (Plain::random([310, 3], 1), random::<f32>(310, 3));
    let blank = QuantizedLinearConfig::new(310, 3).init_frozen(device);
    let layer = blank
        .clone()
        .try_load_file(fixture("rotated_v1.bpk"))
        .unwrap();
    let stored = Stored::of(layer.clone());
    assert_within(&stored.rows(), &transposed(&plain.weight, 3), 0.009);
    let expected = stored.forward(&input).into_iter().zip(plain.bias.unwrap());
    let expected: Vec<_> = expected.map(|(product, bias)| product + bias).collect();

    let (mut store, mut from_safetensors) = (SafetensorsStore::from_bytes(None), blank);
    layer.save_into(&mut store).unwrap();
    from_safetensors
        .load_from(&mut SafetensorsStore::from_bytes(store.get_bytes().ok()))
        .unwrap();
    // With several backends enabled, this is another one for all but one of them.
    let moved = layer.clone().to_device(&Device::default());
    for copy in [moved, from_safetensors, layer.clone()] {
        assert_within(&forward(&copy, &input, 310), &expected, 1e-3);
        assert_eq!(
            (copy.precision(), tensors_of(copy)),
            (Int8Rotated, tensors_of(layer.clone()))
        );
    }
    let int8 = QuantizedLinearConfig::new(310, 3)
        .with_precision(Int8)
        .init_frozen(device);
    assert_mentions(
        int8.try_load_file(fixture("rotated_v1.bpk")).unwrap_err(),
        &["int8_codes_v1"],
    );
}

/// Such files were written at the default precision of the first release.
fn a_default_layer_opens_a_file_of_int8(device: &Device) {
    #[derive(Module, Debug)]
    struct Model {
        layers: Vec<FrozenLinear>,
    }
    let config = QuantizedLinearConfig::new(3, 2);
    let layers = [
        config.clone(),
        config.with_precision(LinearPrecision::Int16),
    ];
    let layers = layers.map(|config| config.init_frozen(device)).into();
    let layer = Model { layers }
        .try_load_file(fixture("frozen_v1.bpk"))
        .unwrap()
        .layers
        .remove(0);
    assert_eq!(layer.precision(), Int8);
    assert_close(
        &forward(&layer, &[127.0, 0.0, 1.0], 3),
        &[16126.25, -130.5],
        0.0,
    );
}
