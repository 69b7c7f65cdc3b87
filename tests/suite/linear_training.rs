//! Straight-through gradients, and training with them.

use burn::module::{Lora, Quantizer};
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::quantization::Calibration;
use burn_compress::{
    BoxError, CompressedOptimizerConfig, Compression, FrozenLinear, LinearPrecision,
    QuantizedLinear, QuantizedLinearConfig, run_threads,
};

use crate::integer_reference::{PRECISIONS, Plain};
use crate::support::{assert_close, random, tensor, values};

on_every_backend!(
    gradients_are_those_of_linear,
    only_what_is_tracked_gets_a_gradient,
    an_empty_batch_has_zero_gradients,
    lora_adapters_are_used_and_trained,
    takes_weights_that_burn_has_quantized,
    gradients_pass_through_a_frozen_layer,
    trains_under_the_wrapper_beside_a_frozen_layer,
);

/// A loss whose gradient does not depend on the output, so that rounding cannot change it.
fn weighted_sum<const D: usize>(output: Tensor<D>) -> Tensor<1> {
    let weights = random::<f32>(output.shape().num_elements(), 9);
    let weights = tensor(&weights, output.dims(), &output.device());
    (output * weights).sum()
}

fn gradients_are_those_of_linear(device: &Device) {
    let (plain, input) = (Plain::random([15, 7], 1), random::<f32>(6 * 15, 3));
    let autodiff = device.clone().autodiff();
    type Forward<'a> = &'a dyn Fn(Tensor<3>) -> Tensor<3>;
    let gradients = |weight: Tensor<2>, bias: Tensor<1>, forward: Forward| {
        let input = tensor(&input, [2, 3, 15], &weight.device()).require_grad();
        let grads = weighted_sum(forward(input.clone() * 2.0)).backward();
        [
            values::<f32, 3>(input.grad(&grads).unwrap()),
            values(weight.grad(&grads).unwrap()),
            values(bias.grad(&grads).unwrap()),
        ]
        .concat()
    };
    let float = plain.linear(&autodiff);
    let (weight, bias) = (float.weight.val(), float.bias.as_ref().unwrap().val());
    let expected = gradients(weight, bias, &|input| float.forward(input));
    for training in [autodiff.clone(), autodiff.gradient_checkpointing()] {
        for precision in PRECISIONS {
            let layer = plain.layer(precision, &training);
            let (weight, bias) = (layer.weight().val(), layer.bias().unwrap().val());
            assert_close(
                &gradients(weight, bias, &|input| layer.forward(input)),
                &expected,
                0.02,
            );
            let output = layer.forward(tensor(&input, [6, 15], &training));
            assert_close(&values(output), &plain.forward(&input, precision), 1e-5);
        }
    }
}

fn only_what_is_tracked_gets_a_gradient(device: &Device) {
    let autodiff = device.clone().autodiff();
    let layer = QuantizedLinearConfig::new(3, 2)
        .with_bias(false)
        .init(&autodiff);
    let grads = layer
        .forward(tensor(&[1f32, 2.0, 3.0], [3], device))
        .sum()
        .backward();
    assert_eq!(
        values::<f32, 2>(layer.weight().grad(&grads).unwrap()),
        [1.0, 1.0, 2.0, 2.0, 3.0, 3.0]
    );

    let expected = values::<f32, 2>(layer.weight().val().sum_dim(1));
    for fixed in [layer.clone().no_grad(), layer.valid()] {
        let input = Tensor::<1>::ones([3], &autodiff).require_grad();
        let grads = fixed.forward(input.clone()).sum().backward();
        assert_close(&values(input.grad(&grads).unwrap()), &expected, 1e-3);
        assert!(GradientsParams::from_grads(grads, &fixed).is_empty());
    }
    assert!(
        !layer
            .valid()
            .forward(Tensor::<1>::ones([3], device))
            .is_autodiff()
    );
}

fn an_empty_batch_has_zero_gradients(device: &Device) {
    let device = device.clone().autodiff();
    let layer = QuantizedLinearConfig::new(3, 2).init(&device);
    let grads = layer
        .forward(Tensor::<3>::zeros([2, 0, 3], &device))
        .sum()
        .backward();
    assert_eq!(
        values::<f32, 2>(layer.weight().grad(&grads).unwrap()),
        [0.0; 6]
    );
    assert_eq!(
        values::<f32, 1>(layer.bias().unwrap().grad(&grads).unwrap()),
        [0.0; 2]
    );

    let later = QuantizedLinearConfig::new(2, 5).init(&device);
    let hidden = || layer.forward(Tensor::<2>::zeros([0, 3], &device));
    for output in [
        later.forward(hidden()),
        later.into_frozen().forward(hidden()),
    ] {
        let earlier = layer.weight().grad(&output.sum().backward());
        assert_eq!(values::<f32, 2>(earlier.unwrap()), [0.0; 6]);
    }
}

