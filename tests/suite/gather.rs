//! A gather and a synchronised batch norm give the gradients of one device with all of the batch.

use std::ops::Range;

use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::tensor::activation::{log_softmax, relu};
use burn_compress::{SyncBatchNorm, run_threads};

use crate::job::floats;
use crate::support::{assert_close, assert_mentions, filled, random, sgd, small_config, tensor};

on_every_backend!(
    a_contrastive_loss_over_synchronised_features_takes_the_steps_of_one_device,
    norms_are_exact_for_any_rows_and_any_weights
);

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
    assert_mentions(
        failed.unwrap_err(),
        &["its backward pass is not at norm number 1"],
    );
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

/// Each rank has 2 images, and some regions that go through a head of two norms.
#[derive(Module, Debug)]
struct Detector {
    blocks: Vec<Encoder<SyncBatchNorm>>,
}

impl Detector {
    fn new(device: &Device, worker: &burn_compress::Worker) -> Self {
        Self {
            blocks: (0..3)
                .map(|_| encoder(device, |norm| SyncBatchNorm::new(norm, worker)))
                .collect(),
        }
    }

    fn block(&self, index: usize, input: Tensor<2>) -> Tensor<2> {
        self.blocks[index]
            .norm
            .forward(self.blocks[index].layer.forward(input))
            .tanh()
    }

    /// The loss of each image and of each region.
    fn losses(
        &self,
        images: Range<usize>,
        regions: Range<usize>,
        device: &Device,
    ) -> [Tensor<2>; 2] {
        let features = self.block(0, input(0, images.clone(), device));
        let heads = self.block(2, self.block(1, input(1, regions.clone(), device)));
        [
            (features - input(2, images, device)).square(),
            (heads - input(3, regions, device)).square(),
        ]
    }
}

/// The ranks' `regions` are between those edges. `weights` are those of the step, if it has any.
fn detect(
    regions: [usize; 4],
    weights: Option<[usize; 3]>,
    announces: bool,
    device: &Device,
) -> burn_compress::Result<()> {
    let device = &device.clone().autodiff();
    let shares = weights
        .unwrap_or([1; 3])
        .map(|weight| weight as f32 / weights.map_or(3, |all| all.iter().sum()) as f32);
    let expected = run_threads(1, |worker| {
        let model = Detector::new(device, &worker);
        let [images, heads] = model.losses(0..ROWS, 0..regions[3], device);
        let of_rank = |rank: usize| {
            let heads =
                (regions[rank]..regions[rank + 1]).map(|row| heads.clone().narrow(0, row, 1).sum());
            heads.fold(images.clone().narrow(0, 2 * rank, 2).sum(), Tensor::add) * shares[rank]
        };
        let gradients =
            GradientsParams::from_grads((of_rank(0) + of_rank(1) + of_rank(2)).backward(), &model);
        Ok(floats(
            &SgdConfig::new().init().step(0.5, model, gradients).valid(),
        ))
    })?;
    let results = run_threads(3, |worker| {
        let (mut optim, rank) = (sgd(&small_config("none"), &worker), worker.rank());
        let model = optim.broadcast(Detector::new(device, &worker))?;
        let [images, heads] = model.losses(
            2 * rank..2 * rank + 2,
            regions[rank]..regions[rank + 1],
            device,
        );
        let loss = if regions[rank] == regions[rank + 1] {
            images.sum()
        } else {
            images.sum() + heads.sum()
        };
        if announces {
            worker.set_samples(weights.map_or(1, |all| all[rank]));
        }
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        let model = match weights {
            Some(all) => optim.step_weighted(0.5, model, gradients, all[rank])?,
            None => optim.step(0.5, model, gradients)?,
        };
        Ok(floats(&model.valid()))
    })?;
    results
        .iter()
        .for_each(|result| assert_close(result, &expected[0], 2e-4));
    Ok(())
}

