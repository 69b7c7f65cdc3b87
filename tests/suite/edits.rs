//! Weights that the user loads, rescales or prunes between steps stay so, under every method.

use burn::prelude::*;
use burn_compress::{CompressedOptimizer, CompressedOptimizerConfig, Method, Worker, run_threads};

use crate::support::{MatrixBag, assert_alike, assert_close, random, sgd, small_config, tensor};

on_every_backend!(loaded_weights_stay_in_any_step_of_a_round);

const SHAPES: [[usize; 2]; 3] = [[12, 20], [20, 9], [1, 3]];

fn with_local_steps(codec: &str) -> [CompressedOptimizerConfig; 2] {
    let base = small_config(codec)
        .with_local_steps(4)
        .with_outer_momentum(0.5);
    [
        base.clone().with_method(Method::Outer),
        base.with_method(Method::Updates),
    ]
}

fn train(
    optim: &mut CompressedOptimizer,
    mut model: MatrixBag,
    worker: &Worker,
    steps: std::ops::Range<usize>,
) -> MatrixBag {
    for step in steps {
        let gradients = model.random_gradients(worker.rank(), step);
        model = optim.step(0.1, model, gradients).unwrap();
    }
    model
}

fn edited(mut model: MatrixBag, edit: impl Fn(Tensor<2>) -> Tensor<2>) -> MatrixBag {
    for param in &mut model.tensors {
        *param = param.clone().map(|old| edit(old).detach().require_grad());
    }
    model
}

/// Far smaller than the old weights, so that their difference would round them away.
fn loaded(old: Tensor<2>) -> Tensor<2> {
    tensor(
        &random::<f32>(old.shape().num_elements(), 77),
        old.dims(),
        &old.device(),
    ) * 1e-9
}

fn loaded_weights_stay_in_any_step_of_a_round(device: &Device) {
    for config in with_local_steps("4bit") {
        for (steps, editors) in [(1, 0..3), (5, 0..3), (6, 0..1), (7, 2..3)] {
            run_threads(3, |worker| {
                let mut optim = sgd(&config, &worker);
                let mut model = train(
                    &mut optim,
                    MatrixBag::new(&SHAPES, device),
                    &worker,
                    0..steps,
                );
                if editors.contains(&worker.rank()) {
                    model = edited(model, loaded);
                }
                let expected = edited(MatrixBag::new(&SHAPES, device), loaded)
                    .weights()
                    .concat();
                assert_close(
                    &optim.flush(0.1, model)?.weights().concat(),
                    &expected,
                    1e-15,
                );
                Ok(())
            })
            .unwrap();
        }
    }
}

#[test]
#[cfg(feature = "flex")]
fn pruned_weights_stay_zero_while_training_goes_on_and_across_a_resume() {
    let gradients = small_config("1bit");
    let others = [
        gradients.clone(),
        gradients.clone().with_delay(true),
        gradients
            .with_method(Method::Updates)
            .with_outer_momentum(0.5),
    ];
    let keep = |len: usize| Vec::from_iter((0..len).map(|at| (at % 2) as f32));
    for config in with_local_steps("1bit").into_iter().chain(others) {
        for (pruned_at, resumes) in (4..8).flat_map(|at| [(at, false), (at, true)]) {
            let (config, folder) = (
                config.clone().with_keep_zeros(true),
                tempfile::tempdir().unwrap(),
            );
            let results = run_threads(3, |worker| {
                let mut optim = sgd(&config, &worker);
                let model = train(
                    &mut optim,
                    MatrixBag::new(&SHAPES, &Device::flex()),
                    &worker,
                    0..pruned_at,
                );
                let mut model = edited(model, |old| {
                    tensor(&keep(old.shape().num_elements()), old.dims(), &old.device()) * old
                });
                if resumes {
                    optim.save_checkpoint(&folder, &model, &())?;
                    optim = sgd(&config, &worker);
                    (model, _) = optim.load_checkpoint::<_, ()>(
                        &folder,
                        MatrixBag::new(&SHAPES, &Device::flex()),
                    )?;
                }
                let before = model.weights();
                for step in pruned_at..17 {
                    let mut gradients = model.random_values::<f32>(worker.rank(), step);
                    gradients
                        .iter_mut()
                        .flatten()
                        .for_each(|all| all.iter_mut().step_by(2).for_each(|one| *one = 0.0));
                    let gradients = model.gradients(&gradients);
                    model = optim.step(0.1, model, gradients)?;
                }
                let weights = optim.flush(0.1, model)?.weights();
                for (before, after) in before.iter().zip(&weights) {
                    assert!(
                        after.iter().step_by(2).all(|&weight| weight == 0.0),
                        "at {pruned_at}, {config:?}"
                    );
                    assert_ne!(before[1], after[1]);
                }
                Ok(weights)
            });
            assert_alike(&results.unwrap());
        }
    }
}

