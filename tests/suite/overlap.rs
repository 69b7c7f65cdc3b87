//! Exchanges must run beside the caller's work, and give what they would have given in turn.

use std::sync::{Arc, Barrier, Mutex};

use burn::prelude::*;
use burn_compress::{CommError, CompressedOptimizerConfig, Compression, Error, run_threads};

use crate::support::{Bag, CODECS, assert_mentions, run_tapped, sgd, small_config};

on_every_backend!(
    the_next_bucket_is_posted_before_the_last_one_is_summed,
    five_hundred_tiny_tensors_take_a_handful_of_messages,
    a_delay_shifts_every_mean_by_one_step,
    a_delayed_step_returns_while_its_exchange_is_held_up,
    a_skipped_step_keeps_the_delayed_gradient,
    a_delayed_failure_comes_with_the_next_call,
    a_failure_cancels_the_exchanges_behind_it_on_every_rank,
);

const LENS: [usize; 3] = [4, 200, 45];

/// The length of each message from rank 0 to rank 1 in a step, after the agreement.
fn messages(config: &CompressedOptimizerConfig, lens: &[usize], device: &Device) -> Vec<usize> {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let tap = move |rank, exchange, outgoing: &mut [Vec<u8>]| {
        if rank == 0 && exchange > 1 {
            log.lock().unwrap().push(outgoing[1].len());
        }
        Ok(())
    };
    run_tapped(2, tap, |worker| {
        let (mut optim, model) = (sgd(config, &worker), Bag::new(lens, device));
        optim
            .reduce(&model, model.random_gradients(worker.rank(), 0))
            .unwrap();
    });
    seen.lock().unwrap().clone()
}

fn the_next_bucket_is_posted_before_the_last_one_is_summed(device: &Device) {
    // Half of each tensor is a stripe, and the last goes in two parts.
    let sent = messages(
        &small_config("none").with_bucket_size(128),
        &[64, 128, 384],
        device,
    );
    assert_eq!(sent, [128, 256, 128, 384, 256, 384, 384, 384]);
}

fn five_hundred_tiny_tensors_take_a_handful_of_messages(device: &Device) {
    let lens: Vec<usize> = (0..500).map(|index| 5 + index % 10).collect();
    // One bucket is dense and one compressed.
    assert_eq!(messages(&small_config("1bit"), &lens, device).len(), 4);
}

fn a_delay_shifts_every_mean_by_one_step(device: &Device) {
    for (codec, ranks) in CODECS
        .map(|codec| (codec, 3))
        .into_iter()
        .chain([("1bit", 1)])
    {
        run_threads(ranks, |worker| {
            let model = Bag::new(&LENS, device);
            let means = |delay| {
                let mut optim = sgd(&small_config(codec).with_delay(delay), &worker);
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
                    // Other collectives wait their turn.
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
            let (mut expected, delayed) = (means(false), means(true));
            expected.0.rotate_right(1);
            assert!(expected.0[0].is_none() && expected.0[1].is_some());
            assert_eq!(delayed, expected);
            Ok(())
        })
        .unwrap();
    }
}

fn a_delayed_step_returns_while_its_exchange_is_held_up(device: &Device) {
    // The wire of each rank, and each rank once its step has returned.
    let gate = Arc::new(Barrier::new(4));
    let held = gate.clone();
    let tap = move |_, exchange, _: &mut [Vec<u8>]| {
        if exchange == 2 {
            held.wait();
        }
        Ok(())
    };
    run_tapped(2, tap, |worker| {
        let (mut optim, model) = (
            sgd(&small_config("none").with_delay(true), &worker),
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
            if (rank, exchange) == (1, 2) {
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

fn a_failure_cancels_the_exchanges_behind_it_on_every_rank(device: &Device) {
    for failing_exchange in 2..10 {
        let tap = move |_, exchange, _: &mut [Vec<u8>]| match exchange == failing_exchange {
            true => Err(CommError::transport("cable cut")),
            false => Ok(()),
        };
        run_tapped(3, tap, |worker| {
            let (mut optim, model) = (
                sgd(&small_config("1bit").with_bucket_size(32), &worker),
                Bag::new(&LENS, device),
            );
            let gradients = || model.random_gradients(worker.rank(), 0);
            let failed = optim.reduce(&model, gradients());
            assert!(matches!(
                failed,
                Err(Error::Comm(CommError::Transport { .. }))
            ));
            optim.reset_residuals();
            assert!(optim.reduce(&model, gradients()).unwrap().is_some());
        });
    }
}
