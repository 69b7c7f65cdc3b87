//! Compressed updates and 1-bit Adam against plain references, and what they do with NaN.

use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamConfig, AdamWConfig, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn_compress::{
    CompressedOptimizer, CompressedOptimizerConfig, Error, Method, Skip, run_threads,
};

use crate::reference::SerialAllReduce;
use crate::support::{Bag, assert_close, assert_mentions, is_exact, sgd, small_config};
use crate::transports::{Phase, cut_at, run_tapped};

on_every_backend!(
    updates_match_separate_optimizers_and_a_serial_mean,
    a_lone_worker_is_its_inner_optimizer,
    a_skip_is_local_between_exchanges_and_shared_at_one,
    weights_that_overflow_send_every_rank_back,
    a_failed_exchange_gives_the_model_back_and_stays_due,
    the_warm_up_of_1_bit_adam_is_adamw,
    frozen_variance_matches_the_formula,
    weights_unseen_in_the_warm_up_learn_at_a_bounded_pace,
);

const LEN: usize = 70;

fn updates(codec: &str, local_steps: u64) -> CompressedOptimizerConfig {
    small_config(codec)
        .with_method(Method::Updates)
        .with_local_steps(local_steps)
}

fn one_bit_adam(codec: &str, warmup: u64) -> CompressedOptimizerConfig {
    small_config(codec)
        .with_method(Method::OneBitAdam)
        .with_dense_warmup(warmup)
}

fn step(optim: &mut CompressedOptimizer, model: Bag, gradient: Vec<f32>, rate: f64) -> Bag {
    let gradients = model.gradients(&[Some(gradient)]);
    optim.step(rate, model, gradients).unwrap()
}

fn updates_match_separate_optimizers_and_a_serial_mean(device: &Device) {
    const RANKS: usize = 3;
    const STEPS: usize = 7;
    let samples = |rank: usize, step: usize| {
        if (rank, step) == (2, 1) {
            0
        } else {
            1 + rank + step
        }
    };
    // On a GPU, rounding can tip a value into the next cell.
    let codecs: &[_] = if is_exact(device) {
        &["none", "1bit", "topk:0.1"]
    } else {
        &["none"]
    };
    for (&codec, (local_steps, momentum, rate)) in codecs
        .iter()
        .flat_map(|codec| [(1, 0.0, 1.0), (3, 0.5, 0.7)].map(|outer| (codec, outer)))
    {
        // Adam's first steps are all of one size, so rounding would decide which of them top-K picks.
        let inner = || -> ModuleOptimizer {
            if codec.starts_with("topk") {
                SgdConfig::new()
                    .with_momentum(Some(MomentumConfig::new()))
                    .init()
            } else {
                AdamConfig::new().init()
            }
        };
        // Their steps do not depend on the weights, so each rank's can walk a model of its own.
        let mut walkers: Vec<(ModuleOptimizer, Bag)> = (0..RANKS)
            .map(|_| (inner(), Bag::new(&[LEN], device)))
            .collect();
        let mut serial = SerialAllReduce::new(codec, 32, LEN, RANKS);
        let (mut expected, mut velocity) = (vec![1.0f32; LEN], vec![0.0; LEN]);
        for first in (0..STEPS).step_by(local_steps) {
            let round = first..STEPS.min(first + local_steps);
            let walk = |(rank, (optimizer, model)): (usize, &mut (ModuleOptimizer, Bag))| {
                let before = model.weights().remove(0);
                for step in round.clone().filter(|&step| samples(rank, step) > 0) {
                    *model = optimizer.step(0.1, model.clone(), model.random_gradients(rank, step));
                }
                let update = model.weights()[0]
                    .iter()
                    .zip(before)
                    .map(|(now, then)| now - then)
                    .collect();
                (
                    Some(update),
                    round.clone().map(|step| samples(rank, step)).sum(),
                )
            };
            let mean = serial
                .step(&walkers.iter_mut().enumerate().map(walk).collect::<Vec<_>>())
                .unwrap();
            for ((weight, velocity), mean) in expected.iter_mut().zip(&mut velocity).zip(mean) {
                *velocity = momentum as f32 * *velocity + mean;
                *weight += rate as f32 * (mean + momentum as f32 * *velocity);
            }
        }

        let config = updates(codec, local_steps as u64)
            .with_outer_momentum(momentum)
            .with_outer_rate(rate);
        let histories = run_threads(RANKS, |worker| {
            let (mut optim, mut model) = (config.init(inner(), &worker)?, Bag::new(&[LEN], device));
            let mut history = Vec::new();
            for step in 0..STEPS {
                let gradients = model.random_gradients(worker.rank(), step);
                model = optim.step_weighted(0.1, model, gradients, samples(worker.rank(), step))?;
                history.push(model.weights().remove(0));
            }
            history.push(optim.flush(0.0, model)?.weights().remove(0));
            assert_eq!(optim.stats().steps, STEPS as u64);
            Ok(history)
        })
        .unwrap();
        for step in 0..=STEPS {
            let is_exchange = (step + 1) % local_steps == 0 || step == STEPS;
            assert_eq!(
                histories
                    .iter()
                    .all(|other| other[step] == histories[0][step]),
                is_exchange
            );
        }
        assert_close(&histories[0][STEPS], &expected, 1e-4);
    }
}

