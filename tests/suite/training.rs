//! Real models through the wrapper: they learn, their replicas stay identical, and runs repeat.

use burn::module::{ModuleVisitor, Param};
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burn_compress::{CompressedOptimizerConfig, run_threads};

use crate::support::{
    CODECS, MatrixBag, assert_close, is_exact, random, sgd, small_config, tensor, values,
};

on_every_backend!(
    every_codec_learns_with_identical_replicas,
    a_run_repeats_exactly,
    a_layer_of_several_parts_moves_though_other_codecs_lie_between_them,
    one_worker_equals_the_plain_optimizer,
    weighted_dense_equals_one_large_batch,
    gradients_can_be_clipped_between_reduce_and_step,
);

const INPUTS: usize = 24;
const OUTPUTS: usize = 4;

/// Weights from the tests' own generator, since tests run side by side and Burn's is global.
fn layer(seed: u64, device: &Device) -> Linear {
    let device = device.clone().autodiff();
    let mut layer = LinearConfig::new(INPUTS, OUTPUTS).init(&device);
    layer.weight = Param::from_tensor(tensor(
        &random::<f32>(INPUTS * OUTPUTS, seed),
        [INPUTS, OUTPUTS],
        &device,
    ));
    layer.bias = Some(Param::from_tensor(tensor(
        &random::<f32>(OUTPUTS, seed),
        [OUTPUTS],
        &device,
    )));
    layer
}

/// The loss in copying a teacher layer, on the samples with these numbers.
fn loss(model: &Linear, samples: std::ops::Range<usize>) -> Tensor<1> {
    let device = model.weight.device();
    let inputs: Vec<f32> = samples
        .clone()
        .flat_map(|sample| random(INPUTS, sample as u64))
        .collect();
    let inputs = tensor(&inputs, [samples.len(), INPUTS], &device);
    let targets = layer(999, &device).no_grad().forward(inputs.clone());
    (model.forward(inputs) - targets).square().mean()
}

fn gradients(model: &Linear, samples: std::ops::Range<usize>) -> GradientsParams {
    GradientsParams::from_grads(loss(model, samples).backward(), model)
}

fn weights(model: &Linear) -> Vec<f32> {
    struct Reader(Vec<f32>);
    impl ModuleVisitor for Reader {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.extend(values::<f32, D>(param.val()));
        }
    }
    let mut reader = Reader(Vec::new());
    model.visit(&mut reader);
    reader.0
}

/// The weights after each step, which must be the same on all ranks, and the final loss.
fn train(
    device: &Device,
    config: &CompressedOptimizerConfig,
    ranks: usize,
    steps: usize,
) -> (Vec<Vec<f32>>, f32) {
    let results = run_threads(ranks, |worker| {
        let mut optim = config.init(AdamConfig::new().init(), &worker)?;
        let mut model = optim.broadcast(layer(worker.rank() as u64, device))?;
        let mut history = Vec::new();
        for step in 0..steps {
            let first = 16 * (step * ranks + worker.rank());
            let gradients = gradients(&model, first..first + 16);
            model = optim.step(0.08, model, gradients)?;
            history.push(weights(&model));
        }
        Ok((history, loss(&model, 0..64).into_scalar::<f32>()))
    });
    let mut results = results.unwrap();
    assert!(
        results.iter().all(|other| other.0 == results[0].0),
        "the replicas differ"
    );
    results.swap_remove(0)
}

fn every_codec_learns_with_identical_replicas(device: &Device) {
    let start = loss(&layer(0, device), 0..64).into_scalar::<f32>();
    for codec in CODECS {
        let (_, end) = train(device, &small_config(codec), 3, 30);
        assert!(
            end < start / 10.0,
            "{codec}: the loss went from {start} to {end}"
        );
    }
}

