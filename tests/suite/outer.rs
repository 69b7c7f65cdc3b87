//! The outer method against a plain reference, and what it does with NaN, failures and checkpoints.

use burn::prelude::*;
use burn_compress::{CompressedOptimizer, CompressedOptimizerConfig, Error, Method, run_threads};

use crate::job::{Net, bits};
use crate::reference::SerialAllReduce;
use crate::support::{
    Bag, assert_close, assert_mentions, fixture, is_exact, random, sgd, small_config,
};

on_every_backend!(
    it_matches_plain_vectors_and_a_serial_mean,
    values_that_are_not_finite_stay_on_their_rank,
    the_version_1_drift_opens,
);

fn outer(codec: &str, local_steps: u64) -> CompressedOptimizerConfig {
    small_config(codec)
        .with_method(Method::Outer)
        .with_local_steps(local_steps)
}

/// From the largest down, so that tensor number `i` is fragment `i`.
const LENS: [usize; 3] = [70, 50, 33];
const RANKS: usize = 3;
const RATE: f32 = 0.1;

fn samples(rank: usize, step: usize) -> usize {
    if (rank, step) == (2, 1) {
        0
    } else {
        1 + rank + step
    }
}

/// It depends on the weights, so that it matters where each rank stands.
fn gradient(weights: &[f32], rank: usize, step: usize) -> Vec<f32> {
    let noise = random::<f32>(weights.len(), (100 * step + rank) as u64);
    weights
        .iter()
        .zip(noise)
        .map(|(weight, noise)| weight + noise)
        .collect()
}

/// One tensor on all ranks, under SGD.
struct PlainFragment {
    serial: SerialAllReduce<f32>,
    shared: Vec<f32>,
    velocity: Vec<f32>,
    weights: Vec<Vec<f32>>,
    /// How far each rank has stepped since it last sent, and on how many samples.
    moved: Vec<(Vec<f32>, usize)>,
    mean: Option<Vec<f32>>,
    /// Each rank's weight in that mean.
    shares: Vec<f32>,
}

impl PlainFragment {
    fn new(codec: &'static str, len: usize) -> Self {
        Self {
            serial: SerialAllReduce::new(codec, 32, len, RANKS),
            shared: vec![1.0; len],
            velocity: vec![0.0; len],
            weights: vec![vec![1.0; len]; RANKS],
            moved: vec![(vec![0.0; len], 0); RANKS],
            mean: None,
            shares: Vec::new(),
        }
    }

    fn step(&mut self, step: usize) {
        for rank in (0..RANKS).filter(|&rank| samples(rank, step) > 0) {
            for (index, gradient) in gradient(&self.weights[rank], rank, step).iter().enumerate() {
                self.weights[rank][index] -= RATE * gradient;
                self.moved[rank].0[index] -= RATE * gradient;
            }
            self.moved[rank].1 += samples(rank, step);
        }
    }

    fn send(&mut self) {
        let none = vec![(vec![0.0; self.shared.len()], 0); RANKS];
        let moved = std::mem::replace(&mut self.moved, none).into_iter();
        let updates: Vec<_> = moved
            .map(|(update, samples)| (Some(update), samples))
            .collect();
        let total: usize = updates.iter().map(|update| update.1).sum();
        self.shares = updates
            .iter()
            .map(|update| update.1 as f32 / total as f32)
            .collect();
        self.mean = self.serial.step(&updates);
    }

    fn land(&mut self) {
        let momentum = 0.5;
        for (index, mean) in self.mean.take().into_iter().flatten().enumerate() {
            self.velocity[index] = momentum * self.velocity[index] + mean;
            self.shared[index] += mean + momentum * self.velocity[index];
            for rank in 0..RANKS {
                let factor = (RANKS as f32).min(1.25 / self.shares[rank]);
                let held_back = factor * self.serial.senders[rank][index];
                self.weights[rank][index] =
                    self.shared[index] + held_back + self.moved[rank].0[index];
            }
        }
    }
}

