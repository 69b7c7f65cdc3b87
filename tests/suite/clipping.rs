//! Clipping by global norm, and a bad batch that must not live on in the residuals.

use burn::grad_clipping::GradientClippingConfig;
use burn::module::ParamGroup;
use burn::optim::{AdamConfig, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn_compress::{CompressedOptimizerConfig, run_threads};

use crate::support::{
    Bag, assert_alike, assert_close, every_method, random, setting, sgd, small_config,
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
    inner: &ModuleOptimizer,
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
            model = optim.step(0.05, model, gradients)?;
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
    for (name, inner, limit) in [
        ("Adam by norm", adam(Some(by_norm.clone())), None),
        ("SGD by norm", sgd(Some(by_norm)), None),
        ("SGD by value", sgd(Some(by_value)), None),
        ("global", sgd(None), Some(15.0)),
    ] {
        for codec in ["1bit", "topk:0.1"] {
            let config = limit.into_iter().fold(
                small_config(codec),
                CompressedOptimizerConfig::with_clip_norm,
            );
            let [sound, one_bad, all_bad] =
                [0, 1, 4].map(|bad| loss_after_a_bad_batch(&config, &inner, bad));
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
