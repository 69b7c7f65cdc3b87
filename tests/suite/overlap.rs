//! Exchanges must run beside the caller's work, and give what they would have given in turn.

use std::sync::{Arc, Barrier};

use burn::prelude::*;
use burn_compress::{
    AllReduce, CommError, CompressedOptimizer, CompressedOptimizerConfig, Compression, Error,
    run_threads,
};

use crate::support::{Bag, CODECS, assert_mentions, sgd, small_config, values};
use crate::transports::{Phase, Tap, cut_at, run_tapped, run_with_two_taps, untouched};

on_every_backend!(
    a_delay_shifts_every_mean_by_one_step,
    a_delayed_step_returns_while_its_exchange_is_held_up,
    a_skipped_step_keeps_the_delayed_gradient,
    a_delayed_failure_comes_with_the_next_call,
    a_failed_delayed_exchange_leaves_the_residuals_as_they_were,
    small_collectives_pass_sums_that_are_held_up,
    with_a_delayed_agreement_skips_and_errors_come_one_call_late,
    a_rank_that_strays_from_a_call_in_the_background_is_named,
);

const LENS: [usize; 3] = [4, 200, 45];

/// A step's bulk messages from rank 0 to rank 1 are these many bytes.
#[test]
#[cfg(feature = "flex")]
fn waves_are_of_about_a_bucket_however_the_tensors_are_cut() {
    use std::sync::Mutex;

    let messages = |config: CompressedOptimizerConfig, lens: &[usize]| {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let log = seen.clone();
        let tap = move |rank, _, outgoing: &mut [Vec<u8>]| {
            log.lock()
                .unwrap()
                .extend((rank == 0).then(|| outgoing[1].len()));
            Ok(())
        };
        run_with_two_taps(2, untouched, tap, |worker| {
            let (mut optim, model) = (sgd(&config, &worker), Bag::new(lens, &Device::flex()));
            optim
                .reduce(&model, model.random_gradients(worker.rank(), 0))
                .unwrap();
        });
        seen.lock().unwrap().clone()
    };
    // Half of each tensor is a stripe. The first two share a wave, and the last takes two.
    let config = small_config("none").with_bucket_size(128);
    assert_eq!(messages(config, &[64, 128, 384]), [384; 6]);

    let tiny: Vec<usize> = (0..500).map(|index| 5 + index % 10).collect();
    assert_eq!(messages(small_config("1bit"), &tiny).len(), 2);
}

fn delayed(codec: &str, is_agreement_delayed: bool) -> CompressedOptimizerConfig {
    small_config(codec)
        .with_delay(true)
        .with_delayed_agreement(is_agreement_delayed)
}

/// Holds up one exchange on every rank, until `gate` opens.
fn held_at(held: usize, gate: &Arc<Barrier>) -> impl Tap + use<> {
    let gate = gate.clone();
    move |_, exchange, _: &mut [Vec<u8>]| {
        if exchange == held {
            gate.wait();
        }
        Ok(())
    }
}

fn a_delay_shifts_every_mean_by_one_step(device: &Device) {
    for (codec, ranks) in CODECS
        .map(|codec| (codec, 3))
        .into_iter()
        .chain([("1bit", 1)])
    {
        run_threads(ranks, |worker| {
            let model = Bag::new(&LENS, device);
            let means = |delay, is_agreement_delayed| {
                let mut optim = sgd(
                    &delayed(codec, is_agreement_delayed).with_delay(delay),
                    &worker,
                );
                let mut means = Vec::new();
                for step in 0..4 {
                    let mut gradients = model.random_values::<f32>(worker.rank(), step);
                    gradients[step % 3] = None;
                    let samples = 1 + worker.rank() + step;
                    means.push(
                        optim
                            .reduce_weighted(&model, model.gradients(&gradients), samples)
                            .unwrap(),
                    );
                    // Other collectives can come in between.
                    assert_eq!(worker.mean([step as f64], 1).unwrap(), [step as f64]);
                }
                assert_eq!(optim.residuals().is_err(), delay);
                means.push(optim.reduce_flush(&model).unwrap());
                assert!(optim.reduce_flush(&model).unwrap().is_none());
                let read = |mean: Option<_>| mean.map(|mean| model.read::<f32>(&mean));
                (
                    means.into_iter().map(read).collect::<Vec<_>>(),
                    optim.residuals().unwrap(),
                )
            };
            let (mut expected, delayed) = (means(false, false), means(true, false));
            expected.0.rotate_right(1);
            assert!(expected.0[0].is_none() && expected.0[1].is_some());
            assert_eq!(delayed, expected);
            assert_eq!(means(true, true), expected);
            Ok(())
        })
        .unwrap();
    }
}

