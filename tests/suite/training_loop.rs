//! `TrainingLoop` resumes, outlives lost ranks and stops on signals, with no code of the user's for that.

#![cfg(feature = "flex")]

use std::path::Path;
use std::sync::Barrier;
use std::time::Duration;

use burn::prelude::*;
use burn_compress::{BoxError, Checkpoints, Error, Method, TrainingLoop, Worker, run_threads};
use tempfile::TempDir;

use crate::cluster::{Cluster, Death};
use crate::job::{Net, STEPS, bits};
use crate::support::{Bag, MatrixBag, adam, assert_close, sgd, small_config};

fn in_parts(folder: &Path) -> TrainingLoop {
    let checkpoints = Checkpoints::new(folder).with_lost_parts(true);
    TrainingLoop::new().with_checkpoint_parts(checkpoints.with_background(true))
}

/// Trains until `end` steps are done, and saves. Returns the step that it began at, and the model.
fn train(
    training: TrainingLoop,
    worker: &Worker,
    end: usize,
    before_step: impl Fn(usize) -> Result<(), BoxError>,
) -> Result<Option<(usize, Vec<u32>)>, BoxError> {
    let mut optim = adam(&small_config("1bit").with_delay(true), worker);
    let model = optim.broadcast(Net::fixed(&Device::flex()))?;
    training.run(&mut optim, model, 0, |run| {
        let first = *run.progress();
        for step in first..end {
            before_step(step)?;
            run.step(0.05, run.model().gradients(worker.rank(), step), step + 1)?;
        }
        run.save()?;
        run.flush(0.05)?;
        Ok((first, bits(run.model())))
    })
}

/// Rank 0's result on three ranks.
fn quiet_run(training: impl Fn() -> TrainingLoop + Sync, end: usize) -> (usize, Vec<u32>) {
    let results = run_threads(3, |worker| train(training(), &worker, end, |_| Ok(())));
    results.unwrap().remove(0).unwrap()
}

#[test]
fn a_resumed_run_has_the_bits_of_an_unbroken_one() {
    let gathered = |folder: &Path| TrainingLoop::new().with_checkpoints(folder);
    let (_, unbroken) = quiet_run(TrainingLoop::new, STEPS);
    for training in [gathered as fn(&Path) -> TrainingLoop, in_parts] {
        let folder = TempDir::new().unwrap();
        assert_eq!(quiet_run(|| training(folder.path()), 2).0, 0);
        assert!(quiet_run(|| training(folder.path()), STEPS) == (2, unbroken.clone()));
    }
}

/// All ranks have the same gradients, so the weights show a step that is lost or taken twice. The
/// last message of the dying rank misses rank 1, which is then a step behind the others.
#[test]
fn a_rank_may_die_in_any_exchange_up_to_the_last() {
    let run = |deaths| {
        let cluster = Cluster {
            deaths,
            ..Cluster::of(&[0; 3])
        };
        cluster.run(|worker, node| {
            let mut optim = sgd(&small_config("none"), &worker);
            let model = Bag::new(&[40, 5], &Device::flex());
            let weights = TrainingLoop::new().run(&mut optim, model, 0, |run| {
                for step in *run.progress()..4 {
                    node.arm_if(step == 2);
                    run.step_weighted(0.1, run.model().random_gradients(0, step), 3, step + 1)?;
                }
                Ok(run.model().weights().concat())
            });
            (weights.ok().flatten(), node.exchanges())
        })
    };
    let (quiet, exchanges) = run(Vec::new()).remove(0);
    for after in 0..exchanges {
        let results = run(vec![Death {
            rank: 0,
            after,
            unreached: Some(1),
        }]);
        assert!(
            results[0].0.is_none() && results[1].0 == results[2].0,
            "after {after}"
        );
        assert_close(
            results[1].0.as_ref().unwrap(),
            quiet.as_ref().unwrap(),
            1e-5,
        );
    }
}

