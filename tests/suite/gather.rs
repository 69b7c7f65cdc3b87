//! A gather and a synchronised batch norm give the gradients of one device with all of the batch.

use std::ops::Range;

use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::tensor::activation::{log_softmax, relu};
use burn_compress::{SyncBatchNorm, run_threads};

use crate::job::floats;
use crate::support::{assert_close, assert_mentions, filled, random, sgd, small_config, tensor};

on_every_backend!(a_contrastive_loss_over_synchronised_features_takes_the_steps_of_one_device);

const WIDTH: usize = 4;
const ROWS: usize = 6;

#[derive(Module, Debug)]
struct Encoder<N: Module> {
    layer: Linear,
    norm: N,
}

fn encoder<N: Module + burn::module::ModuleDisplay>(
    device: &Device,
    norm: impl FnOnce(BatchNorm) -> N,
) -> Encoder<N> {
    let layer = filled(LinearConfig::new(WIDTH, WIDTH).init(device));
    Encoder {
        layer,
        norm: norm(BatchNormConfig::new(WIDTH).init(device)),
    }
}

fn input(step: u64, rows: Range<usize>, device: &Device) -> Tensor<2> {
    let all = random::<f32>(ROWS * WIDTH, step);
    tensor(
        &all[rows.start * WIDTH..rows.end * WIDTH],
        [rows.len(), WIDTH],
        device,
    )
}

/// Each row is to be more like itself than like the others.
fn contrast(own: Tensor<2>, all: Tensor<2>, rows: Range<usize>) -> Tensor<1> {
    let is_own: Vec<f32> = (rows
        .clone()
        .flat_map(|row| (0..ROWS).map(move |other| f32::from(row == other))))
    .collect();
    let is_own = tensor(&is_own, [rows.len(), ROWS], &own.device());
    -(log_softmax(own.matmul(all.transpose()), 1) * is_own).sum() / rows.len() as f32
}

fn a_contrastive_loss_over_synchronised_features_takes_the_steps_of_one_device(device: &Device) {
    let device = &device.clone().autodiff();
    let (mut expected, mut plain) = (encoder(device, |norm| norm), SgdConfig::new().init());
    for step in 0..2 {
        let all = expected
            .norm
            .forward(expected.layer.forward(input(step, 0..ROWS, device)));
        let gradients =
            GradientsParams::from_grads(contrast(all.clone(), all, 0..ROWS).backward(), &expected);
        expected = plain.step(0.5, expected, gradients);
    }
    let results = run_threads(3, |worker| {
        let mut optim = sgd(&small_config("none"), &worker);
        let mut model = encoder(device, |norm| SyncBatchNorm::new(norm, &worker));
        // In the second step a rank has no batch.
        for (step, edges) in (0..).zip([[0, 1, 3, 6], [0, 3, 3, 6]]) {
            let (rows, mut gradients) = (
                edges[worker.rank()]..edges[worker.rank() + 1],
                GradientsParams::new(),
            );
            if !rows.is_empty() {
                let own =
                    model
                        .norm
                        .forward(model.layer.forward(input(step, rows.clone(), device)));
                let loss = contrast(own.clone(), worker.gather(own)?, rows.clone());
                gradients = GradientsParams::from_grads(loss.backward(), &model);
            }
            model = optim.step_weighted(0.5, model, gradients, rows.len())?;
        }
        Ok(floats(&model))
    });
    assert_close(&results.unwrap()[0], &floats(&expected), 1e-4);
}