fn it_matches_plain_vectors_and_a_serial_mean(device: &Device) {
    const STEPS: usize = 13;
    // With 7 local steps the three fragments leave after steps 2, 4 and 7.
    let turn = |step: usize| [2, 4, 0].iter().position(|&turn| (step + 1) % 7 == turn);
    // On a GPU, rounding can tip a value into the next cell.
    let codecs: &[_] = if is_exact(device) {
        &["none", "1bit", "topk:0.1"]
    } else {
        &["none"]
    };
    // By default a fragment lands after one step, and at the latest when the next one leaves.
    let landings: [(u64, &[usize]); 3] = [(0, &[3, 5, 1]), (2, &[4, 6, 2]), (9, &[4, 0, 2])];
    for (&codec, (overlap, landings)) in codecs.iter().zip(landings) {
        let config = outer(codec, 7).with_overlap_steps(overlap);
        let histories = run_threads(RANKS, |worker| {
            let (mut optim, mut model) = (sgd(&config, &worker), Bag::new(&LENS, device));
            let (rank, mut history) = (worker.rank(), Vec::new());
            for step in 0..STEPS {
                let of = |weights: Vec<f32>| Some(gradient(&weights, rank, step));
                let gradients: Vec<_> = model.weights().into_iter().map(of).collect();
                let gradients = model.gradients(&gradients);
                model =
                    optim.step_weighted(f64::from(RATE), model, gradients, samples(rank, step))?;
                history.push(model.weights());
            }
            history.push(optim.flush(0.0, model)?.weights());
            assert_eq!(optim.stats().steps, STEPS as u64);
            Ok(history)
        })
        .unwrap();

        let mut fragments = LENS.map(|len| PlainFragment::new(codec, len));
        for step in 0..STEPS {
            for (index, fragment) in fragments.iter_mut().enumerate() {
                fragment.step(step);
                if (step + 1) % 7 == landings[index] {
                    fragment.land();
                }
                if turn(step) == Some(index) {
                    fragment.send();
                }
                for (history, expected) in histories.iter().zip(&fragment.weights) {
                    assert_close(&history[step][index], expected, 1e-4);
                }
            }
        }
        for (fragment, flushed) in fragments.iter_mut().zip(&histories[0][STEPS]) {
            fragment.land();
            fragment.send();
            fragment.land();
            assert_close(flushed, &fragment.shared, 1e-4);
        }
        assert!(
            histories
                .iter()
                .all(|history| history[STEPS] == histories[0][STEPS])
        );
    }
}

#[test]
fn an_edited_fragment_is_flushed_by_its_own_samples_too() {
    for prunes in [false, true] {
        let flushed = run_threads(2, |worker| {
            let mut optim = sgd(&outer("none", 8).with_outer_momentum(0.0), &worker);
            let mut model = Bag::new(&[3, 2], &Device::default());
            for step in 0..7 {
                // The first tensor leaves after four steps. Rank 0 has data until then, and rank 1 after.
                let samples = [[100, 0], [0, 1]][usize::from(step >= 4)][worker.rank()];
                let gradients = model.gradients(&[Some(vec![1.0f32; 3]), Some(vec![1.0; 2])]);
                model = optim.step_weighted(1.0, model, gradients, samples)?;
            }
            if prunes {
                let prune = |old: Tensor<1>| old.slice_fill(0..1, 0.0).detach().require_grad();
                model.tensors[0] = model.tensors[0].clone().map(prune);
            }
            Ok(optim.flush(0.0, model)?.weights()[0][1])
        });
        assert_eq!(flushed.unwrap(), [1.0 - 7.0; 2], "{prunes}");
    }
}

fn step(optim: &mut CompressedOptimizer, model: Bag, gradient: f32, rate: f64) -> Bag {
    let gradients = model.gradients(&[Some(vec![gradient])]);
    optim.step(rate, model, gradients).unwrap()
}

fn values_that_are_not_finite_stay_on_their_rank(device: &Device) {
    run_threads(2, |worker| {
        let config = outer("none", 2).with_outer_momentum(0.0);
        let mut optim = sgd(&config.with_max_skipped_steps(2), &worker);
        let own = |good: f32, bad: f32| if worker.rank() == 1 { bad } else { good };
        let mut model = step(&mut optim, Bag::new(&[1], device), own(3.0, f32::NAN), 1.0);
        assert_eq!(optim.last_skip().is_some(), worker.rank() == 1);

        // Rank 0 has gone 6 in two steps, and rank 1 has gone 12 in one.
        model = step(&mut optim, model, own(3.0, 12.0), 1.0);
        model = optim.flush(0.0, model)?;
        assert_close(&model.weights()[0], &[1.0 - (2.0 * 6.0 + 12.0) / 3.0], 1e-5);

        // Rank 1's weights overflow, so only rank 0's step counts.
        model = step(&mut optim, model, own(1e-30, 1e10), 1e30);
        model = optim.flush(0.0, model)?;
        assert_close(&model.weights()[0], &[-8.0], 1e-5);
        assert_eq!(optim.last_skip().is_some(), worker.rank() == 1);
        assert_eq!(optim.stats().skipped_steps, 2 * worker.rank() as u64);

        for _ in 0..2 {
            model = step(&mut optim, model, f32::NAN, 1.0);
        }
        let gradients = model.gradients(&[Some(vec![f32::NAN])]);
        let failed = optim.step(1.0, model, gradients).unwrap_err();
        assert!(matches!(failed.error(), Error::Diverged { steps: 3, .. }));
        let model = optim.flush(0.0, failed.into_model())?;
        assert_close(&model.weights()[0], &[-8.0], 1e-5);
        Ok(())
    })
    .unwrap();
}

