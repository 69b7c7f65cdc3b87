//! A rank that fails or differs must be named on all the others, and must never hang them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burn_compress::{BoxError, CompressedOptimizer, Error, StepError, Worker, run_threads};

use crate::job::every_mode;
use crate::support::{
    Bag, BagOf, MatrixBag, assert_mentions, is_exact, panic_of, setting, sgd, small_config,
};
use crate::transports::{Phase, cut_at, run_tapped, run_with_two_taps, untouched};

on_every_backend!(
    a_rank_that_goes_is_named_and_the_model_comes_back,
    another_model_is_named,
    another_optimizer_is_named,
    another_call_is_named_and_training_can_go_on,
    bad_gradients_are_named_on_every_rank,
    a_failed_exchange_changes_nothing_and_the_step_can_be_repeated,
    a_panic_in_a_step_blocks_until_a_reset,
    a_panic_with_waves_under_way_ends_the_job,
    damaged_messages_are_named,
);

const LENS: [usize; 1] = [200];

fn step<const D: usize>(
    optim: &mut CompressedOptimizer,
    model: BagOf<D>,
    worker: &Worker,
) -> Result<BagOf<D>, StepError<BagOf<D>>> {
    let gradients = model.random_gradients(worker.rank(), 0);
    optim.step(0.1, model, gradients)
}

fn each_rank<T: Send>(ranks: usize, work: impl Fn(Worker) -> T + Sync) -> Vec<T> {
    run_threads(ranks, |worker| Ok(work(worker))).unwrap()
}

fn a_rank_that_goes_is_named_and_the_model_comes_back(device: &Device) {
    type Exit = fn() -> Result<(), BoxError>;
    let exits: [(Exit, &str); 3] = [
        (|| panic!("out of cheese"), "panicked: out of cheese"),
        (|| Err("no such file".into()), "no such file"),
        (|| Ok(()), "finished"),
    ];
    for (exit, reason) in exits {
        let heard = Mutex::new(Vec::new());
        let result = run_threads(4, |worker| {
            let mut optim = sgd(&small_config("1bit"), &worker);
            let model = step(&mut optim, Bag::new(&LENS, device), &worker)?;
            if worker.rank() == 2 {
                return exit();
            }
            let before = (model.weights(), optim.residuals()?);
            let failed = step(&mut optim, model, &worker).unwrap_err();
            let (error, model) = failed.into_parts();
            let is_whole = (model.weights(), optim.residuals()?) == before;
            heard.lock().unwrap().push((error.to_string(), is_whole));
            Err(error.into())
        });
        assert_mentions(result.unwrap_err(), &["rank 2 failed", reason]);
        let heard = heard.into_inner().unwrap();
        assert_eq!(heard.len(), 3);
        for (message, is_whole) in heard {
            assert_mentions(message, &["rank 2 is gone", reason]);
            assert!(is_whole);
        }
    }
}

#[test]
fn other_settings_are_named() {
    let usual = small_config("1bit");
    for (odd, parts) in [
        (
            small_config("2bit"),
            [
                "rank 0 differs from rank 1",
                "compression 2bit in place of compression 1bit",
            ],
        ),
        (
            usual.clone().with_dense_below(3),
            ["rank 0 differs", "dense_below 3"],
        ),
        (
            usual.clone().with_block_size(0),
            ["block_size", "0 is not from 1 to 65536"],
        ),
    ] {
        each_rank(3, |worker| {
            let config = if worker.rank() == 0 { &odd } else { &usual };
            assert_mentions(
                config.init(AdamConfig::new().init(), &worker).unwrap_err(),
                &parts,
            );
        });
    }
}

fn another_model_is_named(device: &Device) {
    for (odd, difference) in [
        ([5, 21].as_slice(), "`tensors.1` [21]"),
        (&[5], "lacks"),
        (&[5, 20, 1], "also has"),
    ] {
        each_rank(3, |worker| {
            let mut optim = sgd(&small_config("1bit"), &worker);
            let model = Bag::new(if worker.rank() == 1 { odd } else { &[5, 20] }, device);
            let failed = optim.broadcast(model).unwrap_err();
            assert_mentions(&failed, &["rank 1 differs", difference]);
            assert_mentions(
                step(&mut optim, failed.into_model(), &worker).unwrap_err(),
                &["rank 1 differs", difference],
            );
        });
    }
}

