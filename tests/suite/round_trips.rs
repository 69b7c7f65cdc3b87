//! On a link with delay, a call costs one delay for each exchange that waits for the one before.

#![cfg(feature = "flex")]

use burn::prelude::*;
use burn_compress::{AllReduce, Method};
use tempfile::TempDir;

use crate::job::every_mode;
use crate::support::{MatrixBag, adam, setting, small_config};
use crate::transports::run_clocked;

/// With a bulk channel on every rank, on none, and on all but one.
const TRANSPORTS: [fn(usize) -> bool; 3] = [|_| true, |_| false, |rank| rank != 1];

fn model(tensors: usize) -> MatrixBag {
    let shape = |index: usize| [[20, 35], [1, 5], [1, 40]][index % 3];
    MatrixBag::new(&Vec::from_iter((0..tensors).map(shape)), &Device::flex())
}

#[test]
fn a_step_pays_three_delays_or_five_at_low_rank_whatever_the_tensors_and_ranks() {
    for config in every_mode()
        .into_iter()
        .filter(|mode| setting(mode, "delay") == false && setting(mode, "method") != "outer")
    {
        let config = config.with_bucket_size(64);
        // The one mode of low rank with no delay is dense for two steps, so both counts are met.
        let has_local_steps = setting(&config, "local_steps") != 1;
        let is_low_rank = setting(&config, "compression") == "lowrank:1";
        for (ranks, tensors) in [(2, 1), (5, 12)] {
            let run = |transport| {
                run_clocked(ranks, transport, |worker, clock| {
                    let (mut optim, mut model) = (adam(&config, &worker), model(tensors));
                    for step in 0..3 {
                        let gradients = model.random_gradients(worker.rank(), step);
                        let delays = clock.delays_in(|| {
                            model = optim.step(0.1, model.clone(), gradients).unwrap()
                        });
                        let expected = match step {
                            1 if has_local_steps => 0,
                            2 if is_low_rank => 5,
                            _ => 3,
                        };
                        assert_eq!(delays, expected, "{config:?}");
                    }
                    model.weights()
                })
            };
            let [all, none, some] = TRANSPORTS.map(run);
            assert!(all == none && all == some, "{config:?}");
        }
    }
}

#[test]
fn plain_tensors_and_delayed_steps_pay_three_delays_too() {
    for transport in TRANSPORTS {
        run_clocked(3, transport, |worker, clock| {
            let (config, model) = (small_config("4bit").with_bucket_size(64), model(12));
            let mut all_reduce = AllReduce::sum(config.clone(), &worker).unwrap();
            let tensors = model.tensors.iter().map(|param| param.val()).collect();
            assert_eq!(
                clock.delays_in(|| drop(all_reduce.start(tensors).wait().unwrap())),
                3
            );

            for is_all_delayed in [false, true] {
                let config = config
                    .clone()
                    .with_delay(true)
                    .with_delayed_agreement(is_all_delayed);
                let mut optim = adam(&config, &worker);
                let delays = clock.delays_in(|| {
                    for step in 0..4 {
                        optim
                            .reduce(&model, model.random_gradients(worker.rank(), step))
                            .unwrap();
                    }
                    optim.reduce_flush(&model).unwrap();
                });
                // The flush meets the other ranks, and compares the replicas.
                assert_eq!(delays, 4 * 3 + 2);
            }
        });
    }
}

#[test]
fn a_broadcast_a_save_and_a_load_pay_no_delay_for_more_tensors() {
    for method in [Method::Gradients, Method::Updates] {
        let run = |tensors| {
            let folder = TempDir::new().unwrap();
            run_clocked(4, TRANSPORTS[0], |worker, clock| {
                let (mut optim, model) = (
                    adam(&small_config("1bit").with_method(method), &worker),
                    model(tensors),
                );
                let gradients = model.random_gradients(worker.rank(), 0);
                let model = optim.step(0.1, model, gradients).unwrap();
                [
                    clock.delays_in(|| drop(optim.broadcast(model.clone()).unwrap())),
                    clock.delays_in(|| optim.save_checkpoint(&folder, &model, &()).unwrap()),
                    clock.delays_in(|| {
                        drop(
                            optim
                                .load_checkpoint::<_, ()>(&folder, model.clone())
                                .unwrap(),
                        )
                    }),
                ]
            })
        };
        assert_eq!(run(3), run(90));
    }
}