/// Steps with no gradient bring out what the residuals hold.
#[test]
fn a_rank_that_misses_the_last_step_keeps_its_residuals() {
    let plain = small_config("4bit");
    for (case, config) in [
        plain.clone(),
        plain.clone().with_delay(true),
        plain.clone().with_local_momentum(0.5),
        plain.clone().with_method(Method::Updates),
        plain.with_two_level(true),
        small_config("lowrank:2"),
    ]
    .into_iter()
    .enumerate()
    {
        // Returns the steps that the lost rank took part in, and the weights.
        let run = |after, unreached| {
            let cluster = Cluster {
                deaths: vec![Death {
                    rank: 0,
                    after,
                    unreached,
                }],
                ..Cluster::of(&[0, 0, 1, 1])
            };
            let mut results = cluster.run(|worker, node| {
                let (mut optim, mut starts) = (sgd(&config, &worker), Vec::new());
                let model = MatrixBag::new(&[[12, 20], [20, 9]], &Device::flex());
                let weights = TrainingLoop::new().run(&mut optim, model, 0, |run| {
                    starts.push(*run.progress());
                    for step in *run.progress()..40 {
                        node.arm_if(step == 1);
                        let mut values = run.model().random_values::<f32>(node.id, step);
                        if starts.len() > 1 {
                            values
                                .iter_mut()
                                .flatten()
                                .for_each(|values| values.fill(0.0));
                        }
                        run.step(1.0, run.model().gradients(&values), step + 1)?;
                    }
                    run.flush(1.0)?;
                    Ok(run.model().weights().concat())
                });
                (starts.get(1).copied(), weights.ok().flatten())
            });
            results.remove(1)
        };
        // The rank dies a little later each time, until the others count one more step.
        let first = run(0, None).0;
        let (after, whole) = (1..)
            .map(|after| (after, run(after, None)))
            .find(|(_, own)| own.0 > first)
            .unwrap();
        let missed = (0..=after + 1)
            .map(|after| run(after, Some(1)))
            .find(|own| own.0 == whole.0);
        let gaps = missed
            .unwrap()
            .1
            .unwrap()
            .into_iter()
            .zip(whole.1.unwrap())
            .map(|(a, b)| (a - b).abs());
        let largest = gaps.fold(0.0, f32::max);
        assert!(largest < 1e-3, "case {case}: {largest}");
    }
}

#[test]
fn the_survivors_rescue_their_last_step() {
    let folder = TempDir::new().unwrap();
    let run = |ranks| {
        Cluster::of(&vec![0; ranks]).run(|worker, node| {
            let mut optim = sgd(&small_config("1bit"), &worker);
            let model = Bag::new(&[40], &Device::flex());
            let first = in_parts(folder.path()).run(&mut optim, model, 0, |run| {
                let first = *run.progress();
                for step in first..3 {
                    run.step(0.1, run.model().random_gradients(node.id, step), step + 1)?;
                }
                if node.id == 2 {
                    return Err("it breaks down".into());
                }
                Ok(first)
            });
            first.ok().flatten()
        })
    };
    assert!(run(3).iter().map(Option::is_some).eq([true, true, false]));
    assert_eq!(run(2), [Some(3); 2]);
}

/// Rank 2 dies in each exchange after the last step, and its last message misses rank 1.
#[test]
fn a_loss_at_the_end_costs_no_save_and_repeats_no_finished_loop() {
    let run = |folder: &Path, deaths| {
        let cluster = Cluster {
            deaths,
            ..Cluster::of(&[0; 3])
        };
        cluster.run(|worker, node| {
            let (mut optim, mut ends) = (sgd(&small_config("none"), &worker), 0);
            let model = Bag::new(&[40], &Device::flex());
            let training = TrainingLoop::new().with_checkpoints(folder);
            let first = training.run(&mut optim, model, 0, |run| {
                let first = *run.progress();
                for step in first..2 {
                    run.step(0.1, run.model().random_gradients(0, step), step + 1)?;
                    node.arm_if(step == 1);
                    run.save()?;
                }
                ends += 1;
                Ok(first)
            });
            (first.ok().flatten(), ends, node.exchanges())
        })
    };
    let exchanges = run(TempDir::new().unwrap().path(), Vec::new())[2].2;
    for (after, unreached) in [(0, None), (1, None), (exchanges - 1, Some(1))] {
        let folder = TempDir::new().unwrap();
        let results = run(
            folder.path(),
            vec![Death {
                rank: 2,
                after,
                unreached,
            }],
        );
        for (first, ends, _) in &results[..2] {
            assert!(first.is_some() && *ends == 1, "after {after}: {results:?}");
        }
        assert_eq!(
            run(folder.path(), Vec::new())[0].0,
            Some(2),
            "after {after}"
        );
    }
}