#[test]
#[cfg(feature = "flex")]
fn images_of_other_sizes_have_the_statistics_of_all_their_pixels() {
    let device = &Device::flex().autodiff();
    let pixels = tensor(&random::<f32>(2 * 6, 0), [1, 2, 1, 6], device);
    let plain = BatchNormConfig::new(2).init(device);
    let expected = plain.forward(pixels.clone());
    let norms = run_threads(2, |worker| {
        let norm = SyncBatchNorm::new(BatchNormConfig::new(2).init(device), &worker);
        let own = |all: &Tensor<4>| {
            all.clone()
                .narrow(3, 2 * worker.rank(), 2 + 2 * worker.rank())
        };
        let input = own(&pixels.clone().inner()).autodiff();
        norm.forward(input).into_data().assert_approx_eq::<f32>(
            &own(&expected.clone().inner()).into_data(),
            Default::default(),
        );
        Ok(norm)
    });
    // After the job it is a plain layer, with the same paths.
    let norm = norms.unwrap().remove(1);
    assert_close(&floats(&norm), &floats(&plain), 1e-6);
    let loaded = BatchNormConfig::new(2)
        .init(device)
        .load_record(norm.clone().into_record());
    assert_eq!(
        norm.forward(pixels.clone()).into_data(),
        loaded.forward(pixels).into_data()
    );
}

#[test]
#[cfg(feature = "flex")]
fn integers_are_gathered_and_other_shapes_are_named() {
    run_threads(2, |worker| {
        let (rank, device) = (worker.rank(), Device::flex());
        let labels = worker.gather(Tensor::<1, Int>::full([1 + rank], rank as i32, &device))?;
        assert_eq!(labels.try_into_vec_as::<i32>().unwrap(), [0, 1, 1]);
        let error = worker
            .gather(Tensor::<2>::ones([1, 2 + rank], &device))
            .unwrap_err();
        assert_mentions(error, &["it gathers", "[1, 2]", "[1, 3]"]);
        Ok(worker.barrier()?)
    })
    .unwrap();
}

#[test]
#[cfg(feature = "flex")]
fn a_rank_that_leaves_out_the_backward_pass_is_an_error() {
    let failed = run_threads(2, |worker| {
        let mut optim = sgd(&small_config("none"), &worker);
        let device = &Device::flex().autodiff();
        let model = encoder(device, |norm| SyncBatchNorm::new(norm, &worker));
        let loss = || {
            model
                .norm
                .forward(model.layer.forward(input(0, 0..2, device)))
                .square()
                .sum()
        };
        if worker.rank() == 1 {
            loss();
        }
        let gradients = GradientsParams::from_grads(loss().backward(), &model);
        Ok(optim.step(0.1, model, gradients).map(drop)?)
    });
    assert_mentions(failed.unwrap_err(), &["at another gather"]);
}

#[test]
#[cfg(feature = "flex")]
fn two_samples_on_each_of_8_ranks_learn_as_one_batch_of_16_with_overlap() {
    #[derive(Module, Debug)]
    struct Net {
        encoder: Encoder<SyncBatchNorm>,
        output: Linear,
    }
    let train = |ranks: usize| {
        let results = run_threads(ranks, |worker| {
            let (device, own) = (&Device::flex().autodiff(), 16 / ranks);
            let mut optim = sgd(&small_config("none"), &worker);
            let mut model = Net {
                encoder: encoder(device, |norm| SyncBatchNorm::new(norm, &worker)),
                output: filled(LinearConfig::new(WIDTH, 1).init(device)),
            };
            for step in 0..10 {
                let all = tensor(&random::<f32>(16 * WIDTH, step), [16, WIDTH], device);
                let input = all.narrow(0, own * worker.rank(), own);
                let features = relu(
                    model
                        .encoder
                        .norm
                        .forward(model.encoder.layer.forward(input.clone())),
                );
                let loss = (model.output.forward(features) - input.sum_dim(1))
                    .square()
                    .mean();
                let gradients = optim.backward(loss, &model)?;
                model = optim.step(0.1, model, gradients)?;
            }
            assert!(ranks == 1 || optim.stats().overlapped_steps > 5);
            Ok(floats(&model))
        });
        results.unwrap().remove(0)
    };
    assert_close(&train(8), &train(1), 1e-4);
}