/// The MLP 784-512-5120-10 with 256 times fewer values, at 4 bits, which send a constant exactly. A GPU sends
/// all in one wave, in which the dense biases lie between two parts of the middle layer.
fn a_layer_of_several_parts_moves_though_other_codecs_lie_between_them(device: &Device) {
    let shapes = [[49, 32], [1, 2], [32, 320], [1, 20], [20, 10], [1, 1]];
    let config = CompressedOptimizerConfig::new("4bit".parse().unwrap())
        .with_bucket_size((1 << 20) / 256)
        .with_dense_below(1024 / 256)
        .with_block_size(32);
    let weights = run_threads(2, |worker| {
        worker.pose_as_gpu();
        let (mut optim, mut model) = (sgd(&config, &worker), MatrixBag::new(&shapes, device));
        let ones = shapes.map(|[rows, width]| Some(vec![1.0f32; rows * width]));
        for _ in 0..3 {
            let gradients = model.gradients(&ones);
            model = optim.step(1.0, model, gradients)?;
        }
        Ok(model.weights().concat())
    });
    let weights = weights.unwrap().concat();
    assert_close(&weights, &vec![-2.0; weights.len()], 1e-3);
}

fn a_run_repeats_exactly(device: &Device) {
    let run = || train(device, &small_config("1bit"), 5, 4);
    assert_eq!(run(), run());
}

fn one_worker_equals_the_plain_optimizer(device: &Device) {
    let (mut model, mut plain) = (layer(0, device), AdamConfig::new().init());
    for (step, wrapped) in train(device, &small_config("1bit"), 1, 4)
        .0
        .into_iter()
        .enumerate()
    {
        let gradients = gradients(&model, 16 * step..16 * (step + 1));
        model = plain.step(0.08, model, gradients);
        assert_eq!(weights(&model), wrapped);
    }
}

fn weighted_dense_equals_one_large_batch(device: &Device) {
    let shards = [0..2, 2..2, 2..11];
    let results = run_threads(3, |worker| {
        let (mut optim, model) = (sgd(&small_config("none"), &worker), layer(0, device));
        let shard = shards[worker.rank()].clone();
        let gradients = if shard.is_empty() {
            GradientsParams::new()
        } else {
            gradients(&model, shard.clone())
        };
        Ok(weights(&optim.step_weighted(
            0.5,
            model,
            gradients,
            shard.len(),
        )?))
    });
    let model = layer(0, device);
    let expected =
        burn::optim::SgdConfig::new()
            .init()
            .step(0.5, model.clone(), gradients(&model, 0..11));
    // Tensor cores multiply f32 with 10 bits of fraction.
    let tolerance = if is_exact(device) { 1e-5 } else { 5e-4 };
    assert_close(&results.unwrap()[1], &weights(&expected), tolerance);
}

fn gradients_can_be_clipped_between_reduce_and_step(device: &Device) {
    let results = run_threads(2, |worker| {
        let (mut optim, model) = (sgd(&small_config("4bit"), &worker), layer(0, device));
        let first = 8 * worker.rank();
        let mut mean = optim
            .reduce(&model, gradients(&model, first..first + 8))?
            .unwrap();

        let ids = (model.weight.id, model.bias.as_ref().unwrap().id);
        let (weight, bias) = (
            mean.remove::<2>(ids.0).unwrap(),
            mean.remove::<1>(ids.1).unwrap(),
        );
        let norm = (weight.clone().square().sum() + bias.clone().square().sum())
            .sqrt()
            .into_scalar::<f32>();
        mean.register(ids.0, weight * (0.25 / norm));
        mean.register(ids.1, bias * (0.25 / norm));
        Ok(weights(&optim.inner_mut().step(1.0, model, mean)))
    });
    let results = results.unwrap();
    let moves = results[0]
        .iter()
        .zip(weights(&layer(0, device)))
        .map(|(after, before)| (after - before).powi(2));
    assert_close(&[moves.sum::<f32>().sqrt()], &[0.25], 1e-5);
    assert_eq!(results[0], results[1]);
}
