//! A sharded optimizer against plain Burn, and its shares through saves, loads and losses.

use std::ops::Range;

use burn::grad_clipping::GradientClippingConfig;
use burn::module::ParamGroup;
use burn::optim::{
    AdafactorConfig, AdamConfig, AdamWConfig, LambConfig, ModuleOptimizer, MuonConfig,
};
use burn::prelude::*;
use burn_compress::{CompressedOptimizer, CompressedOptimizerConfig, run_threads};

use crate::support::{MatrixBag, assert_alike, assert_close, small_config};

on_every_backend!(
    any_optimizer_gives_the_weights_of_one_device,
    the_replicas_follow_the_exact_weights,
    a_slight_edit_in_every_step_keeps_the_gap_and_a_load_ends_it,
    a_residual_of_8_bits_loses_under_a_percent_of_itself
);

/// The first is cut among the ranks, and the last goes uncompressed.
const SHAPES: [[usize; 2]; 4] = [[700, 16], [24, 40], [130, 20], [2, 3]];
const RATE: f64 = 0.01;

fn sharded(codec: &str) -> CompressedOptimizerConfig {
    small_config(codec).with_sharding(true)
}

fn adam() -> ModuleOptimizer {
    AdamWConfig::new().with_weight_decay(0.1).init()
}

/// All ranks have the same gradients, so any number of them has the same mean.
fn train(optim: &mut CompressedOptimizer, mut model: MatrixBag, steps: Range<usize>) -> MatrixBag {
    for step in steps {
        let gradients = model.random_gradients(0, step);
        model = optim.step(RATE, model, gradients).unwrap();
    }
    model
}

fn one_device(
    mut inner: ModuleOptimizer,
    mut model: MatrixBag,
    steps: Range<usize>,
) -> (Vec<f32>, ModuleOptimizer, MatrixBag) {
    for step in steps {
        let gradients = model.random_gradients(0, step);
        model = inner.step(RATE, model, gradients);
    }
    (model.weights().concat(), inner, model)
}

fn any_optimizer_gives_the_weights_of_one_device(device: &Device) {
    let by_norm = AdamConfig::new().with_grad_clipping(Some(GradientClippingConfig::Norm(1.0)));
    let with_muon = adam().with_group(
        ParamGroup::from_path("tensors.2"),
        MuonConfig::new().build(),
        None,
    );
    for inner in [
        adam(),
        with_muon,
        LambConfig::new().init(),
        AdafactorConfig::new().init(),
        by_norm.init(),
    ] {
        let results = run_threads(3, |worker| {
            let mut optim = sharded("none").init(inner.clone(), &worker)?;
            let model = train(&mut optim, MatrixBag::new(&SHAPES, device), 0..3);
            Ok(optim.flush(RATE, model)?.weights().concat())
        });
        let results = results.unwrap();
        assert_alike(&results);
        assert_close(
            &results[0],
            &one_device(inner, MatrixBag::new(&SHAPES, device), 0..3).0,
            2e-5,
        );
    }
}

fn the_replicas_follow_the_exact_weights(device: &Device) {
    let (dense, ..) = one_device(adam(), MatrixBag::new(&SHAPES, device), 0..12);
    let results = run_threads(3, |worker| {
        let config = CompressedOptimizerConfig::default().with_sharding(true);
        let mut optim = config.init(adam(), &worker)?;
        let model = train(&mut optim, MatrixBag::new(&SHAPES, device), 0..12);
        let replica = model.weights().concat();
        Ok([replica, optim.flush(RATE, model)?.weights().concat()])
    });
    let results = results.unwrap();
    assert!(results.iter().all(|other| *other == results[0]));
    let moves = |weights: &[f32]| Vec::from_iter(weights.iter().map(|weight| weight - 1.0));
    let [replica, exact] = results[0]
        .each_ref()
        .map(|weights| crate::block_reference::distance(&moves(weights), &moves(&dense)));
    assert!(exact < replica && replica < 0.3, "{exact}, {replica}");
}

fn edit(model: &mut MatrixBag, index: usize, change: impl FnOnce(Tensor<2>) -> Tensor<2>) {
    model.tensors[index] = model.tensors[index].clone().map(|old| {
        let is_trained = old.is_require_grad();
        change(old).detach().set_require_grad(is_trained)
    });
}