fn a_delayed_step_returns_while_its_exchange_is_held_up(device: &Device) {
    for (phase, is_agreement_delayed) in [(Phase::Stripes, false), (Phase::Agreement, true)] {
        // The background thread of each rank, and each rank once its step has returned.
        let gate = Arc::new(Barrier::new(4));
        run_tapped(2, held_at(phase.of_step(0), &gate), |worker| {
            let (mut optim, model) = (
                sgd(&delayed("none", is_agreement_delayed), &worker),
                Bag::new(&[2], device),
            );
            let gradients = model.gradients(&[Some(vec![worker.rank() as f32, 2.0])]);
            let model = optim.step(1.0, model, gradients).unwrap();
            assert_eq!(
                (model.weights(), optim.stats().steps),
                (vec![vec![1.0, 1.0]], 1)
            );
            gate.wait();
            assert_eq!(optim.flush(1.0, model).unwrap().weights(), [[0.5, -1.0]]);
        });
    }
}

fn small_collectives_pass_sums_that_are_held_up(device: &Device) {
    for is_agreement_delayed in [false, true] {
        let gate = Arc::new(Barrier::new(4));
        run_with_two_taps(2, untouched, held_at(0, &gate), |worker| {
            let (mut optim, model) = (
                sgd(&delayed("none", is_agreement_delayed), &worker),
                Bag::new(&[1], device),
            );
            let mut all_reduce = AllReduce::sum(Compression::none(), &worker).unwrap();
            let gradients = model.gradients(&[Some(vec![worker.rank() as f32])]);
            let model = optim.step(1.0, model, gradients).unwrap();
            let sums = [(); 2].map(|()| all_reduce.start(vec![Tensor::<1>::ones([1], device)]));

            assert_eq!(worker.mean([worker.rank() as f64], 1).unwrap(), [0.5]);
            worker.barrier().unwrap();
            gate.wait();
            for sum in sums {
                assert_eq!(values::<f32, 1>(sum.wait().unwrap().remove(0)), [2.0]);
            }
            assert_eq!(optim.flush(1.0, model).unwrap().weights(), [[0.5]]);
        });
    }
}

fn with_a_delayed_agreement_skips_and_errors_come_one_call_late(device: &Device) {
    run_threads(2, |worker| {
        let config = delayed("none", true).with_max_skipped_steps(1);
        let (mut optim, mut model) = (sgd(&config, &worker), Bag::new(&[1], device));
        let is_odd = worker.rank() == 1;
        let mut step = |odd: &[f32], usual: f32| {
            let gradients =
                model.gradients(&[Some(if is_odd { odd.to_vec() } else { vec![usual] })]);
            model = optim.step(1.0, model.clone(), gradients)?;
            Ok::<_, Error>((model.weights()[0][0], optim.last_skip().is_some()))
        };
        assert_eq!(step(&[2.0], 2.0)?, (1.0, false));
        assert_eq!(step(&[f32::NAN], 4.0)?, (-1.0, false));
        assert_eq!(step(&[8.0], 8.0)?, (-1.0, true));
        // Both ranks apply the mean before a fault that only one can see.
        assert_eq!(step(&[1.0, 1.0], 1.0)?, (-9.0, false));
        assert_mentions(step(&[1.0], 1.0).unwrap_err(), &["its gradient has [2]"]);
        assert_eq!(step(&[16.0], 16.0)?, (-9.0, false));
        assert_eq!(step(&[f32::NAN], 1.0)?, (-25.0, false));
        assert_eq!(step(&[f32::NAN], 1.0)?, (-25.0, true));
        assert!(matches!(
            step(&[1.0], 1.0),
            Err(Error::Diverged { steps: 2, .. })
        ));
        assert_eq!((optim.stats().steps, optim.stats().skipped_steps), (3, 3));
        Ok(())
    })
    .unwrap();
}