/// Without a codec or momentum, training is linear, so the edits of one device are the reference.
#[test]
#[cfg(feature = "flex")]
fn rescaled_weights_keep_every_ranks_steps() {
    let run = |config: &CompressedOptimizerConfig, every: usize| {
        let results = run_threads(3, |worker| {
            let (mut optim, mut model) = (
                sgd(config, &worker),
                MatrixBag::new(&SHAPES, &Device::flex()),
            );
            for step in 0..14 {
                model = train(&mut optim, model, &worker, step..step + 1);
                if step % every == 0 {
                    model = edited(model, |old| old * 0.75);
                }
            }
            Ok(optim.flush(0.1, model)?.weights().concat())
        });
        results.unwrap().remove(0)
    };
    for config in with_local_steps("none") {
        for every in [1, 3, 5] {
            assert_close(
                &run(&config.clone().with_outer_momentum(0.0), every),
                &run(&small_config("none"), every),
                1e-5,
            );
        }
    }
}

#[test]
#[cfg(feature = "flex")]
fn new_tensors_with_the_old_values_change_no_bit_and_no_byte() {
    for config in with_local_steps("1bit") {
        let run = |copies: bool| {
            run_threads(2, |worker| {
                let (mut optim, mut model) = (
                    sgd(&config, &worker),
                    MatrixBag::new(&SHAPES, &Device::flex()),
                );
                for step in 0..9 {
                    model = train(&mut optim, model, &worker, step..step + 1);
                    if copies {
                        model = edited(model, |old| old.clamp(-100.0, 100.0));
                    }
                }
                Ok((
                    optim.flush(0.1, model)?.weights(),
                    optim.stats().dense_bytes - optim.stats().bytes_sent,
                ))
            })
        };
        assert_eq!(run(true).unwrap(), run(false).unwrap());
    }
}

/// Steps of zeros follow the load, and would deliver any residual, delayed mean or outer momentum.
#[test]
#[cfg(feature = "flex")]
fn a_rollback_after_a_huge_batch_stays_with_or_without_a_flush_or_a_broadcast() {
    let gradients = small_config("4bit");
    for config in with_local_steps("signs")
        .into_iter()
        .chain([gradients.clone().with_delay(true), gradients])
    {
        for (flushes, broadcasts) in [(false, false), (true, false), (true, true)] {
            run_threads(2, |worker| {
                let mut optim = sgd(&config, &worker);
                let mut model = train(
                    &mut optim,
                    MatrixBag::new(&SHAPES, &Device::flex()),
                    &worker,
                    0..3,
                );
                let sized = |model: &MatrixBag, size: f32| {
                    let mut all = model.random_values::<f32>(worker.rank(), 9);
                    all.iter_mut()
                        .flatten()
                        .flatten()
                        .for_each(|value| *value *= size);
                    model.gradients(&all)
                };
                let huge = sized(&model, 1e4);
                model = optim.step(0.1, model, huge)?;
                if flushes {
                    model = optim.flush(0.1, model)?;
                }
                if worker.rank() == 0 || !broadcasts {
                    model = edited(model, |old| loaded(old) * 1e9);
                }
                if broadcasts {
                    model = optim.broadcast(model)?;
                }
                let expected = model.weights().concat();
                for _ in 0..9 {
                    let zeros = sized(&model, 0.0);
                    model = optim.step(0.1, model, zeros)?;
                }
                assert_close(
                    &optim.flush(0.1, model)?.weights().concat(),
                    &expected,
                    1e-6,
                );
                Ok(())
            })
            .unwrap();
        }
    }
}