fn lora_adapters_are_used_and_trained(device: &Device) {
    let device = device.clone().autodiff();
    let input = tensor(&random::<f32>(4 * 8, 3), [4, 8], &device);
    let layer = Plain::random([8, 6], 1)
        .layer(LinearPrecision::Int16, &device)
        .apply_lora(Lora::new(2, 4.0));
    let before = layer.forward(input.clone());
    let grads = GradientsParams::from_grads(weighted_sum(before.clone()).backward(), &layer);
    let layer = AdamConfig::new().init().step(0.5, layer, grads);

    let after = layer.forward(input.clone());
    assert!((after.clone() - before).abs().max().into_scalar::<f32>() > 0.05);
    let expected = burn::nn::Linear::from(layer).forward(input);
    assert_close(&values::<f32, 2>(after), &values(expected), 0.02);
}

fn takes_weights_that_burn_has_quantized(device: &Device) {
    let plain = Plain::random([8, 4], 1);
    let mut quantizer = Quantizer::new(Calibration::MinMax, device.settings().quantization.scheme);
    let layer = plain
        .layer(LinearPrecision::Int16, device)
        .quantize_weights(&mut quantizer);
    let input = Tensor::<1>::ones([8], &device.clone().autodiff()).require_grad();
    let output = layer.forward(input.clone());
    let gradient = input.grad(&output.clone().sum().backward()).unwrap();
    assert_close(
        &values(output),
        &plain.forward(&[1.0; 8], LinearPrecision::Int16),
        0.1,
    );
    let row_sums: Vec<f32> = plain.weight.chunks(4).map(|row| row.iter().sum()).collect();
    assert_close(&values(gradient), &row_sums, 0.05);
}

fn gradients_pass_through_a_frozen_layer(device: &Device) {
    let (plain, device) = (Plain::random([15, 7], 1), device.clone().autodiff());
    let gradient = |forward: &dyn Fn(Tensor<2>) -> Tensor<2>| {
        let input = Tensor::ones([2, 15], &device).require_grad();
        values::<f32, 2>(
            input
                .grad(&weighted_sum(forward(input.clone())).backward())
                .unwrap(),
        )
    };
    let expected = gradient(&|input| plain.linear(&device).forward(input));
    for precision in PRECISIONS {
        let frozen = plain.layer(precision, &device).into_frozen();
        assert_close(&gradient(&|input| frozen.forward(input)), &expected, 0.04);
        // Dropout and batch norm behind it read their mode from the output.
        let checkpointing = device.clone().gradient_checkpointing();
        let output = frozen.forward(Tensor::<1>::ones([15], &checkpointing));
        assert!(output.is_autodiff());
        let scale = Tensor::ones([7], &checkpointing).require_grad();
        let gradient = scale.grad(&(output.clone() * scale.clone()).sum().backward());
        assert_eq!(
            values::<f32, 1>(gradient.unwrap()),
            values::<f32, 1>(output)
        );
    }
}

#[derive(Module, Debug)]
struct Head {
    frozen: FrozenLinear,
    trained: QuantizedLinear,
}

fn trains_under_the_wrapper_beside_a_frozen_layer(device: &Device) {
    let device = device.clone().autodiff();
    let results = run_threads(2, |worker| -> Result<_, BoxError> {
        let config = CompressedOptimizerConfig::new(Compression::one_bit()).with_dense_below(0);
        let mut optimizer = config.init(AdamConfig::new().init(), &worker)?;
        let seed = 10 * worker.rank() as u64;
        let mut model = optimizer.broadcast(Head {
            frozen: Plain::random([5, 8], seed)
                .layer(LinearPrecision::Int8, &device)
                .into_frozen(),
            trained: Plain::random([8, 4], seed + 2).layer(LinearPrecision::Int8, &device),
        })?;
        let forward = |model: &Head, input| model.trained.forward(model.frozen.forward(input));
        let input = tensor(&random::<f32>(16 * 5, seed + 4), [16, 5], &device);
        let mut losses = Vec::new();
        for _ in 0..25 {
            let loss = forward(&model, input.clone()).square().mean();
            losses.push(loss.clone().into_scalar::<f32>());
            let grads = GradientsParams::from_grads(loss.backward(), &model);
            model = optimizer
                .step(0.05, model, grads)
                .map_err(|error| error.to_string())?;
        }
        assert!(losses[24] < 0.2 * losses[0], "{losses:?}");
        Ok(values::<f32, 2>(forward(
            &model,
            Tensor::ones([1, 5], &device),
        )))
    });
    let results = results.unwrap();
    assert_eq!(results[0], results[1]);
}