/// The fixture is from 5 steps on 2 ranks, with a fragment on its way. The expected weights are from
/// the same run without a save.
fn the_version_1_drift_opens(device: &Device) {
    let finish = |optim: &mut CompressedOptimizer, mut model: Net, rank| {
        // Dense, so that no backend's rounding can flip a code.
        optim.set_compression(burn_compress::Compression::none());
        for step in 5..8 {
            let gradients = model.gradients(rank, step);
            model = optim.step(0.01, model, gradients).unwrap();
        }
        let flushed = optim.flush(0.0, model).unwrap();
        bits(&flushed)
            .into_iter()
            .map(f32::from_bits)
            .collect::<Vec<_>>()
    };
    let expected = std::fs::read(fixture("drift_v1_step_8.json")).unwrap();
    let expected: Vec<f32> = serde_json::from_slice(&expected).unwrap();
    run_threads(2, |worker| {
        let config = outer("1bit", 7).with_overlap_steps(2);
        let mut optim = sgd(&config.with_outer_momentum(1.0 - 0.5f64.sqrt()), &worker);
        let (model, _) =
            optim.load_checkpoint::<_, usize>(fixture("drift_v1"), Net::lazy(device))?;
        assert_close(&finish(&mut optim, model, worker.rank()), &expected, 1e-4);
        Ok(())
    })
    .unwrap();
}

#[cfg(feature = "flex")]
mod on_a_cpu {
    use std::ops::Range;
    use std::sync::{Arc, RwLock};

    use burn::config::Config;
    use burn::optim::{AdamConfig, GradientsParams};
    use burn_compress::{Compression, Worker};
    use tempfile::TempDir;

    use super::*;
    use crate::support::{CODECS, adam, setting};
    use crate::transports::{Phase, cut_at, run_tapped, run_with_two_taps, untouched};

    fn bag() -> Bag {
        Bag::new(&LENS, &Device::flex())
    }

    fn train(
        optim: &mut CompressedOptimizer,
        model: Bag,
        worker: &Worker,
        steps: Range<usize>,
    ) -> Bag {
        steps.fold(model, |model, step| {
            let gradients = model.random_gradients(worker.rank(), step);
            optim.step(1.0, model, gradients).unwrap()
        })
    }

    /// Where plain SGD at rate 1 on the mean gradients ends.
    fn dense_weights(ranks: usize, steps: usize) -> Vec<f32> {
        let weights = run_threads(ranks, |worker| {
            let mut optim = sgd(&small_config("none"), &worker);
            Ok(train(&mut optim, bag(), &worker, 0..steps)
                .weights()
                .concat())
        });
        weights.unwrap().remove(0)
    }

    #[test]
    fn it_resumes_from_every_step_with_every_codec() {
        const STEPS: usize = 9;
        for (number, codec) in CODECS
            .into_iter()
            .chain(crate::support::MATRIX_CODECS)
            .enumerate()
        {
            let (config, folder) = (outer(codec, [6, 1, 3][number % 3]), TempDir::new().unwrap());
            let run = |is_broken: bool| {
                run_threads(2, |worker| {
                    let (mut optim, mut model) =
                        (adam(&config, &worker), Net::fixed(&Device::flex()));
                    for step in 0..STEPS {
                        let gradients = model.gradients(worker.rank(), step);
                        model = optim.step(0.05, model, gradients)?;
                        if is_broken {
                            optim.save_checkpoint(&folder, &model, &())?;
                            optim = adam(&config, &worker);
                            let fresh = Net::fixed(&Device::flex());
                            (model, _) = optim.load_checkpoint::<_, ()>(&folder, fresh)?;
                        }
                    }
                    Ok([bits(&model), bits(&optim.flush(0.0, model)?)])
                })
                .unwrap()
            };
            let unbroken = run(false);
            assert!(unbroken[0][0] != unbroken[1][0] && unbroken[0][1] == unbroken[1][1]);
            assert!(run(true) == unbroken, "{codec}");
        }
    }