fn another_call_is_named_and_training_can_go_on(device: &Device) {
    each_rank(3, |worker| {
        let (mut optim, model) = (sgd(&small_config("1bit"), &worker), Bag::new(&LENS, device));
        let (is_odd, gradients) = (worker.rank() == 2, || model.random_gradients(0, 0));
        let error = if is_odd {
            worker.barrier().unwrap_err()
        } else {
            optim.reduce(&model, gradients()).unwrap_err()
        };
        assert_mentions(error, &["rank 2 differs", "called barrier, not step"]);

        let reduced = if is_odd {
            optim.reduce_weighted(&model, gradients(), 5)
        } else {
            optim.reduce(&model, gradients())
        };
        assert_mentions(reduced.unwrap_err(), &["rank 2 differs", "sample count"]);

        let failed = optim
            .step(if is_odd { 0.2 } else { 0.1 }, model.clone(), gradients())
            .unwrap_err();
        assert_mentions(failed, &["rank 2 differs", "[0.2], not [0.1]"]);
        step(&mut optim, model, &worker).unwrap();
    });
}

fn another_optimizer_is_named(device: &Device) {
    let result = run_threads(3, |worker| {
        let mut twins = [(); 2].map(|()| sgd(&small_config("1bit"), &worker));
        let optim = &mut twins[usize::from(worker.rank() == 2)];
        Ok(step(optim, Bag::new(&LENS, device), &worker)?)
    });
    let error = result.unwrap_err();
    assert!(
        matches!(error, Error::RankFailed { rank: 2, .. }),
        "{error}"
    );
    assert_mentions(error, &["optimizer 2, not 1"]);
}

fn bad_gradients_are_named_on_every_rank(device: &Device) {
    each_rank(2, |worker| {
        let (mut optim, model) = (sgd(&small_config("1bit"), &worker), Bag::new(&LENS, device));
        let tied = Bag {
            tensors: vec![model.tensors[0].clone(); 2],
        }
        .fork(device);
        for (odd_model, gradients, cause) in [
            (
                &model,
                model.gradients(&[Some(vec![1.0f32; 7])]),
                "`tensors.0` has shape [200], but its gradient has [7]",
            ),
            (
                &model,
                Bag::new(&LENS, device).random_gradients(0, 0),
                "belong to no parameter",
            ),
            (
                &tied,
                model.random_gradients(0, 0),
                "`tensors.1` has the id of `tensors.0`",
            ),
            (
                &Bag::new(&[], device),
                GradientsParams::new(),
                "no float parameters",
            ),
        ] {
            match worker.rank() {
                0 => assert_mentions(
                    optim.reduce(&model, GradientsParams::new()).unwrap_err(),
                    &["rank 1 failed", cause],
                ),
                _ => assert_mentions(optim.reduce(odd_model, gradients).unwrap_err(), &[cause]),
            }
        }
    });
}

fn a_failed_exchange_changes_nothing_and_the_step_can_be_repeated(device: &Device) {
    let mut modes = every_mode();
    modes.retain(|mode| setting(mode, "delay") == false);
    modes.retain(|mode| setting(mode, "method") != "updates" && setting(mode, "method") != "outer");
    modes.extend(["signs", "4bit"].map(|codec| small_config(codec).with_sharding(true)));
    // Each codec's kernels take long to compile.
    modes.retain(|mode| is_exact(device) || setting(mode, "compression") == "1bit");
    for config in modes {
        let run = |failing_exchange: usize| {
            run_tapped(2, cut_at(failing_exchange), |worker| {
                let (mut optim, mut model) = (
                    sgd(&config, &worker),
                    MatrixBag::new(&[[1, 5], [10, 20], [1, 40]], device),
                );
                let mut failures = 0;
                while optim.stats().steps < 4 {
                    let before = (
                        model.weights(),
                        optim.residuals().ok(),
                        optim.residual_norm().unwrap(),
                    );
                    model = step(&mut optim, model, &worker).unwrap_or_else(|failed| {
                        assert_mentions(&failed, &["cable cut"]);
                        let model = failed.into_model();
                        assert!(
                            (
                                model.weights(),
                                optim.residuals().ok(),
                                optim.residual_norm().unwrap()
                            ) == before
                        );
                        failures += 1;
                        model
                    });
                }
                assert_eq!(failures, usize::from(failing_exchange < usize::MAX));
                model.weights()
            })
        };
        let unbroken = run(usize::MAX);
        for phase in Phase::ALL {
            assert_eq!(run(phase.of_step(2)), unbroken, "{phase:?} of {config:?}");
        }
    }
}