fn a_slight_edit_in_every_step_keeps_the_gap_and_a_load_ends_it(device: &Device) {
    let (fresh, steps) = (|| MatrixBag::new(&[[64, 48]], device), 0..20);
    let mean_gap = |change: fn(Tensor<2>) -> Tensor<2>| {
        let (mut inner, mut plain) = (adam(), fresh());
        for step in steps.clone() {
            (_, inner, plain) = one_device(inner, plain, step..step + 1);
            edit(&mut plain, 0, change);
        }
        let expected = plain.weights().concat();
        run_threads(2, |worker| {
            let (mut optim, mut model) = (sharded("8bit").init(adam(), &worker)?, fresh());
            for step in steps.clone() {
                model = train(&mut optim, model, step..step + 1);
                edit(&mut model, 0, change);
            }
            let model = optim.flush(RATE, model)?;
            let (best, weights) = (model.tensors[0].val(), model.weights().concat());
            let gaps = weights
                .iter()
                .zip(&expected)
                .map(|(own, plain)| (own - plain).abs());
            let mean_gap = gaps.sum::<f32>() / weights.len() as f32;

            let mut model = train(&mut optim, model, 20..21);
            edit(&mut model, 0, |_| best);
            assert!(optim.flush(RATE, model)?.weights().concat() == weights);
            Ok(mean_gap)
        })
        .unwrap()[0]
    };
    let unedited = mean_gap(|old| old);
    for edited in [mean_gap(|old| old * 0.9999), mean_gap(|old| old + 1e-4)] {
        assert!(edited < 1.1 * unedited, "{edited} against {unedited}");
    }
}

fn a_residual_of_8_bits_loses_under_a_percent_of_itself(device: &Device) {
    // The first residual is about a quarter of the gradient at 3 bits, and half of it with signs.
    for (codec, steps, most) in [("scaled3", 6, 2.5e-3), ("signs", 40, 1e-2)] {
        let lost = lost_of_one_gradient(codec, steps, device);
        assert!((1e-4..most).contains(&lost), "{codec}: {lost}");
    }
}

fn lost_of_one_gradient(codec: &str, steps: usize, device: &Device) -> f64 {
    let results = run_threads(2, |worker| {
        let mut optim = crate::support::sgd(&sharded(codec), &worker);
        let mut model = MatrixBag::new(&[[200, 40], [130, 33]], device);
        let gradient = model.random_values::<f32>(0, 0);
        for step in 0..steps {
            let own = |one: &Option<Vec<f32>>| {
                Some(Vec::from_iter(
                    one.as_ref()?.iter().map(|one| one * f32::from(step == 0)),
                ))
            };
            let gradients = model.gradients(&Vec::from_iter(gradient.iter().map(own)));
            model = optim.step(1.0, model, gradients)?;
        }
        let moves = optim
            .flush(1.0, model)?
            .weights()
            .concat()
            .into_iter()
            .map(|weight| 1.0 - weight);
        Ok(crate::block_reference::distance(
            &Vec::from_iter(moves),
            &Vec::from_iter(gradient.into_iter().flatten().flatten()),
        ))
    });
    results.unwrap()[0]
}

#[cfg(feature = "flex")]
mod on_a_cpu {
    use std::path::Path;

    use burn::optim::SgdConfig;
    use burn_compress::{Compression, Method, Worker};
    use tempfile::TempDir;

    use super::*;
    use crate::block_reference::assert_within;
    use crate::support::{assert_mentions, fixture};

    fn fresh() -> MatrixBag {
        MatrixBag::new(&SHAPES, &Device::flex())
    }

    fn resume(
        config: &CompressedOptimizerConfig,
        folder: &Path,
        worker: &Worker,
    ) -> (CompressedOptimizer, MatrixBag) {
        let mut optim = config.init(adam(), worker).unwrap();
        let (model, _) = optim.load_checkpoint::<_, ()>(folder, fresh()).unwrap();
        (optim, model)
    }