    #[test]
    fn other_ranks_and_settings_get_the_saved_steps_and_residuals() {
        let config = |codec, local_steps| outer(codec, local_steps).with_outer_momentum(0.0);
        // Twice the ranks take each saved one twice. After a flush, any number loses nothing.
        for (ranks, flushes) in [(2, false), (4, false), (1, true), (3, true)] {
            let folder = TempDir::new().unwrap();
            run_threads(2, |worker| {
                let mut optim = sgd(&config("1bit", 6), &worker);
                let mut model = train(&mut optim, bag(), &worker, 0..9);
                if flushes {
                    model = optim.flush(0.0, model)?;
                }
                Ok(optim.save_checkpoint(&folder, &model, &())?)
            })
            .unwrap();
            run_threads(ranks, |worker| {
                let mut optim = sgd(&config("none", 2), &worker);
                let (model, _) = optim.load_checkpoint::<_, ()>(&folder, bag())?;
                let zeros = model.gradients(&LENS.map(|len| Some(vec![0.0f32; len])));
                let model = optim.step(1.0, model, zeros)?;
                let weights = optim.flush(0.0, model)?.weights().concat();
                assert_close(&weights, &dense_weights(2, 9), 1e-4);
                Ok(())
            })
            .unwrap();
        }
    }

    #[test]
    fn no_step_waits_for_the_link_until_the_overlap_is_over() {
        let gate = Arc::new(RwLock::new(()));
        let tap = |first_held: usize| {
            let gate = Arc::clone(&gate);
            move |_, exchange, _: &mut [Vec<u8>]| {
                drop((exchange >= first_held).then(|| gate.read()));
                Ok(())
            }
        };
        let barrier = std::sync::Barrier::new(2);
        // The first small exchange is that of `init`.
        let results = run_with_two_taps(2, tap(1), tap(0), |worker| {
            let mut optim = sgd(&outer("1bit", 12).with_overlap_steps(3), &worker);
            let closed = (worker.rank() == 0).then(|| gate.write());
            barrier.wait();
            let model = train(&mut optim, bag(), &worker, 0..6);
            barrier.wait();
            drop(closed);
            let model = train(&mut optim, model, &worker, 6..14);
            optim.flush(0.0, model).unwrap().weights()
        });
        let at_full_speed = run_with_two_taps(2, untouched, untouched, |worker| {
            let mut optim = sgd(&outer("1bit", 12).with_overlap_steps(3), &worker);
            let model = train(&mut optim, bag(), &worker, 0..14);
            optim.flush(0.0, model).unwrap().weights()
        });
        assert_eq!(results, at_full_speed);
    }

    #[test]
    fn each_value_crosses_once_in_a_round_and_counts_for_all_its_steps() {
        let stats = |config: CompressedOptimizerConfig| {
            let all = run_threads(2, |worker| {
                let (mut optim, model) =
                    (sgd(&config, &worker), Bag::new(&[4096; 8], &Device::flex()));
                let model = train(&mut optim, model, &worker, 0..40);
                optim.flush(0.0, model)?;
                Ok(optim.stats())
            });
            all.unwrap().remove(0)
        };
        let (dense, ours) = (stats(small_config("none")), stats(outer("none", 8)));
        // Five rounds, and the flush.
        let model_bytes = 4.0 * 8.0 * 4096.0;
        assert_close(&[ours.bytes_sent as f64 / model_bytes], &[6.0], 0.02);
        assert_close(
            &[ours.dense_bytes as f64 / dense.bytes_sent as f64],
            &[1.0],
            0.001,
        );
    }

    #[test]
    fn a_failed_exchange_shows_at_its_landing_and_loses_nothing() {
        for phase in Phase::ALL {
            run_tapped(2, cut_at(phase.of_step(1)), |worker| {
                let mut optim = sgd(&outer("1bit", 6).with_outer_momentum(0.0), &worker);
                let model = train(&mut optim, bag(), &worker, 0..4);
                let gradients = model.random_gradients(worker.rank(), 4);
                let failed = optim.step(1.0, model.clone(), gradients).unwrap_err();
                assert_mentions(&failed, &["cable cut"]);
                assert_eq!(failed.into_model().weights(), model.weights());

                let model = train(&mut optim, model, &worker, 4..9);
                optim.set_compression(Compression::none());
                let weights = optim.flush(0.0, model).unwrap().weights().concat();
                assert_close(&weights, &dense_weights(2, 9), 1e-4);
            });
        }
    }