fn a_lone_worker_is_its_inner_optimizer(device: &Device) {
    run_threads(1, |worker| {
        let mut optim = updates("1bit", 2).init(AdamConfig::new().init(), &worker)?;
        let mut plain = AdamConfig::new().init();
        let [mut ours, mut theirs] = [(); 2].map(|()| Bag::new(&[LEN], device));
        for step in 0..5 {
            let gradients = [
                ours.random_gradients(0, step),
                theirs.random_gradients(0, step),
            ];
            let [our_gradients, their_gradients] = gradients;
            ours = optim.step(0.9, ours, our_gradients)?;
            theirs = plain.step(0.9, theirs, their_gradients);
        }
        assert_mentions(
            optim
                .reduce(&ours, ours.random_gradients(0, 0))
                .unwrap_err(),
            &["call `step`"],
        );
        assert_mentions(optim.residuals().unwrap_err(), &["save_checkpoint"]);
        assert_eq!(optim.flush(0.0, ours)?.weights(), theirs.weights());
        Ok(())
    })
    .unwrap();
}

fn a_skip_is_local_between_exchanges_and_shared_at_one(device: &Device) {
    run_threads(2, |worker| {
        let mut optim = sgd(&updates("none", 2).with_max_skipped_steps(2), &worker);
        let own = |good: f32, bad: f32| vec![if worker.rank() == 1 { bad } else { good }];
        let mut model = step(&mut optim, Bag::new(&[1], device), own(3.0, f32::NAN), 1.0);
        assert_eq!(model.weights(), [own(-2.0, 1.0)]);
        assert_eq!(optim.last_skip().is_some(), worker.rank() == 1);

        // Its square would overflow in Adam.
        model = step(&mut optim, model, own(3.0, 1e20), 1.0);
        assert_eq!(model.weights(), [own(-2.0, 1.0)]);
        assert!(matches!(optim.last_skip(), Some(Skip::NonFinite { ranks, .. }) if *ranks == [1]));

        // Rank 0 has gone 6 in two steps, and rank 1 has gone 12 in one.
        model = step(&mut optim, model, own(3.0, 12.0), 1.0);
        assert_close(&model.weights()[0], &[1.0 - (2.0 * 6.0 + 12.0) / 3.0], 1e-5);
        assert!(optim.last_skip().is_none());

        for _ in 0..3 {
            model = step(&mut optim, model, own(0.0, f32::NAN), 1.0);
        }
        let gradients = model.gradients(&[Some(own(0.0, f32::NAN))]);
        let failed = optim.step(1.0, model, gradients).unwrap_err();
        assert!(matches!(failed.error(), Error::Diverged { steps: 3, .. }));
        Ok(())
    })
    .unwrap();
}

fn weights_that_overflow_send_every_rank_back(device: &Device) {
    run_threads(2, |worker| {
        let (mut optim, model) = (sgd(&updates("1bit", 2), &worker), Bag::new(&[LEN], device));
        let model = step(
            &mut optim,
            model,
            vec![1e10 * worker.rank() as f32 + 1.0; LEN],
            1e30,
        );
        let model = optim.flush(0.0, model)?;
        assert_eq!(
            (model.weights(), optim.residual_norm()?),
            (vec![vec![1.0; LEN]], 0.0)
        );
        assert!(matches!(optim.last_skip(), Some(Skip::NonFinite { .. })));

        // The same in the very step that has the exchange, after a round that left residuals.
        let mut model = model;
        for number in 0..3 {
            let gradients = model.random_gradients(worker.rank(), number);
            model = optim.step(if number < 2 { 0.1 } else { 0.0 }, model, gradients)?;
        }
        let before = (model.weights(), optim.residual_norm()?);
        let model = step(
            &mut optim,
            model,
            vec![1e10 * worker.rank() as f32; LEN],
            1e30,
        );
        assert!(before.1 > 0.0 && (model.weights(), optim.residual_norm()?) == before);
        assert!(matches!(optim.last_skip(), Some(Skip::NonFinite { ranks, .. }) if *ranks == [1]));
        Ok(())
    })
    .unwrap();
}

fn a_failed_exchange_gives_the_model_back_and_stays_due(device: &Device) {
    for phase in Phase::ALL {
        run_tapped(2, cut_at(phase.of_step(0)), |worker| {
            let (mut optim, own) = (
                sgd(&updates("none", 2), &worker),
                2.0 * worker.rank() as f32,
            );
            let model = step(&mut optim, Bag::new(&[1], device), vec![own], 1.0);
            let gradients = model.gradients(&[Some(vec![own])]);
            let model = optim.step(1.0, model, gradients).unwrap_err().into_model();
            assert_eq!(model.weights(), [[1.0 - own]]);
            assert_eq!(step(&mut optim, model, vec![own], 1.0).weights(), [[-1.0]]);
        });
    }
}