    #[test]
    fn a_huge_table_and_a_wide_head_leave_the_owners_even_at_the_promised_ratios() {
        for (config, ratio) in [
            (CompressedOptimizerConfig::default(), 14.0),
            (Compression::signs().into(), 25.0),
        ] {
            let results = run_threads(4, |worker| {
                let mut optim = config.clone().with_sharding(true).init(adam(), &worker)?;
                let model = MatrixBag::new(&[[2048, 256], [512, 509], [128, 256]], &Device::flex());
                let ones = [2048 * 256, 512 * 509, 128 * 256].map(|len| Some(vec![1.0f32; len]));
                let gradients = model.gradients(&ones);
                optim.step(RATE, model, gradients)?;
                Ok((
                    optim.inner().into_bytes()?.len(),
                    optim.stats().compression_ratio(),
                ))
            });
            let (sizes, ratios): (Vec<_>, Vec<_>) = results.unwrap().into_iter().unzip();
            let whole = 2 * 4 * (2176 * 256 + 512 * 509);
            assert!(sizes.iter().all(|&size| size < whole * 3 / 10), "{sizes:?}");
            assert!(ratios.iter().all(|&own| own > ratio), "{ratios:?}");
        }
    }

    #[test]
    fn a_thin_matrix_goes_to_its_owner_at_3_bits_in_place_of_signs() {
        let after_a_step = |codec, shape| {
            let results = run_threads(2, |worker| {
                let mut optim = sharded(codec).init(SgdConfig::new().init(), &worker)?;
                let model = train(&mut optim, MatrixBag::new(&[shape], &Device::flex()), 0..1);
                Ok(optim.flush(RATE, model)?.weights())
            });
            results.unwrap().remove(0)
        };
        for (shape, is_thin) in [([256, 31], true), ([256, 32], false)] {
            assert_eq!(
                after_a_step("signs", shape) == after_a_step("scaled3", shape),
                is_thin
            );
        }
    }

    #[test]
    fn checkpoints_move_between_any_ranks_and_to_and_from_plain_burn() {
        let (expected, ..) = one_device(adam(), fresh(), 0..8);
        let (folder, plain) = (TempDir::new().unwrap(), small_config("none"));
        let legs = [
            (3, true),
            (3, true),
            (2, true),
            (2, false),
            (5, true),
            (1, true),
            (4, true),
        ];
        for (step, (ranks, is_sharded)) in legs.into_iter().enumerate() {
            run_threads(ranks, |worker| {
                let (mut optim, model) = resume(
                    &plain.clone().with_sharding(is_sharded),
                    folder.path(),
                    &worker,
                );
                let model = train(&mut optim, model, step..step + 1);
                Ok(optim.save_checkpoint(folder.path(), &model, &())?)
            })
            .unwrap();
        }
        let lone = run_threads(1, |worker| {
            let (optim, model) = resume(&plain, folder.path(), &worker);
            Ok(one_device(optim.inner().clone(), model, 7..8).0)
        });
        assert_close(&lone.unwrap()[0], &expected, 2e-5);
    }

    #[test]
    fn a_save_holds_the_exact_weights_and_version_1_opens() {
        // The first has its residuals in floats, and the second in 8 bits.
        ["shares_v1", "packed_v1"]
            .into_iter()
            .for_each(is_like_a_new_save);
    }

    fn is_like_a_new_save(name: &str) {
        let (config, folder) = (sharded("scaled3"), TempDir::new().unwrap());
        let unbroken = run_threads(3, |worker| {
            let mut optim = config.init(adam(), &worker)?;
            let model = train(&mut optim, fresh(), 0..2);
            optim.save_checkpoint(folder.path(), &model, &())?;
            let model = optim.flush(RATE, model)?;
            Ok([model.weights(), train(&mut optim, model, 2..4).weights()])
        });
        let [exact, later] = &unbroken.unwrap()[0];
        let load = |folder: &Path, (ranks, is_sharded)| {
            let results = run_threads(ranks, |worker| {
                let (mut optim, model) =
                    resume(&config.clone().with_sharding(is_sharded), folder, &worker);
                let model = optim.flush(RATE, model)?;
                Ok([model.weights(), train(&mut optim, model, 2..4).weights()])
            });
            results.unwrap().remove(0)
        };
        assert!(load(folder.path(), (3, true))[1] == *later);
        let [stored, stored_later] = load(&fixture(name), (3, true));
        for ranks in [(1, true), (2, false), (2, true)] {
            assert!(load(folder.path(), ranks)[0] == *exact);
            assert!(load(&fixture(name), ranks)[0] == stored);
        }
        let moves = |weights: &[Vec<f32>]| {
            Vec::from_iter(weights.concat().iter().map(|weight| weight - 1.0))
        };
        assert_within(&moves(&stored), &moves(exact), 0.05);
        assert_within(&moves(&stored_later), &moves(later), 0.1);
    }

