//! At the default precision, an input must not reach a channel whose weight for it is zero.

use burn::module::{ModuleMapper, Param};
use burn::nn;
use burn::prelude::*;
use burn::store::{ModuleSnapshot, SafetensorsStore};
use burn::tensor::DType;
use burn_compress::twins::{Embedding, Plan, SwiGlu, load_frozen};
use burn_compress::{BackwardPrecision, QuantizedLinear, QuantizedLinearConfig};

use crate::block_reference::{assert_within, distance, tensors_of};
use crate::blocks::{forward, product, transposed, unbiased};
use crate::integer_reference::Plain;
use crate::rotated::{exact, frozen};
use crate::rotated_reference::Stored;
use crate::support::{check, fixture, is_exact, random, tensor, values};

on_every_backend!(
    every_channel_is_right_beside_huge_inputs_that_it_skips,
    chance_zeros_and_whole_lines_of_them_stay_rotated,
    inputs_and_channels_are_their_own_at_any_size,
    a_layer_that_is_pruned_while_it_trains_notices,
    zeros_do_not_cost_huge_weights_or_a_shared_part_their_rotation,
    an_integer_backward_pass_keeps_the_zeros,
    a_table_keeps_its_zeros,
    a_gated_block_is_right_frozen_and_from_its_file,
    version_1_opens_and_moves,
);

/// Whether a channel reads an input, which come second and first.
type Mask = fn(usize, usize) -> bool;

const MASKS: [Mask; 5] = [
    |input, channel| input % 2 == channel % 2,
    |input, channel| input / 16 % 3 == channel / 2 % 3,
    |input, channel| input <= 8 + channel,
    // One channel skips a few inputs, and a few channels skip one.
    |input, channel| channel > 0 || input % 16 != 15,
    |input, channel| input != 20 || channel % 16 != 0,
];

fn masked(mut plain: Plain, reads: Mask) -> Plain {
    let channels = plain.dims[1];
    for (index, weight) in plain.weight.iter_mut().enumerate() {
        *weight *= f32::from(reads(index / channels, index % channels));
    }
    plain
}

/// The inputs that the first channel skips are `size` times as large as the others.
fn lopsided(rows: usize, len: usize, reads: Mask, size: f32) -> Vec<f32> {
    let values = random::<f32>(rows * len, 3).into_iter().enumerate();
    let scaled = |(index, value)| {
        if reads(index % len, 0) {
            value
        } else {
            value * size
        }
    };
    values.map(scaled).collect()
}

fn first_channel(output: Vec<f32>, channels: usize) -> Vec<f32> {
    output.into_iter().step_by(channels).collect()
}

fn every_channel_is_right_beside_huge_inputs_that_it_skips(device: &Device) {
    for reads in MASKS {
        check(3, (40..400usize, 6..90usize), |(len, channels)| {
            let plain = masked(unbiased([len, channels]), reads);
            let mut float = plain.linear(device);
            if len % 2 == 1 {
                let rows = tensor(
                    &transposed(&plain.weight, channels),
                    [channels, len],
                    device,
                );
                float.weight = Param::from_tensor(rows.transpose());
            }
            let layer = QuantizedLinear::from(float).into_frozen();
            for size in [1.0, 100.0, 1e8] {
                let input = lopsided(20, len, reads, size);
                let (output, expected) = (forward(&layer, &input, len), exact(&plain, &input));
                assert_within(&output, &expected, 0.01);
                assert_within(&output, &Stored::of(layer.clone()).forward(&input), 1e-5);
                let [output, expected] = [output, expected].map(|all| first_channel(all, channels));
                assert_within(&output, &expected, 0.01);
            }
        });
    }
}

fn chance_zeros_and_whole_lines_of_them_stay_rotated(device: &Device) {
    let cases: [(Mask, bool); 4] = [
        (|input, channel| input != channel, false),
        (|input, channel| input % 3 > 0 && channel % 2 > 0, false),
        (|input, channel| input > 2 || channel > 0, false),
        (|input, channel| input > 3 || channel > 0, true),
    ];
    for (reads, expected) in cases {
        let layer = frozen(&masked(unbiased([256, 70]), reads), device);
        assert_eq!(Stored::of(layer).is_masked, expected);
    }
}

