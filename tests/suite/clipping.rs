//! Clipping by global norm, and a bad batch that must not live on in the residuals.

use burn::grad_clipping::{GradientClipping, GradientClippingConfig};
use burn::module::ParamGroup;
use burn::optim::{AdamConfig, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn_compress::{CompressedOptimizerConfig, Method, run_threads};

use crate::support::{
    Bag, MatrixBag, assert_alike, assert_close, every_method, random, setting, sgd, small_config,
};

on_every_backend!(the_mean_is_clipped_by_its_global_norm);

fn the_mean_is_clipped_by_its_global_norm(device: &Device) {
    for delay in [false, true] {
        let results = run_threads(2, |worker| {
            let config = small_config("none").with_clip_norm(1.0).with_delay(delay);
            let (mut optim, mut model) = (sgd(&config, &worker), Bag::new(&[1, 1, 1], device));
            // The mean is (3, 4) times the size. The last size's square overflows.
            for size in [0.1f32, 2.0, 1e25] {
                let own = [[2.0, 8.0], [4.0, 0.0]][worker.rank()].map(|one| Some(vec![one * size]));
                let gradients = model.gradients(&own);
                model = optim.step(0.1, model, gradients)?;
                model = optim.flush(0.1, model)?;
                assert_close(
                    &[optim.stats().gradient_norm.unwrap() / f64::from(size)],
                    &[5.0],
                    1e-4,
                );
            }
            Ok(model.weights().concat())
        })
        .unwrap();
        assert_alike(&results);
        assert_close(&results[0], &[1.0 - 0.15, 1.0 - 0.2, 1.0], 1e-5);
    }
}

#[test]
#[cfg(feature = "flex")]
fn every_method_clips_and_reports_the_norm_from_before() {
    let base = small_config("8bit").with_clip_norm(2.0);
    let momentum = base.clone().with_local_momentum(0.5);
    for config in every_method(&base).into_iter().chain([momentum]) {
        run_threads(2, |worker| {
            let (mut optim, model) = (sgd(&config, &worker), Bag::new(&[32, 32], &Device::flex()));
            let gradients = model.gradients(&vec![Some(vec![100.0f32; 32]); 2]);
            let model = optim.step(1.0, model, gradients)?;
            assert_close(&[optim.stats().gradient_norm.unwrap()], &[800.0], 0.1);
            // Adam's first step is the rate itself.
            let moved = if setting(&config, "method") == "onebit-adam" {
                1.0
            } else {
                0.25
            };
            assert_close(
                &optim.flush(1.0, model)?.weights().concat(),
                &[1.0 - moved; 64],
                1e-3,
            );
            Ok(())
        })
        .unwrap();
    }
}

/// The mean squared distance from the optimum, over the steps after one in which `bad` ranks have a
/// gradient that is 10,000 times too large.
#[cfg(feature = "flex")]
fn loss_after_a_bad_batch(
    config: &CompressedOptimizerConfig,
    (inner, by_hand): (&ModuleOptimizer, Option<&GradientClipping>),
    bad: usize,
) -> f32 {
    const LEN: usize = 512;
    const STEPS: usize = 160;
    // Every run has the same noise, and drawing it takes longer than a run.
    static NOISE: std::sync::LazyLock<Vec<Vec<f32>>> = std::sync::LazyLock::new(|| {
        (0..8 * STEPS as u64)
            .map(|seed| random(LEN, seed))
            .collect()
    });
    let losses = run_threads(4, |worker| {
        let mut optim = config.init(inner.clone(), &worker)?;
        let (mut model, mut sum) = (Bag::new(&[LEN], &Device::flex()), 0.0);
        for step in 0..STEPS {
            let noise = &NOISE[8 * step + 2 * worker.rank()..];
            let factor = if step == 100 && worker.rank() < bad {
                1e4
            } else {
                1.0
            };
            let weights = model.weights().remove(0);
            let gradient = (0..LEN).map(|at| factor * (weights[at] + noise[0][at] - noise[1][at]));
            let gradients = model.gradients(&[Some(gradient.collect())]);
            if let Some(clipping) = by_hand {
                let (mut means, id) = (
                    optim.reduce(&model, gradients)?.unwrap(),
                    model.tensors[0].id,
                );
                let clipped = clipping.clip_gradient(means.remove::<1>(id).unwrap());
                means.register(id, clipped);
                model = optim.inner_mut().step(0.05, model, means);
            } else {
                model = optim.step(0.05, model, gradients)?;
            }
            if step >= 110 {
                sum += weights.iter().map(|weight| weight * weight).sum::<f32>();
            }
        }
        Ok(sum)
    });
    losses.unwrap()[0]
}

#[test]
#[cfg(feature = "flex")]
fn a_bad_batch_does_no_more_harm_than_without_compression() {
    // A sound mean has a norm of about 10, and no value over 2.
    let (by_norm, by_value) = (
        GradientClippingConfig::Norm(15.0),
        GradientClippingConfig::Value(1.0),
    );
    let adam = |clipping| AdamConfig::new().with_grad_clipping(clipping).init();
    let sgd = |clipping| SgdConfig::new().with_gradient_clipping(clipping).init();
    let (group, clipping) = (ParamGroup::from_path("tensors.0"), by_norm.init());
    let grouped = sgd(None).with_group(group, AdamConfig::new().build(), Some(clipping.clone()));
    for (name, inner, limit) in [
        ("a second group", grouped, None),
        ("by hand", sgd(None), None),
        ("Adam by norm", adam(Some(by_norm.clone())), None),
        ("SGD by norm", sgd(Some(by_norm.clone())), None),
        ("SGD by value", sgd(Some(by_value)), None),
        ("global", sgd(None), Some(15.0)),
    ] {
        for codec in ["1bit", "topk:0.1", "topk:0.03"] {
            let config = limit.into_iter().fold(
                small_config(codec),
                CompressedOptimizerConfig::with_clip_norm,
            );
            let [sound, one_bad, all_bad] = [0, 1, 4].map(|bad| {
                loss_after_a_bad_batch(
                    &config,
                    (&inner, (name == "by hand").then_some(&clipping)),
                    bad,
                )
            });
            assert!(
                one_bad.max(all_bad) < 1.2 * sound,
                "{name}, {codec}: {sound}, {one_bad}, {all_bad}"
            );
        }
    }
}

#[test]
#[cfg(feature = "flex")]
fn a_group_that_does_not_clip_keeps_its_large_gradients() {
    run_threads(2, |worker| {
        let clipped =
            SgdConfig::new().with_gradient_clipping(Some(GradientClippingConfig::Norm(4.0)));
        let inner = clipped.init().with_group(
            ParamGroup::from_path("tensors.1"),
            SgdConfig::new().build(),
            None,
        );
        let mut optim = small_config("8bit").init(inner, &worker)?;
        let model = Bag::new(&[16, 16], &Device::flex());
        let gradients = model.gradients(&vec![Some(vec![50.0f32; 16]); 2]);
        let weights = optim.step(1.0, model, gradients)?.weights();
        assert_close(&weights.concat(), &[[0.0; 16], [-49.0; 16]].concat(), 1e-3);
        Ok(())
    })
    .unwrap();
}

#[test]
#[cfg(feature = "flex")]
fn clipping_gives_the_same_bits_with_overlap() {
    run_threads(2, |worker| {
        let train = |overlaps: bool| -> burn_compress::Result<_> {
            let mut optim = sgd(&small_config("1bit").with_clip_norm(10.0), &worker);
            let mut model = Bag::new(&[40], &Device::flex());
            for step in 0..8 {
                let size = if (step, worker.rank()) == (3, 1) {
                    1e3
                } else {
                    1.0
                };
                let input =
                    crate::support::tensor(&random::<f32>(40, step), [40], &model.devices()[0]);
                let loss = (model.tensors[0].val() * input * size).sum();
                let gradients = match overlaps {
                    true => optim.backward(loss, &model)?,
                    false => burn::optim::GradientsParams::from_grads(loss.backward(), &model),
                };
                model = optim.step(0.1, model, gradients)?;
            }
            Ok((model.weights(), optim.stats().overlapped_steps))
        };
        let (plain, overlapped) = (train(false)?, train(true)?);
        assert!(
            plain.0 == overlapped.0 && overlapped.1 >= 4,
            "{}",
            overlapped.1
        );
        Ok(())
    })
    .unwrap();
}

/// Each rank's gradient is many times the limit of 1, and their mean is half of it.
#[cfg(feature = "flex")]
fn moved_by_opposed_ranks(config: &CompressedOptimizerConfig, inner: ModuleOptimizer) -> Vec<f32> {
    let centred = |seed| {
        Vec::from_iter(
            random::<f32>(960, seed)
                .iter()
                .zip(random::<f32>(960, seed + 9))
                .map(|(a, b)| a - b),
        )
    };
    let (common, first, second) = (centred(1), centred(2), centred(3));
    let unit = 0.5 / common.iter().map(|value| value * value).sum::<f32>().sqrt();
    let results = run_threads(3, |worker| {
        let (mut optim, mut model) = (
            config.init(inner.clone(), &worker)?,
            MatrixBag::new(&[[24, 40]], &Device::flex()),
        );
        let [a, b] = [[8.0, 0.0], [0.0, 8.0], [-8.0, -8.0]][worker.rank()];
        let own =
            Vec::from_iter((0..960).map(|at| unit * (common[at] + a * first[at] + b * second[at])));
        for _ in 0..200 {
            let gradients = model.gradients(&[Some(own.clone())]);
            model = optim.step(0.01, model, gradients)?;
        }
        Ok(optim.flush(0.01, model)?.weights().concat())
    });
    results.unwrap().remove(0)
}

#[test]
#[cfg(feature = "flex")]
fn a_limit_that_the_mean_does_not_reach_changes_no_bit() {
    let sgd = || SgdConfig::new().init();
    let adam = small_config("1bit")
        .with_method(Method::OneBitAdam)
        .with_dense_warmup(5);
    let others = [
        small_config("1bit").with_delay(true),
        small_config("4bit").with_local_momentum(0.5),
        adam,
    ];
    for config in ["4bit", "signs", "topk:0.1", "lowrank:1"]
        .map(small_config)
        .into_iter()
        .chain(others)
    {
        let free = moved_by_opposed_ranks(&config, sgd());
        assert!(
            free == moved_by_opposed_ranks(&config.clone().with_clip_norm(1.0), sgd()),
            "{config:?}"
        );
    }
}

/// Burn clips what it is given, so a codec's error over the limit must wait for later steps.
#[test]
#[cfg(feature = "flex")]
fn an_inner_limit_that_the_mean_does_not_reach_loses_nothing() {
    let clipped = || {
        SgdConfig::new().init().with_group(
            ParamGroup::from_path("tensors.0"),
            SgdConfig::new().build(),
            Some(GradientClipping::Norm(1.0)),
        )
    };
    let dense = moved_by_opposed_ranks(&small_config("none"), clipped());
    for codec in ["4bit", "1bit", "signs", "topk:0.1"] {
        let weights = moved_by_opposed_ranks(&small_config(codec), clipped());
        let along: f32 = weights
            .iter()
            .zip(&dense)
            .map(|(own, dense)| (own - 1.0) * (dense - 1.0))
            .sum();
        assert!((along - 1.0).abs() < 0.07, "{codec}: {along}");
    }
}

#[test]
#[cfg(feature = "flex")]
fn steps_that_are_all_clipped_overlap_move_by_the_limit_and_resume() {
    let by_norm = SgdConfig::new().with_gradient_clipping(Some(GradientClippingConfig::Norm(0.5)));
    for (config, inner) in [
        (small_config("8bit").with_clip_norm(0.5), SgdConfig::new()),
        (small_config("8bit"), by_norm),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let train = |overlaps: bool, folder: &std::path::Path, steps: u64| {
            let results = run_threads(2, |worker| {
                let mut optim = config.init(inner.init(), &worker)?;
                let (mut model, done) =
                    optim.load_checkpoint(folder, Bag::new(&[400], &Device::flex()))?;
                for step in done.unwrap_or(0)..steps {
                    let input = random::<f32>(400, 2 * step + worker.rank() as u64);
                    let input = crate::support::tensor(&input, [400], &model.devices()[0]);
                    let loss =
                        (model.tensors[0].val() * input * [10.0, 25.0, 15.0][step as usize % 3])
                            .sum();
                    let gradients = match overlaps {
                        true => optim.backward(loss, &model)?,
                        false => burn::optim::GradientsParams::from_grads(loss.backward(), &model),
                    };
                    let before = model.weights().concat();
                    model = optim.step(1.0, model, gradients)?;
                    let moved = before
                        .iter()
                        .zip(model.weights().concat())
                        .map(|(a, b)| (a - b) * (a - b))
                        .sum::<f32>();
                    assert_close(&[moved.sqrt()], &[0.5], 1e-3);
                }
                if done.is_none() {
                    optim.save_checkpoint(folder, &model, &steps)?;
                }
                Ok((model.weights(), optim.stats().overlapped_steps))
            });
            results.unwrap().remove(0)
        };
        let (weights, overlapped) = train(true, tempfile::tempdir().unwrap().path(), 10);
        assert_eq!(overlapped, 9);
        train(false, folder.path(), 4);
        assert!(train(false, folder.path(), 10).0 == weights);
        let stored = crate::support::fixture("clipping_v1");
        if setting(&config, "clip_norm") == 0.5 {
            assert!(train(false, &stored, 10).0 == weights);
        }
    }
}

/// The distance from the weights that no compression gives, as a part of how far those have moved.
#[cfg(feature = "flex")]
fn gap_under_a_value_limit(codec: &str, own: impl Fn(usize, u64) -> Vec<f32> + Sync) -> (f32, f64) {
    let train = |codec: &str| {
        let results = run_threads(2, |worker| {
            let inner =
                SgdConfig::new().with_gradient_clipping(Some(GradientClippingConfig::Value(1.0)));
            let mut optim = small_config(codec).init(inner.init(), &worker)?;
            let mut model = MatrixBag::new(&[[24, 40]], &Device::flex());
            for step in 0..200 {
                let gradients = model.gradients(&[Some(own(worker.rank(), step))]);
                model = optim.step(0.01, model, gradients)?;
            }
            Ok((model.weights().concat(), optim.stats().compression_ratio()))
        });
        results.unwrap().remove(0)
    };
    let ((dense, _), (weights, ratio)) = (train("none"), train(codec));
    let pairs = weights.iter().zip(&dense);
    let gap: f32 = pairs.map(|(own, dense)| (own - dense).powi(2)).sum();
    let moved: f32 = dense.iter().map(|dense| (dense - 1.0).powi(2)).sum();
    ((gap / moved).sqrt(), ratio)
}

#[test]
#[cfg(feature = "flex")]
fn a_limit_on_each_value_clips_the_true_mean() {
    let (mean, other) = (random::<f32>(960, 1), random::<f32>(960, 2));
    let most = mean.iter().fold(0.0f32, |most, one| most.max(one.abs()));
    let mean = Vec::from_iter(mean.iter().map(|one| 0.95 * one / most));
    for codec in ["4bit", "1bit", "signs", "topk:0.1"] {
        let opposed = |rank: usize, _| {
            let sign = [20.0, -20.0][rank];
            Vec::from_iter(mean.iter().zip(&other).map(|(a, b)| a + sign * b))
        };
        let (gap, _) = gap_under_a_value_limit(codec, opposed);
        assert!(gap < 1e-4, "{codec}, opposed ranks: {gap}");

        // No rank reaches the limit, but what the codec gives does.
        let (gap, ratio) = gap_under_a_value_limit(codec, |_, _| mean.clone());
        assert!(gap < 0.15 && ratio > 3.0, "{codec}: {gap}, {ratio}");

        // A lone spike is cut off, and does not arrive bit by bit.
        let spiked = |_, step: u64| {
            let mut own = Vec::from_iter(mean.iter().map(|one| one / 8.0));
            own[7] += if step % 50 == 9 { 25.0 } else { 0.0 };
            own
        };
        let (gap, ratio) = gap_under_a_value_limit(codec, spiked);
        assert!(gap < 0.15 && ratio > 3.0, "{codec}, spikes: {gap}, {ratio}");
    }
}

#[test]
#[cfg(feature = "flex")]
fn a_limit_on_values_is_seen_when_it_changes_and_costs_no_bytes_behind_one_on_the_norm() {
    let limited = |limit| {
        let (group, clipping) = (
            ParamGroup::from_path("tensors.0"),
            GradientClipping::Value(limit),
        );
        SgdConfig::new()
            .init()
            .with_group(group, SgdConfig::new().build(), Some(clipping))
    };
    run_threads(2, |worker| {
        let fresh = || MatrixBag::new(&[[64, 64]], &Device::flex());
        let (mut optim, mut model) = (small_config("signs").init(limited(1e3), &worker)?, fresh());
        for (step, size) in [0.0, 100.0, 0.0, 0.0].into_iter().enumerate() {
            let gradients = model.gradients(&[Some(Vec::from_iter(
                random::<f32>(4096, 1).iter().map(|one| size * one),
            ))]);
            model = optim.step(1.0, model, gradients)?;
            if step == 0 {
                *optim.inner_mut() = limited(1.0);
            }
        }
        assert!(
            model.weights()[0]
                .iter()
                .all(|weight| (0.0..=2.0).contains(weight))
        );

        let (mut optim, model) = (
            small_config("signs")
                .with_clip_norm(0.5)
                .init(limited(1.0), &worker)?,
            fresh(),
        );
        let gradients = model.random_gradients(worker.rank(), 0);
        optim.step(1.0, model, gradients)?;
        assert!(optim.stats().compression_ratio() > 5.0);
        Ok(())
    })
    .unwrap();
}