/// On a CPU, since a GPU has one wave.
#[test]
#[cfg(feature = "flex")]
fn a_failure_in_any_wave_leaves_the_residuals_as_they_were() {
    const WAVES: usize = 4;
    for failing_exchange in 2 * WAVES..4 * WAVES {
        let tap = move |rank, exchange, outgoing: &mut [Vec<u8>]| {
            if (rank, exchange) == (1, failing_exchange) {
                outgoing[0].push(0);
            }
            Ok(())
        };
        run_with_two_taps(2, untouched, tap, |worker| {
            let mut optim = sgd(&small_config("1bit").with_bucket_size(32), &worker);
            let model = step(
                &mut optim,
                Bag::new(&[64 * WAVES], &Device::flex()),
                &worker,
            )
            .unwrap();
            let before = optim.residuals().unwrap();
            match step(&mut optim, model, &worker) {
                Ok(_) => assert_eq!(worker.rank(), 1, "it may finish before rank 0 has looked"),
                Err(failed) => {
                    assert_mentions(failed, &["message from rank 1"]);
                    assert!(optim.residuals().unwrap() == before);
                }
            }
        });
    }
}

fn a_panic_in_a_step_blocks_until_a_reset(device: &Device) {
    let tap = |_, exchange, _: &mut [Vec<u8>]| {
        assert!(
            exchange != Phase::Sums.of_step(0),
            "out of {}",
            String::from("cheese")
        );
        Ok(())
    };
    run_tapped(2, tap, |worker| {
        let (mut optim, model) = (sgd(&small_config("1bit"), &worker), Bag::new(&LENS, device));
        assert_mentions(
            panic_of(|| step(&mut optim, model.clone(), &worker)),
            &["cheese"],
        );
        assert!(matches!(optim.residuals(), Err(Error::ResidualsDamaged)));
        let refused = step(&mut optim, model.clone(), &worker).unwrap_err();
        assert!(matches!(refused.error(), Error::ResidualsDamaged));
        optim.reset_residuals();
        step(&mut optim, model, &worker).unwrap();
    });
}

/// The next step would take what is left on the bulk channel for its own messages.
fn a_panic_with_waves_under_way_ends_the_job(device: &Device) {
    let tap = |_, exchange, _: &mut [Vec<u8>]| {
        assert!(exchange != 1, "out of cheese");
        Ok(())
    };
    run_with_two_taps(2, untouched, tap, |worker| {
        let mut optim = sgd(&small_config("1bit").with_bucket_size(32), &worker);
        let model = Bag::new(&[256], device);
        let first = catch_unwind(AssertUnwindSafe(|| {
            step(&mut optim, model.clone(), &worker)
        }));
        assert!(!matches!(first, Ok(Ok(_))));
        optim.reset_residuals();
        assert_mentions(step(&mut optim, model, &worker).unwrap_err(), &["panicked"]);
    });
}

fn damaged_messages_are_named(device: &Device) {
    type Damage = fn(&mut Vec<u8>);
    let damages: [(Phase, Damage); 5] = [
        (Phase::Agreement, Vec::clear),
        (Phase::Agreement, |message| message.truncate(3)),
        (Phase::Stripes, |message| message.push(0)),
        (Phase::Stripes, |message| {
            message[..4].copy_from_slice(&f32::NAN.to_le_bytes())
        }),
        (Phase::Sums, |message| message.truncate(4)),
    ];
    let nan: Damage = |message| message[..4].fill(0xff);
    let bare_floats = ["none", "bf16"]
        .map(|codec| [Phase::Stripes, Phase::Sums].map(|phase| (codec, (phase, nan))));
    for (codec, (phase, damage)) in damages
        .map(|damage| ("1bit", damage))
        .into_iter()
        .chain(bare_floats.into_iter().flatten())
    {
        let tap = move |rank, exchange, outgoing: &mut [Vec<u8>]| {
            if (rank, exchange) == (1, phase.of_step(0)) {
                damage(&mut outgoing[2]);
            }
            Ok(())
        };
        let results = run_tapped(3, tap, |worker| {
            let mut optim = sgd(&small_config(codec), &worker);
            let first = step(&mut optim, Bag::new(&LENS, device), &worker);
            let message = first
                .and_then(|model| step(&mut optim, model, &worker))
                .unwrap_err()
                .to_string();
            // Returning the worker keeps its end open, so only an abort can free the others.
            (message, worker)
        });
        for (message, _) in results {
            assert_mentions(message, &["message from rank 1"]);
        }
    }
}

#[test]
fn a_step_error_has_its_cause_once_in_its_chain() {
    run_threads(2, |worker| {
        let mut optim = sgd(&small_config("none"), &worker);
        let failed = optim
            .broadcast(Bag::new(&[1 + worker.rank()], &Device::default()))
            .unwrap_err();
        let (cause, printed) = (
            failed.error().to_string(),
            format!("{:#}", anyhow::Error::new(failed)),
        );
        assert_eq!(printed.matches(&cause).count(), 1, "{printed}");
        Ok(())
    })
    .unwrap();
}
