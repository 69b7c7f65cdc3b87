//! What real models bring, under every method: convolutions, batch norm, embeddings, freezing,
//! accumulation, clipping, schedules and half precision.

use burn::grad_clipping::GradientClippingConfig;
use burn::module::{Initializer, Param, RunningState};
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, Embedding};
use burn::optim::{GradientsAccumulator, GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn_compress::{CommError, CompressedOptimizerConfig, Compression, run_threads};

use crate::job::bits;
use crate::support::{
    Bag, adam, assert_alike, assert_close, assert_mentions, every_method, is_exact, random,
    setting, small_config, tensor, values,
};
use crate::transports::run_tapped;

on_every_backend!(
    flush_averages_running_statistics_and_mends_spoilt_ones,
    a_failed_broadcast_or_load_keeps_the_running_statistics,
    a_layer_frozen_mid_run_stays_put_and_can_thaw,
    accumulated_branches_that_differ_by_rank_count_as_zero,
    clipping_and_a_schedule_apply_or_are_refused,
);

#[test]
#[cfg(feature = "flex")]
fn a_convolutional_net_learns_and_its_kernels_compress_twenty_times() {
    #[derive(Module, Debug)]
    struct ConvNet {
        conv: Conv2d,
        norm: BatchNorm,
    }
    let device = Device::flex().autodiff();
    for config in every_method(&CompressedOptimizerConfig::new(Compression::one_bit())) {
        let results = run_threads(2, |worker| {
            let conv = Conv2dConfig::new([64, 32], [3, 3])
                .with_initializer(Initializer::Zeros)
                .with_bias(false);
            let mut conv = conv.init(&device);
            conv.weight = Param::from_tensor(
                tensor(&random::<f32>(32 * 64 * 9, 0), [32, 64, 3, 3], &device) * 0.05,
            );
            let mut model = ConvNet {
                conv,
                norm: BatchNormConfig::new(32).init(&device),
            };
            let (mut optim, mut losses) = (adam(&config, &worker), Vec::new());
            let images = tensor(
                &random::<f32>(64 * 16, worker.rank() as u64),
                [1, 64, 4, 4],
                &device,
            );
            let targets = tensor(&random::<f32>(32 * 4, 9), [1, 32, 2, 2], &device);
            let mut warm = optim.stats();
            for step in 0..20 {
                let loss = (model.norm.forward(model.conv.forward(images.clone()))
                    - targets.clone())
                .square()
                .mean();
                let gradients = GradientsParams::from_grads(loss.backward(), &model);
                model = optim.step(0.005, model, gradients)?;
                losses.push(loss.into_scalar::<f32>());
                if step == 1 {
                    warm = optim.stats();
                }
            }
            let stats = optim.stats();
            assert!(
                stats.dense_bytes - warm.dense_bytes > 20 * (stats.bytes_sent - warm.bytes_sent),
                "{stats:?}"
            );
            assert!(losses[19] < 0.7 * losses[0], "{losses:?}");
            Ok(bits(&optim.flush(0.0, model)?))
        });
        assert_alike(&results.unwrap());
    }
}

fn flush_averages_running_statistics_and_mends_spoilt_ones(device: &Device) {
    let device = device.clone().autodiff();
    for config in every_method(&small_config("1bit")) {
        let results = run_threads(3, |worker| {
            let mut optim = adam(&config, &worker);
            let mut model = BatchNormConfig::new(2).with_momentum(0.5).init(&device);
            // Half of the mean of 0, 4 and 8. Then half of that, as rank 1 is left out, plus 2.
            for (input, expected) in [([0.0, 4.0, 8.0], 2.0), ([2.0, f32::NAN, 6.0], 3.0)] {
                model.forward(Tensor::<2>::full([4, 2], input[worker.rank()], &device));
                model = optim.flush(0.0, model)?;
                assert_close(
                    &values::<f32, 1>(model.running_mean.value()),
                    &[expected; 2],
                    1e-5,
                );
            }
            let mended = bits(&model);

            // With no sound rank left, they must at least not replace a checkpoint.
            model.forward(Tensor::<2>::full([4, 2], f32::NAN, &device));
            let (model, folder) = (optim.flush(0.0, model)?, tempfile::TempDir::new()?);
            assert_mentions(
                optim.save_checkpoint(&folder, &model, &()).unwrap_err(),
                &["`running_mean` are not finite"],
            );
            Ok(mended)
        });
        assert_alike(&results.unwrap());
    }
}

fn a_failed_broadcast_or_load_keeps_the_running_statistics(device: &Device) {
    let (config, folder) = (small_config("1bit"), tempfile::TempDir::new().unwrap());
    let with_mean = |mean: f32| BatchNorm {
        running_mean: RunningState::new(Tensor::full([2], mean, device)),
        ..BatchNormConfig::new(2).init(device)
    };
    let mean_of = |model: &BatchNorm| values::<f32, 1>(model.running_mean.value())[0];
    run_threads(2, |worker| {
        Ok(adam(&config, &worker).save_checkpoint(&folder, &with_mean(7.0), &())?)
    })
    .unwrap();

    for (loads, replaced) in [(false, 1.0), (true, 7.0)] {
        // The first exchange makes the optimizer.
        for cut_at in 1.. {
            let cut = move |_, exchange, _: &mut [Vec<u8>]| {
                if exchange == cut_at {
                    Err(CommError::transport("cut"))
                } else {
                    Ok(())
                }
            };
            let succeeded = run_tapped(2, cut, |worker| {
                let own = 1.0 + worker.rank() as f32;
                let (mut optim, model) = (adam(&config, &worker), with_mean(own));
                let result = if loads {
                    (optim.load_checkpoint::<_, ()>(&folder, model)).map(|both| both.0)
                } else {
                    optim.broadcast(model)
                };
                match result {
                    Ok(model) => assert_eq!(mean_of(&model), replaced),
                    Err(error) => {
                        assert_eq!(mean_of(&error.into_parts().1), own, "exchange {cut_at}");
                        return false;
                    }
                }
                true
            });
            if succeeded == [true; 2] {
                assert!(cut_at > 3, "it ended before exchange {cut_at}");
                break;
            }
        }
    }
}

/// Rows share blocks, so the codec spreads the used rows' gradients over the unused ones.
#[test]
#[cfg(feature = "flex")]
fn unused_embedding_rows_do_not_drift() {
    const RATE: f64 = 0.01;
    let device = Device::flex().autodiff();
    for config in ["1bit", "4bit", "topk:0.1"]
        .into_iter()
        .flat_map(|codec| every_method(&small_config(codec)))
    {
        let drifts = run_threads(2, |worker| {
            let mut optim = adam(&config, &worker);
            let mut model = Embedding {
                weight: Param::from_tensor(Tensor::zeros([4, 8], &device)),
            };
            let mut largest = [0.0f32; 4];
            for step in 0..400 {
                // The targets keep moving, so the gradients never die down.
                let targets = tensor(
                    &random::<f32>(16, (2 * step + worker.rank()) as u64),
                    [1, 2, 8],
                    &device,
                );
                let loss = (model.forward(Tensor::from_ints([[0, 2]], &device)) - targets - 1.0)
                    .square()
                    .mean();
                let gradients = GradientsParams::from_grads(loss.backward(), &model);
                model = optim.step(RATE, model, gradients)?;
                let weights = values::<f32, 2>(model.weight.val());
                let unused = weights[8..16].iter().chain(&weights[24..]);
                largest[step / 100] = unused.fold(largest[step / 100], |largest, weight| {
                    largest.max(weight.abs())
                });
            }
            assert!(
                values::<f32, 2>(model.weight.val())[0] > 0.7,
                "a used row has learnt"
            );
            Ok(largest)
        });
        let largest = drifts.unwrap()[0];
        // Drifting, they would move by up to the rate in each of the 400 steps.
        assert!(
            largest.iter().all(|&drift| drift < 5.0 * RATE as f32)
                && largest[3] < 2.0 * RATE as f32,
            "{largest:?} under {config:?}"
        );
    }
}

fn a_layer_frozen_mid_run_stays_put_and_can_thaw(device: &Device) {
    for config in every_method(&small_config("1bit")) {
        let results = run_threads(2, |worker| {
            let (mut optim, mut model) = (adam(&config, &worker), Bag::new(&[40, 40], device));
            let mut history = Vec::new();
            // Each phase ends between two exchanges of the local steps.
            for (phase, is_trained) in [true, false, false, true].into_iter().enumerate() {
                model.tensors[1] = model.tensors[1].clone().set_require_grad(is_trained);
                for step in 0..4 {
                    let mut gradients = model.random_values::<f32>(worker.rank(), 4 * phase + step);
                    gradients[1].take_if(|_| !is_trained);
                    let gradients = model.gradients(&gradients);
                    model = optim.step(0.1, model, gradients)?;
                }
                assert_eq!(model.tensors[1].is_require_grad(), is_trained);
                history.push(model.weights());
            }
            assert!(history[1][1] == history[2][1] && history[1][0] != history[2][0]);
            assert!(history[2][1] != history[3][1]);
            // The outer method leaves each rank what the codec has held back of its steps.
            let frozen = (setting(&config, "method") != "outer").then(|| history[2][1].clone());
            Ok((frozen, optim.flush(0.0, model)?.weights()))
        });
        assert_alike(&results.unwrap());
    }
}

fn accumulated_branches_that_differ_by_rank_count_as_zero(device: &Device) {
    for config in every_method(&small_config("none")) {
        let results = run_threads(2, |worker| {
            let mut optim = config.init(SgdConfig::new().init(), &worker)?;
            let mut model = Bag::new(&[1; 4], device);
            for _ in 0..3 {
                // Both use branch 0, each uses one of its own twice, and nobody uses the last.
                let mut accumulator = GradientsAccumulator::new();
                for branch in [0, 1 + worker.rank(), 1 + worker.rank()] {
                    let loss = (model.tensors[branch].val() * (1 + branch as i32)).sum();
                    accumulator
                        .accumulate(&model, GradientsParams::from_grads(loss.backward(), &model));
                }
                model = optim.step(0.1, model, accumulator.grads())?;
            }
            // A flush would mend a last bit, so only the method that is in mid-exchange gets one.
            if setting(&config, "method") == "outer" {
                model = optim.flush(0.1, model)?;
            }
            Ok(model.weights().concat())
        })
        .unwrap();
        assert_alike(&results);
        // Adam moves by the rate, whatever the size of a steady gradient.
        let expected = if setting(&config, "method") == "onebit-adam" {
            [0.7, 0.7, 0.7, 1.0]
        } else {
            [0.7, 0.4, 0.1, 1.0]
        };
        assert_close(&results[0], &expected, 1e-4);
    }
}

fn clipping_and_a_schedule_apply_or_are_refused(device: &Device) {
    for config in every_method(&small_config(if is_exact(device) {
        "1bit"
    } else {
        "none"
    })) {
        run_threads(2, |worker| {
            let clipped =
                SgdConfig::new().with_gradient_clipping(Some(GradientClippingConfig::Value(0.25)));
            let (mut optim, mut model) = (
                config.init(clipped.init(), &worker)?,
                Bag::new(&[40], device),
            );
            if setting(&config, "method") == "onebit-adam" {
                let failed = optim.reduce(&model, model.random_gradients(0, 0));
                assert_mentions(failed.unwrap_err(), &["with_clip_norm"]);
                return Ok(());
            }
            for rate in [0.4, 0.2, 0.1, 0.1] {
                let gradients = model.gradients(&[Some(vec![5.0 + worker.rank() as f32; 40])]);
                model = optim.step(rate, model, gradients)?;
            }
            assert_close(
                &optim.flush(0.0, model)?.weights()[0],
                &[1.0 - 0.25 * 0.8; 40],
                1e-5,
            );
            Ok(())
        })
        .unwrap();
    }
}

#[test]
#[cfg(feature = "flex")]
fn bf16_parameters_learn_and_stay_identical() {
    for config in every_method(&small_config("1bit")) {
        let results = run_threads(3, |worker| {
            let (mut optim, mut model) = (
                adam(&config, &worker),
                Bag::of_type(&[64], DType::BF16, &Device::flex()),
            );
            let targets = |seed| {
                tensor(&random::<f32>(64, seed), [64], &Device::flex().autodiff()).cast(DType::BF16)
            };
            let loss = |model: &Bag, noise| {
                (model.tensors[0].val() - targets(0) - targets(noise) * 0.05)
                    .square()
                    .mean()
            };
            let before: f32 = loss(&model, 0).into_scalar();
            for step in 0..60 {
                let gradients = GradientsParams::from_grads(
                    loss(&model, (3 * step + worker.rank()) as u64).backward(),
                    &model,
                );
                model = optim.step(0.1 * (1.0 - step as f64 / 60.0), model, gradients)?;
            }
            assert_eq!(model.tensors[0].dtype(), DType::BF16);
            assert!(loss(&model, 0).into_scalar::<f32>() < before / 20.0);
            if setting(&config, "method") == "outer" {
                model = optim.flush(0.0, model)?;
            }
            Ok(model.weights())
        });
        assert_alike(&results.unwrap());
    }
}