fn the_warm_up_of_1_bit_adam_is_adamw(device: &Device) {
    run_threads(3, |worker| {
        let run = |config: CompressedOptimizerConfig, inner: ModuleOptimizer| {
            let (mut optim, mut model) = (config.init(inner, &worker)?, Bag::new(&[LEN], device));
            for step in 0..4 {
                let gradients = model.random_gradients(worker.rank(), step);
                model = optim.step(0.1, model, gradients)?;
            }
            Ok::<_, Error>(model.weights().remove(0))
        };
        let decaying = SgdConfig::new().with_weight_decay(Some(WeightDecayConfig::new(0.2)));
        let adamw = AdamWConfig::new().with_weight_decay(0.2).init();
        let ours = run(one_bit_adam("1bit", 4), decaying.init())?;
        assert_close(&ours, &run(small_config("none"), adamw.clone())?, 1e-4);
        assert_mentions(
            run(one_bit_adam("1bit", 4), adamw).unwrap_err(),
            &["wrap `SgdConfig::new()`"],
        );
        Ok(())
    })
    .unwrap();
}

fn frozen_variance_matches_the_formula(device: &Device) {
    let (codec, warmup) = (if is_exact(device) { "1bit" } else { "none" }, 2);
    // Rank 1 lacks a gradient once, and must still send the decayed momentum.
    let gradient = |rank, step| {
        let values = Bag::new(&[LEN], device)
            .random_values::<f32>(rank, step)
            .remove(0);
        values.filter(|_| (rank, step) != (1, 3))
    };
    let mut serial = SerialAllReduce::new(codec, 32, LEN, 2);
    let (mut expected, mut first, mut second) =
        (vec![1.0f32; LEN], vec![0.0f32; LEN], vec![0.0f32; LEN]);
    for step in 0..6 {
        let gradients = [0, 1].map(|rank| gradient(rank, step).unwrap_or(vec![0.0; LEN]));
        if step < warmup {
            for index in 0..LEN {
                let mean = (gradients[0][index] + gradients[1][index]) / 2.0;
                first[index] = 0.9 * first[index] + 0.1 * mean;
                second[index] = 0.999 * second[index] + 0.001 * mean * mean;
            }
        }
        let correction = 1.0 - 0.999f64.powi(warmup.min(step + 1) as i32);
        let deviation = |index: usize| (second[index] / correction as f32).sqrt() + 1e-5;
        if step >= warmup {
            let own = |gradient: Vec<f32>| {
                let direction =
                    |index: usize| (0.9 * first[index] + 0.1 * gradient[index]) / deviation(index);
                (
                    Some(
                        (0..LEN)
                            .map(|index| direction(index).clamp(-1.0, 1.0))
                            .collect(),
                    ),
                    1,
                )
            };
            let mean = serial.step(&gradients.map(own)).unwrap();
            first = (0..LEN)
                .map(|index| mean[index] * deviation(index))
                .collect();
        }
        for index in 0..LEN {
            expected[index] -=
                0.1 * first[index] / deviation(index) / (1.0 - 0.9f32.powi(step as i32 + 1));
        }
    }
    let results = run_threads(2, |worker| {
        let (mut optim, mut model) = (
            sgd(&one_bit_adam(codec, warmup as u64), &worker),
            Bag::new(&[LEN], device),
        );
        for number in 0..6 {
            // A skipped step must leave no trace in the moments.
            model = step(
                &mut optim,
                model,
                vec![if worker.rank() == 0 { 1.0 } else { f32::NAN }; LEN],
                0.1,
            );
            let gradients = model.gradients(&[gradient(worker.rank(), number)]);
            model = optim.step(0.1, model, gradients)?;
        }
        Ok(model.weights().remove(0))
    })
    .unwrap();
    assert_eq!(results[0], results[1]);
    assert_close(&results[0], &expected, 1e-4);
}

fn weights_unseen_in_the_warm_up_learn_at_a_bounded_pace(device: &Device) {
    const RATE: f64 = 0.02;
    run_threads(2, |worker| {
        let (mut optim, mut model) = (
            sgd(&one_bit_adam("1bit", 3), &worker),
            Bag::new(&[32, 32], device),
        );
        for step in 0..60 {
            // The loss is 50 * (weight - 0.5)^2. At first half of one tensor is unused, and all of the other.
            let before = model.weights();
            let mut gradients: Vec<_> = before
                .iter()
                .map(|weights| {
                    Some(
                        weights
                            .iter()
                            .map(|weight| 100.0 * (weight - 0.5))
                            .collect::<Vec<f32>>(),
                    )
                })
                .collect();
            if step < 3 {
                gradients[0].as_mut().unwrap()[16..].fill(0.0);
                gradients[1] = None;
            }
            let gradients = model.gradients(&gradients);
            model = optim.step(RATE, model, gradients)?;
            assert_close(&model.weights().concat(), &before.concat(), 4.0 * RATE);
        }
        assert_close(&model.weights().concat(), &[0.5; 64], 0.15);
        Ok(())
    })
    .unwrap();
}