fn a_rank_that_strays_from_a_call_in_the_background_is_named(device: &Device) {
    run_threads(3, |worker| {
        let (mut optim, model) = (
            sgd(&delayed("1bit", true), &worker),
            Bag::new(&LENS, device),
        );
        let error = if worker.rank() == 2 {
            worker.barrier().unwrap_err()
        } else {
            optim.reduce(&model, model.random_gradients(0, 0))?;
            optim.reduce_flush(&model).unwrap_err()
        };
        assert_mentions(error, &["rank 2 differs", "called barrier, not step"]);

        // The job goes on, also after a call that one rank has had refused.
        for step in 0..3 {
            if (worker.rank(), step) == (1, 1) {
                let refused = optim.reduce(&Bag::new(&[7], device), Default::default());
                assert_mentions(refused.unwrap_err(), &["reset_residuals"]);
            }
            let means = optim.reduce(&model, model.random_gradients(worker.rank(), step))?;
            assert_eq!(means.is_some(), step > 0);
        }
        assert!(optim.reduce_flush(&model)?.is_some());
        Ok(())
    })
    .unwrap();
}

fn a_skipped_step_keeps_the_delayed_gradient(device: &Device) {
    run_threads(2, |worker| {
        let config = CompressedOptimizerConfig::new(Compression::none()).with_delay(true);
        let (mut optim, mut model) = (sgd(&config, &worker), Bag::new(&[1], device));
        for (gradient, weight) in [(2.0, 1.0), (f32::NAN, 1.0), (8.0, -1.0)] {
            let gradients = model.gradients(&[Some(vec![gradient])]);
            model = optim.step(1.0, model, gradients)?;
            assert_eq!(model.weights(), [[weight]]);
        }
        let other = Bag::new(&[3], device);
        assert_mentions(optim.flush(1.0, other).unwrap_err(), &["reset_residuals"]);
        assert_eq!(optim.flush(1.0, model)?.weights(), [[-9.0]]);
        Ok(())
    })
    .unwrap();
}

fn a_delayed_failure_comes_with_the_next_call(device: &Device) {
    type Fault = fn(&mut Vec<u8>);
    let faults: [(Fault, &str); 2] = [
        (Vec::clear, "message from rank 1"),
        (|_| panic!("no cable"), "no cable"),
    ];
    for (fault, cause) in faults {
        let tap = move |rank, exchange, outgoing: &mut [Vec<u8>]| {
            if (rank, exchange) == (1, Phase::Stripes.of_step(0)) {
                fault(&mut outgoing[0]);
            }
            Ok(())
        };
        let results = run_tapped(2, tap, |worker| {
            let (mut optim, model) = (
                sgd(&small_config("1bit").with_delay(true), &worker),
                Bag::new(&LENS, device),
            );
            let gradients = model.random_gradients(worker.rank(), 0);
            let model = optim.step(0.1, model, gradients).unwrap();
            // Rank 1 does not look, and keeps its end open. Rank 0 must hear all the same.
            let error =
                (worker.rank() == 0).then(|| optim.flush(0.1, model).unwrap_err().to_string());
            (error, optim)
        });
        assert_mentions(results[0].0.as_ref().unwrap(), &[cause]);
    }
}

fn a_failed_delayed_exchange_leaves_the_residuals_as_they_were(device: &Device) {
    // The flush after the first step takes one more exchange.
    for failing in [Phase::Stripes, Phase::Sums].map(|phase| phase.of_step(1) + 1) {
        run_tapped(3, cut_at(failing), |worker| {
            let (mut optim, model) = (
                sgd(&delayed("1bit", false), &worker),
                Bag::new(&LENS, device),
            );
            let step = |optim: &mut CompressedOptimizer| {
                optim.reduce(&model, model.random_gradients(worker.rank(), 0))?;
                optim.reduce_flush(&model)
            };
            step(&mut optim).unwrap();
            let before = optim.residuals().unwrap();
            assert!(matches!(
                step(&mut optim),
                Err(Error::Comm(CommError::Transport { .. }))
            ));
            assert!(optim.residuals().unwrap() == before);
            assert!(step(&mut optim).unwrap().is_some());
        });
    }
}