#[test]
fn a_loss_is_survived_though_the_loop_wraps_its_error() {
    let sizes = Cluster::of(&[0; 3]).run(|worker, node| {
        let mut optim = sgd(&small_config("none"), &worker);
        let size = TrainingLoop::new().run(&mut optim, Bag::new(&[40], &Device::flex()), 0, |_| {
            if node.id == 2 {
                return Err("it breaks down".into());
            }
            worker
                .barrier()
                .map_err(|error| format!("cannot validate: {error}"))?;
            Ok(worker.size())
        });
        size.ok().flatten()
    });
    assert_eq!(sizes, [Some(2), Some(2), None]);
}

/// Rank 0 comes to the exchange only once rank 1 has given up on it, so no rank is ever lost.
#[test]
fn an_exchange_that_keeps_failing_ends_the_loop() {
    let has_timed_out = Barrier::new(2);
    let calls = Cluster::of(&[0; 2]).run(|worker, _| {
        let (mut optim, mut calls) = (sgd(&small_config("none"), &worker), 0);
        let ended =
            TrainingLoop::new().run(&mut optim, Bag::new(&[40], &Device::flex()), 0, |_| {
                calls += 1;
                let mut met = Ok(());
                if worker.rank() == 1 {
                    worker.set_timeout(Duration::from_millis(20));
                    met = worker.barrier();
                    worker.set_timeout(Duration::from_secs(60));
                }
                has_timed_out.wait();
                Ok(met
                    .and_then(|()| worker.barrier())
                    .and_then(|()| worker.barrier())?)
            });
        assert!(matches!(
            ended.unwrap_err().downcast_ref(),
            Some(Error::Comm(_))
        ));
        calls
    });
    assert_eq!(calls, [2, 2]);
}

#[test]
fn other_errors_pass_through_and_so_does_a_loss_without_fault_tolerance() {
    let errors = Cluster::of(&[0; 2]).run(|worker, node| {
        let training = TrainingLoop::new().with_fault_tolerance(node.id == 0);
        let fail = |step| match (node.id, step) {
            (0, 2) => Err(std::io::Error::other("bad sector").into()),
            _ => Ok(()),
        };
        train(training, &worker, STEPS, fail).unwrap_err()
    });
    assert!(errors[0].is::<std::io::Error>());
    assert!(matches!(errors[1].downcast_ref(), Some(Error::Comm(_))));
}

/// It runs in a process of its own, since every listening optimizer would hear the signal.
#[test]
#[cfg(unix)]
fn a_signal_stops_the_loop_and_the_next_start_loses_nothing() {
    let cast = crate::process::cast!(|role| {
        let training = || in_parts(&role.folder.join("run"));
        let stopped = run_threads(3, |worker| {
            train(training(), &worker, STEPS, |step| {
                match (worker.rank(), step) {
                    (1, 1) => Ok(signal_hook::low_level::raise(signal_hook::consts::SIGUSR1)?),
                    _ => Ok(()),
                }
            })
        });
        assert!(stopped.unwrap().iter().all(Option::is_none));
        let (first, resumed) = quiet_run(training, STEPS);
        assert!((1..STEPS).contains(&first) && resumed == quiet_run(TrainingLoop::new, STEPS).1);
        role.report("result", "resumed");
    });
    cast.succeed(&[], "any");
    assert_eq!(cast.take("result").unwrap(), "resumed");
}