    #[test]
    fn an_optimizer_that_comes_with_state_is_cut_to_the_share() {
        let (expected, ..) = one_device(adam(), fresh(), 0..6);
        let folder = TempDir::new().unwrap();
        run_threads(3, |worker| {
            let (_, inner, model) = one_device(adam(), fresh(), 0..2);
            let mut optim = sharded("none").init(inner, &worker)?;
            optim.save_checkpoint(folder.path(), &model, &())?;
            let (mut resumed, saved) = resume(&sharded("none"), folder.path(), &worker);
            assert_close(
                &train(&mut resumed, saved, 2..6).weights().concat(),
                &expected,
                2e-5,
            );
            let model = train(&mut optim, model, 2..4);
            *optim.inner_mut() = adam().load_record(optim.inner().to_record());
            let model = train(&mut optim, model, 4..6);
            assert_close(&model.weights().concat(), &expected, 2e-5);

            *optim.inner_mut() = MuonConfig::new().init();
            let gradients = model.random_gradients(0, 0);
            let (error, model) = optim.step(RATE, model, gradients).unwrap_err().into_parts();
            assert_mentions(error, &["other shares", "flush"]);
            let model = optim.flush(RATE, model)?;
            let (expected, ..) = one_device(MuonConfig::new().init(), model.clone(), 0..1);
            assert_close(
                &train(&mut optim, model, 0..1).weights().concat(),
                &expected,
                2e-5,
            );
            Ok(())
        })
        .unwrap();
    }

    #[test]
    fn weights_that_are_loaded_into_a_frozen_tensor_after_a_resume_stay() {
        let (config, folder) = (sharded("none"), TempDir::new().unwrap());
        run_threads(2, |worker| {
            let mut optim = config.init(adam(), &worker)?;
            let model = train(&mut optim, fresh(), 0..2);
            optim.save_checkpoint(folder.path(), &model, &())?;
            let mut optim = config.init(adam(), &worker)?;
            let (mut model, _) = optim.load_checkpoint::<_, ()>(folder.path(), fresh().valid())?;
            (0..SHAPES.len()).for_each(|index| edit(&mut model, index, |old| old * 0.0 + 5.0));
            let weights = optim.flush(RATE, model)?.weights().concat();
            assert!(weights.iter().all(|&weight| weight == 5.0));
            Ok(())
        })
        .unwrap();
    }

    #[test]
    fn the_share_of_another_rank_or_model_is_refused() {
        let (config, shapes) = (sharded("none"), [[512, 64], [512, 64], [64, 64]]);
        let bag = || MatrixBag::new(&shapes, &Device::flex());
        for inner in [adam(), LambConfig::new().init()] {
            let shares = run_threads(2, |worker| {
                let mut optim = config.init(inner.clone(), &worker)?;
                let model = train(&mut optim, bag(), 0..2);
                let mut model = optim.flush(RATE, model)?;
                let share = optim.inner().into_bytes()?;
                let own = || inner.clone().from_bytes(share.clone()).unwrap();
                let again = train(&mut config.init(own(), &worker)?, model.clone(), 2..3);
                assert!(again.weights() == train(&mut optim, model.clone(), 2..3).weights());

                model.tensors.remove(0);
                let gradients = model.random_gradients(0, 2);
                let error = config
                    .init(own(), &worker)?
                    .step(RATE, model, gradients)
                    .unwrap_err();
                assert_mentions(error, &["only the share", "save_checkpoint"]);
                Ok(share)
            });
            let (first, folder) = (&shares.unwrap()[0], TempDir::new().unwrap());
            run_threads(2, |worker| {
                let mut optim = config.init(inner.clone().from_bytes(first.clone())?, &worker)?;
                let model = bag();
                let gradients = model.random_gradients(0, 2);
                let (error, model) = optim.step(RATE, model, gradients).unwrap_err().into_parts();
                assert_mentions(error, &["only the share"]);
                assert_mentions(
                    optim
                        .save_checkpoint(folder.path(), &model, &())
                        .unwrap_err(),
                    &["only the share"],
                );
                Ok(())
            })
            .unwrap();
        }
    }