fn norms_are_exact_for_any_rows_and_any_weights(device: &Device) {
    detect([0, 1, 4, 6], None, false, device).unwrap();
    detect([0, 1, 4, 6], Some([5, 1, 2]), true, device).unwrap();
    assert_mentions(
        detect([0, 1, 4, 6], Some([5, 1, 2]), false, device).unwrap_err(),
        &["set_samples"],
    );
    assert_mentions(
        detect([0, 1, 4, 6], Some([5, 0, 2]), true, device).unwrap_err(),
        &["at least 1"],
    );
}

#[test]
#[cfg(feature = "flex")]
fn a_rank_may_give_a_norm_no_rows() {
    detect([0, 0, 5, 5], None, false, &Device::flex()).unwrap();
    detect([0, 2, 2, 6], Some([1, 7, 2]), true, &Device::flex()).unwrap();
}

#[test]
#[cfg(feature = "flex")]
fn a_rank_with_no_rows_still_gives_its_gradient_and_plain_steps_take_uneven_rows() {
    let device = &Device::flex().autodiff();
    let layer = || filled(LinearConfig::new(WIDTH, WIDTH).init(device));
    let loss = |rank: usize, all: Tensor<2>| {
        (input(9, rank..rank + 1, device).matmul(all.transpose()))
            .exp()
            .mean()
    };
    let (mut expected, mut plain) = (layer(), SgdConfig::new().init());
    for step in 0..3 {
        let all = expected.forward(input(step, 0..ROWS, device));
        let mean = (loss(0, all.clone()) + loss(1, all)) / 2.0;
        expected = plain.step(
            0.5,
            expected.clone(),
            GradientsParams::from_grads(mean.backward(), &expected),
        );
    }
    let results = run_threads(2, |worker| {
        let (mut optim, mut model) = (sgd(&small_config("none"), &worker), layer());
        for (step, edge) in (0..).zip([3, 6, 1]) {
            let rows = [0..edge, edge..ROWS][worker.rank()].clone();
            let own = if rows.is_empty() {
                Tensor::zeros([0, WIDTH], device)
            } else {
                model.forward(input(step, rows, device))
            };
            let gradients = GradientsParams::from_grads(
                loss(worker.rank(), worker.gather(own)?).backward(),
                &model,
            );
            model = optim.step(0.5, model, gradients)?;
        }
        Ok(floats(&model))
    });
    assert_close(&results.unwrap()[0], &floats(&expected), 1e-5);
}

#[test]
#[cfg(feature = "flex")]
fn two_layers_and_two_calls_are_never_mixed() {
    let device = &Device::flex().autodiff();
    let failed = run_threads(2, |worker| {
        let mut optim = sgd(&small_config("none"), &worker);
        let model = optim.broadcast(Detector::new(device, &worker))?;
        let loss = model.block(1 + worker.rank(), input(0, 0..2, device)).sum();
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        Ok(optim.step(0.1, model, gradients).map(drop)?)
    });
    assert_mentions(
        failed.unwrap_err(),
        &["`blocks.1.norm.gamma`", "`blocks.2.norm.gamma`"],
    );
    let failed = run_threads(2, |worker| {
        if worker.rank() == 0 {
            worker.gather(input(0, 0..2, device))?;
        }
        Ok(worker.gather(input(1, 0..2, device))?)
    });
    assert_mentions(failed.unwrap_err(), &["not at the gather in gather.rs:"]);
}

/// Under local steps, a rank with no batch is at its next step's gather at once.
#[test]
#[cfg(feature = "flex")]
fn two_steps_are_never_mixed() {
    let config = small_config("none")
        .with_method(burn_compress::Method::Updates)
        .with_local_steps(5);
    let results = run_threads(2, |worker| {
        let (mut optim, mut seen) = (sgd(&config, &worker), Vec::new());
        let mut model = crate::support::Bag::new(&[1], &Device::flex());
        for step in 0..3 {
            if (step, worker.rank()) != (1, 1) {
                seen.push(
                    worker
                        .gather(Tensor::<1, Int>::full([1], step, &Device::flex()))?
                        .try_into_vec_as::<i32>()?,
                );
            }
            model = optim.step(0.1, model, GradientsParams::new())?;
        }
        Ok(seen)
    });
    assert_eq!(results.unwrap()[0], [vec![0, 0], vec![1], vec![2, 2]]);
}