/// The fixture is from the save below. Rank 1 has nine in ten samples, and a mean is yet to land.
#[test]
#[cfg(feature = "flex")]
fn an_edit_keeps_the_samples_of_an_exchange_under_way() {
    let config = small_config("none")
        .with_method(Method::Outer)
        .with_local_steps(2)
        .with_overlap_steps(1)
        .with_outer_momentum(0.0);
    let (device, folder) = (Device::flex(), tempfile::tempdir().unwrap());
    let assert_tripled = |optim: &mut CompressedOptimizer, model| {
        let model = optim.flush(0.1, edited(model, |old| old * 3.0)).unwrap();
        assert_close(&model.weights().concat(), &[-3.0; 423], 1e-5);
    };
    for saves in [false, true] {
        run_threads(2, |worker| {
            let (mut optim, mut model) = (sgd(&config, &worker), MatrixBag::new(&SHAPES, &device));
            let (gradient, samples) = [(1.0f32, 1), (11.0, 9)][worker.rank()];
            for _ in 0..2 {
                let own = SHAPES.map(|[rows, columns]| Some(vec![gradient; rows * columns]));
                let gradients = model.gradients(&own);
                model = optim.step_weighted(0.1, model, gradients, samples)?;
            }
            if saves {
                optim.save_checkpoint(folder.path(), &model, &())?;
            }
            assert_tripled(&mut optim, model);
            Ok(())
        })
        .unwrap();
    }
    for folder in [folder.path(), &crate::support::fixture("drift_v3")] {
        for ranks in 1..=3 {
            run_threads(ranks, |worker| {
                let mut optim = sgd(&config, &worker);
                let (model, _) =
                    optim.load_checkpoint::<_, ()>(folder, MatrixBag::new(&SHAPES, &device))?;
                assert_tripled(&mut optim, model);
                Ok(())
            })
            .unwrap();
        }
    }
}

#[test]
#[cfg(feature = "flex")]
fn weights_that_one_rank_has_loaded_outlast_a_resume_on_other_ranks() {
    let device = Device::flex();
    for (config, steps) in with_local_steps("4bit")
        .into_iter()
        .flat_map(|config| [(config.clone(), 2), (config, 3)])
    {
        let folder = tempfile::tempdir().unwrap();
        run_threads(3, |worker| {
            let mut optim = sgd(&config, &worker);
            let mut model = train(
                &mut optim,
                MatrixBag::new(&SHAPES, &device),
                &worker,
                0..steps,
            );
            if worker.rank() == 1 {
                model = edited(model, |old| old.full_like(7.0));
            }
            Ok(optim.save_checkpoint(folder.path(), &model, &())?)
        })
        .unwrap();
        for ranks in [1, 2, 4] {
            run_threads(ranks, |worker| {
                let mut optim = sgd(&config, &worker);
                let (model, _) = optim
                    .load_checkpoint::<_, ()>(folder.path(), MatrixBag::new(&SHAPES, &device))?;
                assert_close(
                    &optim.flush(0.1, model)?.weights().concat(),
                    &[7.0; 423],
                    1e-5,
                );
                Ok(())
            })
            .unwrap();
        }
    }
}

#[test]
#[cfg(feature = "flex")]
fn an_added_layer_costs_the_others_no_residual() {
    let run = |grows: bool| {
        run_threads(3, |worker| {
            let mut optim = sgd(&small_config("scaled4"), &worker);
            let mut model = train(
                &mut optim,
                MatrixBag::new(&SHAPES, &Device::flex()),
                &worker,
                0..3,
            );
            if grows {
                model
                    .tensors
                    .extend(MatrixBag::new(&[[30, 8]], &Device::flex()).tensors);
                let refused = optim.step(1.0, model, Default::default()).unwrap_err();
                crate::support::assert_mentions(refused.error(), &["load_residuals"]);
                model = refused.into_model();
                optim.load_residuals(&model, &optim.residuals()?)?;
            }
            // Steps with no gradient bring out what the residuals hold.
            for _ in 0..8 {
                let mut values = model.random_values::<f32>(0, 0);
                values
                    .iter_mut()
                    .flatten()
                    .for_each(|values| values.fill(0.0));
                let gradients = model.gradients(&values);
                model = optim.step(1.0, model, gradients)?;
            }
            Ok(model.weights()[..SHAPES.len()].concat())
        })
    };
    assert_close(&run(true).unwrap()[0], &run(false).unwrap()[0], 1e-5);
}