fn inputs_and_channels_are_their_own_at_any_size(device: &Device) {
    let (len, sizes) = (
        512,
        [1.0, 1e20, 1e-20, 1.0, 0.0, f32::NAN, f32::INFINITY, 1.0],
    );
    let mut plain = masked(unbiased([len, 8]), |input, channel| {
        (input + channel) % 3 > 0
    });
    let mut input = random::<f32>(16 * len, 3);
    // As in a real model, a huge input has small weights, and a tiny one has large weights.
    for (place, size) in [(5, 300.0), (70, 1.0 / 300.0)] {
        input.chunks_mut(len).for_each(|row| row[place] *= size);
        let weights = plain.weight[8 * place..][..8].iter_mut();
        weights.for_each(|weight| *weight /= size);
    }
    let expected = transposed(&exact(&plain, &input), 8);
    for (weight, size) in plain.weight.iter_mut().zip(sizes.iter().cycle()) {
        *weight *= size;
    }
    let layer = frozen(&plain, device);
    let output = transposed(&forward(&layer, &input, len), 8);
    for ((output, expected), size) in output.chunks(16).zip(expected.chunks(16)).zip(sizes) {
        match size {
            0.0 => assert_eq!(output, [0.0; 16]),
            _ if size.is_finite() => assert_within(
                &Vec::from_iter(output.iter().map(|y| y / size)),
                expected,
                0.02,
            ),
            _ => assert!(output.iter().all(|value| !value.is_finite())),
        }
    }
    input[0] = f32::NAN;
    assert!(forward(&layer, &input, len)[..8].iter().all(|y| y.is_nan()));
}

fn zeros_do_not_cost_huge_weights_or_a_shared_part_their_rotation(device: &Device) {
    let ([len, channels], shared) = ([512, 200], random::<f32>(512, 7));
    let [mut spiked, mut one_spike, mut alike] = [(); 3].map(|()| unbiased([len, channels]));
    (0..channels).for_each(|channel| spiked.weight[channel * (2 * channels + 1)] = 60.0);
    one_spike.weight[3] = 60.0;
    for (index, weight) in alike.weight.iter_mut().enumerate() {
        *weight += 30.0 * shared[index / channels];
    }
    let input = random(32 * len, 3);
    let worst = |plain: &Plain| {
        let outputs = [
            forward(&frozen(plain, device), &input, len),
            exact(plain, &input),
        ];
        let [output, expected] = outputs.map(|all| transposed(&all, channels));
        let errors = output.chunks(32).zip(expected.chunks(32));
        errors
            .map(|(output, expected)| distance(output, expected))
            .fold(0.0, f64::max)
    };
    for plain in [spiked, one_spike, alike] {
        let dense = worst(&plain);
        let pruned = worst(&masked(plain, |input, channel| input != 5 || channel > 9));
        assert!(pruned < 1.6 * dense, "{pruned} and {dense}");
    }
}

fn an_integer_backward_pass_keeps_the_zeros(device: &Device) {
    let (plain, device) = (
        masked(unbiased([64, 32]), MASKS[0]),
        &device.clone().autodiff(),
    );
    let layer = QuantizedLinear::from(plain.linear(device)).with_backward(BackwardPrecision::Int8);
    let (input, upstream) = (
        Tensor::<2>::ones([8, 64], device).require_grad(),
        lopsided(8, 32, MASKS[0], 1e3),
    );
    let loss = (layer.forward(input.clone()) * tensor(&upstream, [8, 32], device)).sum();
    assert_within(
        &first_channel(values(input.grad(&loss.backward()).unwrap()), 64),
        &first_channel(product(&upstream, &plain.weight, 32), 64),
        0.01,
    );
}

/// Multiplies the weights.
struct Pruner(Vec<f32>);

impl ModuleMapper for Pruner {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|weights| {
            let factors = tensor(&self.0, weights.dims(), &weights.device());
            (weights * factors).detach().require_grad()
        })
    }
}

fn a_layer_that_is_pruned_while_it_trains_notices(device: &Device) {
    let (dims, training) = ([64, 32], &device.clone().autodiff());
    let (plain, input) = (
        masked(unbiased(dims), MASKS[0]),
        lopsided(16, 64, MASKS[0], 1e3),
    );
    let expected = first_channel(exact(&plain, &input), 32);
    let error = |output| distance(&first_channel(output, 32), &expected);
    let output =
        |layer: &QuantizedLinear, device| values(layer.forward(tensor(&input, [16, 64], device)));

    let mut layer = QuantizedLinear::from(unbiased(dims).linear(training));
    assert!(error(output(&layer, training)) > 1.0);
    let mut pruner = Pruner(
        plain
            .weight
            .iter()
            .map(|&weight| f32::from(weight != 0.0))
            .collect(),
    );
    layer = layer.map(&mut pruner);
    assert!(error(output(&layer.valid(), device)) < 0.01);
    assert!(error(forward(&layer.clone().into_frozen(), &input, 64)) < 0.01);
    // A GPU is not waited for in each step.
    for _ in 0..if is_exact(device) { 0 } else { 15 } {
        assert!(error(output(&layer, training)) > 1.0);
        layer = layer.map(&mut pruner);
    }
    for _ in 0..2 {
        assert!(error(output(&layer, training)) < 0.01);
        layer = layer.map(&mut pruner);
    }
}