    #[test]
    fn a_missing_broadcast_and_another_model_are_named() {
        run_threads(2, |worker| {
            let (mut optim, mut model) = (sgd(&outer("1bit", 1), &worker), bag());
            let shift = worker.rank() as f32;
            model.tensors[0] = model.tensors[0]
                .clone()
                .map(|ones| (ones + shift).detach().require_grad());
            let model = train(&mut optim, model, &worker, 0..2);
            let other = Bag::new(&[5], &Device::flex());
            let changed = optim.step(1.0, other, GradientsParams::new()).unwrap_err();
            assert_mentions(changed, &["changed between exchanges"]);
            assert_mentions(
                optim.broadcast(model.clone()).unwrap_err(),
                &["call `flush`"],
            );
            assert_mentions(optim.residuals().unwrap_err(), &["save_checkpoint"]);
            assert_mentions(
                optim.flush(0.0, model).unwrap_err(),
                &["weights are not the same"],
            );
            Ok(())
        })
        .unwrap();
    }

    #[test]
    fn replicas_are_compared_in_every_fragment() {
        for odd in 0..4 {
            run_threads(2, |worker| {
                let mut optim = sgd(&outer("1bit", 4), &worker);
                let mut model = Bag::new(&[40; 4], &Device::flex());
                let shift = |ones| {
                    Tensor::add_scalar(ones, worker.rank() as f32)
                        .detach()
                        .require_grad()
                };
                model.tensors[odd] = model.tensors[odd].clone().map(shift);
                let failure = (0..8).find_map(|step| {
                    let gradients = model.random_gradients(worker.rank(), step);
                    optim
                        .step(0.1, model.clone(), gradients)
                        .map(|next| model = next)
                        .err()
                });
                assert_mentions(failure.unwrap(), &["its weights are not the same"]);
                Ok(())
            })
            .unwrap();
        }
    }

    #[test]
    fn a_parameter_with_no_more_gradients_comes_to_rest() {
        run_threads(2, |worker| {
            let mut optim = sgd(&outer("1bit", 3), &worker);
            let mut model = train(&mut optim, bag(), &worker, 0..6);
            let mut history = Vec::new();
            for step in 6..18 {
                let mut gradients = model.random_values::<f32>(worker.rank(), step);
                gradients[0] = None;
                model = optim.step(1.0, model.clone(), model.gradients(&gradients))?;
                history.push(model.weights());
            }
            assert!(history[3][0] == history[11][0] && history[3][1] != history[11][1]);
            Ok(())
        })
        .unwrap();
    }

    #[test]
    fn a_rank_with_most_of_the_samples_still_converges() {
        run_threads(8, |worker| {
            let mut optim = sgd(&outer("topk:0.1", 4).with_outer_momentum(0.0), &worker);
            let mut model = Bag::new(&[64], &Device::flex());
            for _ in 0..160 {
                // The gradient of half the squared length.
                let gradients = model.gradients(&[model.weights().pop()]);
                let samples = if worker.rank() == 0 { 100 } else { 1 };
                model = optim.step_weighted(0.5, model, gradients, samples)?;
            }
            assert_close(&optim.flush(0.0, model)?.weights()[0], &[0.0; 64], 0.05);
            Ok(())
        })
        .unwrap();
    }

    #[test]
    fn a_lone_worker_is_its_inner_optimizer() {
        run_threads(1, |worker| {
            let mut optim = adam(&outer("signs", 2), &worker);
            let (mut plain, mut theirs) = (AdamConfig::new().init(), bag());
            for step in 0..5 {
                let gradients = theirs.random_gradients(0, step);
                theirs = plain.step(1.0, theirs, gradients);
            }
            let ours = train(&mut optim, bag(), &worker, 0..5);
            assert_eq!(optim.flush(0.0, ours)?.weights(), theirs.weights());
            Ok(())
        })
        .unwrap();
    }

    #[test]
    fn its_defaults_survive_a_file_and_given_values_beat_them() {
        let usual = CompressedOptimizerConfig::load_binary(br#"{ "method": "outer" }"#).unwrap();
        let given = usual
            .clone()
            .with_outer_momentum(0.0)
            .with_dense_below(1024);
        for (config, momentum, dense_below) in [(usual, 0.5, 0), (given, 0.0, 1024)] {
            let keyless = postcard::from_bytes(&postcard::to_allocvec(&config).unwrap());
            let json = serde_json::from_str(&serde_json::to_string(&config).unwrap());
            for copy in [keyless.unwrap(), json.unwrap()] {
                assert_eq!(setting(&copy, "outer_momentum"), momentum);
                assert_eq!(setting(&copy, "dense_below"), dense_below);
            }
        }
    }
}