/// A tower of some layers, whose depth follows the rank's data, beside one of a fixed depth.
#[test]
#[cfg(feature = "flex")]
fn gathers_come_back_in_one_order_whatever_their_depths() {
    let device = &Device::flex().autodiff();
    let layer = || filled(LinearConfig::new(WIDTH, WIDTH).init(device));
    let tower = |model: &Linear, seed, rank: usize, depth| {
        (0..depth).fold(input(seed, 3 * rank..3 * rank + 3, device), |rows, _| {
            model.forward(rows).tanh()
        })
    };
    // A depth of 0 gives rows that take no gradient.
    for depths in [[1, 6], [6, 0]] {
        let loss = |first: Tensor<2>, second: Tensor<2>, rank: usize| {
            first
                .matmul(second.transpose())
                .narrow(0, 3 * rank, 3)
                .exp()
                .mean()
        };
        let whole = layer();
        let [first, second] = [(0, [3, 3]), (1, depths)].map(|(seed, depths)| {
            Tensor::cat(
                [0, 1]
                    .map(|rank| tower(&whole, seed, rank, depths[rank]))
                    .into(),
                0,
            )
        });
        let mean = (loss(first.clone(), second.clone(), 0) + loss(first, second, 1)) / 2.0;
        let expected = SgdConfig::new().init().step(
            0.5,
            whole.clone(),
            GradientsParams::from_grads(mean.backward(), &whole),
        );
        let results = run_threads(2, |worker| {
            let (mut optim, model, rank) =
                (sgd(&small_config("none"), &worker), layer(), worker.rank());
            let first = worker.gather(tower(&model, 0, rank, 3))?;
            let second = worker.gather(tower(&model, 1, rank, depths[rank]))?;
            let gradients =
                GradientsParams::from_grads(loss(first, second, rank).backward(), &model);
            Ok(floats(&optim.step(0.5, model, gradients)?))
        });
        assert_close(&results.unwrap()[0], &floats(&expected), 1e-5);
    }
}

#[test]
#[cfg(feature = "flex")]
fn another_optimizers_step_does_not_take_a_gathers_check() {
    let device = &Device::flex().autodiff();
    let step = |announces: bool, has_other: bool| {
        run_threads(2, |worker| {
            let [mut optim, mut other] = [(); 2].map(|()| sgd(&small_config("none"), &worker));
            let mut step_other = || {
                other
                    .step(
                        0.1,
                        crate::support::Bag::new(&[1], device),
                        GradientsParams::new(),
                    )
                    .map(drop)
            };
            let (model, rows) = (
                filled(LinearConfig::new(WIDTH, WIDTH).init(device)),
                [0..1, 1..6][worker.rank()].clone(),
            );
            // An evaluation's gather says nothing of the step.
            worker.gather(input(0, 0..2, &Device::flex()))?;
            if announces {
                worker.set_samples(rows.len());
            }
            has_other.then(&mut step_other).transpose()?;
            let own = model.forward(input(0, rows.clone(), device));
            let loss = contrast(own.clone(), worker.gather(own)?, rows.clone());
            let gradients = GradientsParams::from_grads(loss.backward(), &model);
            has_other.then(&mut step_other).transpose()?;
            Ok(floats(&optim.step_weighted(
                0.5,
                model,
                gradients,
                rows.len(),
            )?))
        })
    };
    assert_mentions(step(false, true).unwrap_err(), &["set_samples"]);
    assert_eq!(step(true, true).unwrap(), step(false, false).unwrap());
}