fn a_table_keeps_its_zeros(device: &Device) {
    let plain = masked(unbiased([370, 19]), MASKS[0]);
    let (floats, input) = (
        transposed(&plain.weight, 19),
        lopsided(8, 370, MASKS[0], 1e3),
    );
    let weight = Param::from_tensor(tensor(&floats, [19, 370], device));
    let mut table = Embedding::from(nn::Embedding { weight });
    Plan::default().freeze(&mut table).unwrap();

    let row = values::<f32, 3>(table.forward(Tensor::from_ints([[18]], device)));
    assert_within(&row, &floats[18 * 370..], 0.01);
    assert!(row.iter().skip(1).step_by(2).all(|&value| value == 0.0));
    let logits = values(table.logits(tensor(&input, [8, 370], device)));
    let expected = product(&input, &floats, 370);
    assert_within(
        &first_channel(logits, 19),
        &first_channel(expected, 19),
        0.01,
    );
}

/// Its activation has a product of its own.
fn a_gated_block_is_right_frozen_and_from_its_file(device: &Device) {
    let (plain, input) = (
        masked(unbiased([64, 32]), MASKS[0]),
        lopsided(60, 64, MASKS[0], 1e3),
    );
    let new_model = || nn::SwiGluConfig::new(64, 32).init(device);
    let (mut float, input) = (new_model(), tensor(&input, [60, 64], device));
    (float.linear_inner, float.linear_outer) = (plain.linear(device), plain.linear(device));
    let expected = first_channel(values(float.forward(input.clone())), 32);

    let (mut model, folder) = (SwiGlu::from(float), tempfile::tempdir().unwrap());
    Plan::default().freeze(&mut model).unwrap();
    let (file, mut loaded) = (folder.path().join("model.bpk"), SwiGlu::from(new_model()));
    model.clone().save_file(&file).unwrap();
    load_frozen(&mut loaded, file).unwrap();
    for model in [model, loaded] {
        assert_within(
            &first_channel(values(model.forward(input.clone())), 32),
            &expected,
            0.02,
        );
    }
}

fn version_1_opens_and_moves(device: &Device) {
    let (plain, input) = (
        masked(Plain::random([70, 3], 1), MASKS[0]),
        random::<f32>(70, 3),
    );
    let blank = QuantizedLinearConfig::new(70, 3).init_frozen(device);
    let layer = blank
        .clone()
        .try_load_file(fixture("masked_v1.bpk"))
        .unwrap();
    let stored = Stored::of(layer.clone());
    assert!(stored.is_masked);
    assert_within(&stored.rows(), &transposed(&plain.weight, 3), 0.009);
    let expected = stored.forward(&input).into_iter().zip(plain.bias.unwrap());
    let expected: Vec<_> = expected.map(|(product, bias)| product + bias).collect();

    let mut store = SafetensorsStore::from_bytes(None);
    layer.save_into(&mut store).unwrap();
    let (mut from_safetensors, bytes) = (blank, store.get_bytes().ok());
    from_safetensors
        .load_from(&mut SafetensorsStore::from_bytes(bytes))
        .unwrap();
    for copy in [
        layer.clone().to_device(&Device::default()),
        from_safetensors,
    ] {
        assert_within(&forward(&copy, &input, 70), &expected, 1e-5);
        assert_eq!(tensors_of(copy), tensors_of(layer.clone()));
    }
    let floats = nn::Linear::from(layer.clone()).weight.val();
    assert_within(&values(floats.transpose()), &stored.rows(), 1e-6);
    if device.supports_dtype(DType::F16) {
        let output = layer.forward(tensor(&input, [1, 70], device).cast(DType::F16));
        assert_eq!(output.dtype(), DType::F16);
        assert_within(&values(output.cast(DType::F32)), &expected, 0.01);
    }

    // A file of the other form makes it a rotated layer again.
    let dense = frozen(&Plain::random([70, 3], 1), device);
    let loaded = layer.load_record(dense.clone().into_record());
    assert_eq!(forward(&loaded, &input, 70), forward(&dense, &input, 70));
}