    #[test]
    fn pruned_weights_are_exactly_zero_after_a_flush() {
        run_threads(2, |worker| {
            let mut optim = sharded("scaled3").init(SgdConfig::new().init(), &worker)?;
            let mut model = train(&mut optim, fresh(), 0..1);
            let prune = |old: Tensor<2>| old.slice_fill(burn::tensor::s![..;3, ..;2], 0.0);
            model.tensors[0] = model.tensors[0]
                .clone()
                .map(|old| prune(old).detach().require_grad());
            // What the codec had held back of the first gradient is meant for the old weights.
            for step in 1..4 {
                let mut gradients = model.random_gradients(worker.rank(), step);
                let id = model.tensors[0].id;
                let pruned = prune(gradients.remove(id).unwrap());
                gradients.register(id, pruned);
                model = optim.step(RATE, model, gradients)?;
            }
            let weights = optim.flush(RATE, model)?.weights().remove(0);
            let is_pruned =
                |index: usize| (index / 16).is_multiple_of(3) && index.is_multiple_of(2);
            assert_eq!(
                (0..weights.len()).find(|&index| (weights[index] == 0.0) != is_pruned(index)),
                None
            );
            Ok(())
        })
        .unwrap();
    }

    #[test]
    fn a_lost_share_falls_back_on_the_replicas_and_the_mean_state() {
        let (expected, ..) = one_device(adam(), fresh(), 0..12);
        let results = run_threads(4, |worker| {
            let mut optim = sharded("none").init(adam(), &worker)?;
            let model = train(&mut optim, fresh(), 0..8);
            if worker.rank() == 1 {
                return Ok(None);
            }
            let gradients = model.random_gradients(0, 8);
            let model = optim.step(RATE, model, gradients).unwrap_err().into_model();
            let (model, ()) = optim.recover(model, &())?;
            Ok(Some(train(&mut optim, model, 8..12).weights().concat()))
        });
        let weights = results.unwrap().into_iter().flatten().next().unwrap();
        let gaps = Vec::from_iter(
            weights
                .iter()
                .zip(expected)
                .map(|(own, expected)| (own - expected).abs()),
        );
        let kept = gaps.iter().filter(|&&gap| gap < 2e-5).count();
        assert!(
            kept > gaps.len() * 2 / 3 && gaps.iter().all(|&gap| gap < 4.0 * RATE as f32),
            "{kept}"
        );
    }

    #[test]
    fn weights_that_overflow_end_the_step_on_all_ranks_and_change_nothing() {
        run_threads(2, |worker| {
            let mut optim = sharded("scaled3").init(adam(), &worker)?;
            let model = train(&mut optim, fresh(), 0..1);
            let (before, gradients) = (model.weights(), model.random_gradients(0, 1));
            let (error, model) = optim.step(1e38, model, gradients).unwrap_err().into_parts();
            assert_mentions(error, &["tensors.", "lower the learning rate"]);
            assert!(model.weights() == before);
            let model = train(&mut optim, model, 1..2);
            assert_close(
                &optim.flush(RATE, model)?.weights().concat(),
                &before.concat(),
                3.0 * RATE,
            );
            Ok(())
        })
        .unwrap();
    }

    #[test]
    fn what_it_cannot_do_is_refused() {
        let base = sharded("scaled3");
        for (config, cause) in [
            (base.clone().with_delay(true), "backward"),
            (base.clone().with_keep_zeros(true), "keep_zeros"),
            (base.clone().with_local_momentum(0.5), "inner optimizer"),
            (base.clone().with_method(Method::Outer), "not outer"),
            (sharded("auto"), "name a codec"),
            (sharded("lowrank:2"), "low rank"),
        ] {
            let error = run_threads(1, |worker| {
                Ok(config.init(adam(), &worker).unwrap_err().to_string())
            });
            assert_mentions(&error.unwrap()[0], &["sharding", cause]);
        }
        run_threads(2, |worker| {
            let mut optim = base.init(adam(), &worker)?;
            let model = train(&mut optim, fresh(), 0..1);
            assert_mentions(
                optim
                    .reduce(&model, model.random_gradients(0, 0))
                    .unwrap_err(),
                &["use `step`"],
            );
            optim.reset_residuals();
            let other = MatrixBag::new(&SHAPES[1..], &Device::flex());
            let gradients = other.random_gradients(0, 0);
            assert_mentions(
                optim.step(RATE, other, gradients).unwrap_err(),
                &["new optimizer"],
            );
            Ok(())
        })
        .unwrap();
    }
}
