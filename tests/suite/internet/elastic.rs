//! Ranks that come and go while a `TrainingLoop` runs.

use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use burn::module::Param;
use burn::optim::{AdamConfig, GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn_compress::{
    BoxError, CompressedOptimizerConfig, Method, Rendezvous, TrainingLoop, Worker, run_iroh,
    run_threads,
};

use super::Ticket;
use crate::process::{Role, cast, signal, wait_for};
use crate::support::{assert_alike, assert_close, assert_mentions, small_config, values};

/// A job that runs through a list of sizes, and takes a few more steps at the last.
struct Plan<'a> {
    config: CompressedOptimizerConfig,
    inner: fn() -> ModuleOptimizer,
    width: usize,
    sizes: &'a [usize],
    /// It is called before each step with how many of the sizes a step has had.
    before_step: &'a (dyn Fn(&Worker, usize) -> Result<(), BoxError> + Sync),
    least_steps: usize,
    rate: f64,
    items: usize,
    seed: u64,
    folder: Option<&'a Path>,
}

impl<'a> Plan<'a> {
    fn new(config: &CompressedOptimizerConfig, sizes: &'a [usize]) -> Self {
        let inner = || AdamConfig::new().init();
        Self {
            config: config.clone(),
            inner,
            width: 200,
            sizes,
            before_step: &|_, _| Ok(()),
            least_steps: 0,
            rate: 0.01,
            items: 48,
            seed: 1,
            folder: None,
        }
    }

    /// Returns the steps and the weights, or none of either after a signal.
    fn train(&self, worker: &Worker) -> Result<(usize, Vec<f32>), BoxError> {
        let (device, mut optim) = (
            Device::flex().autodiff(),
            self.config.init((self.inner)(), worker)?,
        );
        // Nothing of a newcomer's own weights may count.
        let start = Tensor::full(
            [self.width],
            f32::from(u8::from(worker.is_joining())) * 1e3,
            &device,
        );
        let model = optim.broadcast(Param::from_tensor(start))?;
        let places = Tensor::<1, Int>::arange(0..self.width as i64, &device).float();
        let training = self
            .folder
            .into_iter()
            .fold(TrainingLoop::new(), TrainingLoop::with_checkpoints);
        let trained = training
            .with_pacing(false)
            .run(&mut optim, model, (0, 0, 5), |run| {
                loop {
                    let (step, mut met, mut left): (usize, usize, usize) = *run.progress();
                    met += usize::from(self.sizes.get(met) == Some(&worker.size()));
                    if left == 0 && step >= self.least_steps {
                        run.flush(0.01)?;
                        return Ok((step, values(run.model().val())));
                    }
                    left = left.saturating_sub(usize::from(met == self.sizes.len()));
                    (self.before_step)(worker, run.progress().1)?;
                    let items = worker
                        .shared_batches(self.items, 12)?
                        .shuffled(self.seed, step)
                        .next()
                        .unwrap();
                    let loss = |&item: &usize| {
                        (run.model().val() - (places.clone() * item as f32).sin())
                            .square()
                            .sum()
                    };
                    let loss =
                        items.iter().map(loss).reduce(Tensor::add).unwrap() / items.len() as f32;
                    let gradients = GradientsParams::from_grads(loss.backward(), run.model());
                    run.step_weighted(self.rate, gradients, items.len(), (step + 1, met, left))?;
                }
            })?;
        Ok(trained.unwrap_or_default())
    }

    /// The weights of one rank after so many steps.
    fn alone(&self, least_steps: usize) -> Vec<f32> {
        let plan = Plan {
            least_steps,
            inner: self.inner,
            ..Plan::new(&self.config, &[1])
        };
        run_threads(1, |worker| plan.train(&worker))
            .unwrap()
            .remove(0)
            .1
    }
}

type Outcome = burn_compress::Result<Vec<(usize, Vec<f32>)>>;

fn launch<'a>(rendezvous: &Rendezvous, plan: impl Fn() -> Plan<'a> + Sync) -> Outcome {
    run_iroh(rendezvous, |worker| plan().train(&worker))
}

#[test]
fn a_rank_joins_and_the_first_leaves_under_every_method() {
    let dense = small_config("none");
    let outer = small_config("scaled3")
        .with_method(Method::Outer)
        .with_local_steps(4);
    let others = [
        small_config("default"),
        small_config("lowrank:1")
            .with_delay(true)
            .with_delayed_agreement(true),
        small_config("scaled3").with_sharding(true),
        small_config("1bit")
            .with_method(Method::OneBitAdam)
            .with_dense_warmup(3),
        small_config("4bit")
            .with_method(Method::Updates)
            .with_local_steps(3),
    ];
    for (case, config) in [dense, outer].iter().chain(&others).enumerate() {
        let (ticket, has_begun) = (Ticket::new(), AtomicBool::new(false));
        let before_step = |worker: &Worker, met| {
            has_begun.store(true, Relaxed);
            match (met, worker.rank()) {
                (2, 0) if worker.size() == 4 => Err("the first rank leaves".into()),
                _ => Ok(()),
            }
        };
        let plan = || {
            let plan = Plan {
                before_step: &before_step,
                ..Plan::new(config, &[3, 4, 3])
            };
            Plan {
                inner: if case == 5 {
                    || SgdConfig::new().init()
                } else {
                    plan.inner
                },
                ..plan
            }
        };
        let results = std::thread::scope(|scope| {
            let first = scope.spawn(|| launch(&ticket.lead(3).with_local_ranks(3), plan));
            wait_for(|| has_begun.load(Relaxed).then_some(()));
            [
                launch(&ticket.join(), plan).unwrap(),
                first.join().unwrap().unwrap(),
            ]
            .concat()
        });
        assert_eq!(results.len(), 3);
        assert_alike(&results);
        let (steps, weights) = &results[0];
        assert!(
            weights.iter().all(|weight| weight.abs() < 5.0),
            "{config:?}"
        );
        if case == 0 {
            assert_close(weights, &plan().alone(*steps), 1e-3);
        }
    }
}

#[test]
fn a_rank_that_does_not_fit_is_refused_and_the_job_goes_on() {
    let (ticket, config, has_begun) = (Ticket::new(), small_config("none"), AtomicBool::new(false));
    let before_step = |_: &Worker, _| {
        has_begun.store(true, Relaxed);
        Ok(())
    };
    let plan = || Plan {
        before_step: &before_step,
        ..Plan::new(&config, &[1, 2])
    };
    std::thread::scope(|scope| {
        let first = scope.spawn(|| launch(&ticket.lead(1), plan));
        wait_for(|| has_begun.load(Relaxed).then_some(()));
        let without_loop = run_iroh(&ticket.join(), |worker| {
            let mut optim = crate::support::sgd(&config, &worker);
            let model = Param::from_tensor(Tensor::<1>::zeros([200], &Device::flex().autodiff()));
            Ok(optim.step(0.1, model, GradientsParams::new()).map(drop)?)
        });
        let folder = tempfile::tempdir().unwrap();
        let refusals = [
            (
                launch(&ticket.join(), || Plan {
                    folder: Some(folder.path()),
                    ..plan()
                })
                .err(),
                "checkpoints",
            ),
            (
                launch(&ticket.join(), || Plan {
                    width: 100,
                    ..plan()
                })
                .err(),
                "the model's parameters",
            ),
            (
                launch(&ticket.join(), || Plan {
                    config: small_config("4bit"),
                    ..plan()
                })
                .err(),
                "settings",
            ),
            (
                launch(&ticket.join(), || Plan {
                    inner: || SgdConfig::new().init(),
                    ..plan()
                })
                .err(),
                "another optimizer",
            ),
            (
                launch(&ticket.join(), || Plan {
                    rate: 0.02,
                    ..plan()
                })
                .err(),
                "learning rates",
            ),
            (
                launch(&ticket.join(), || Plan {
                    items: 47,
                    ..plan()
                })
                .err(),
                "deals 47 samples",
            ),
            (
                launch(&ticket.join(), || Plan { seed: 2, ..plan() }).err(),
                "with seed 2, not",
            ),
            (without_loop.err(), "`TrainingLoop`"),
            (
                run_iroh(&ticket.join(), |worker| Ok(worker.mean([1.0], 1)?)).err(),
                "had started before",
            ),
        ];
        let results = [
            launch(&ticket.join(), plan).unwrap(),
            first.join().unwrap().unwrap(),
        ]
        .concat();
        refusals
            .into_iter()
            .for_each(|(error, cause)| assert_mentions(error.expect(cause), &[cause]));
        assert_alike(&results);
        assert_close(&results[0].1, &plan().alone(results[0].0), 1e-3);
    });
}

/// Only heartbeats can find these, and the step's timeout is longer than the test would wait.
#[test]
#[cfg(unix)]
fn a_first_rank_that_is_killed_or_frozen_is_left_behind_and_returns() {
    const SIZES: [usize; 5] = [3, 2, 3, 2, 3];
    let config = small_config("none");
    let patient =
        |rendezvous: Rendezvous| rendezvous.with_timeout(std::time::Duration::from_secs(3600));
    let cast = cast!(|role: &Role| {
        let results = launch(
            &patient(Ticket::at(role.folder.join("ticket")).lead(3)),
            || Plan::new(&config, &SIZES),
        );
        role.report("weights", format!("{:?}", results.unwrap()[0]));
    });
    let (ticket, stage) = (Ticket::at(cast.folder().join("ticket")), Mutex::new(0));
    let before_step = |_: &Worker, met| {
        *stage.lock().unwrap() = met;
        // The others would take thousands of steps while a process starts.
        std::thread::sleep(std::time::Duration::from_millis(10));
        Ok(())
    };
    let plan = || Plan {
        before_step: &before_step,
        ..Plan::new(&config, &SIZES)
    };
    let reach = |wanted| wait_for(|| (*stage.lock().unwrap() >= wanted).then_some(()));
    std::thread::scope(|scope| {
        let mut first = cast.start(&[], "first");
        let others = scope.spawn(|| launch(&patient(ticket.join()).with_local_ranks(2), plan));
        reach(1);
        first.child.kill().unwrap();
        reach(2);
        let again = cast.start(&[], "again");
        reach(3);
        signal("STOP", again.child.id());
        reach(4);
        signal("CONT", again.child.id());
        let results = others.join().unwrap().unwrap();
        assert_alike(&results);
        assert_eq!(
            wait_for(|| cast.take("weights")),
            format!("{:?}", results[0])
        );
        assert_close(&results[0].1, &plan().alone(results[0].0), 1e-3);
    });
}

#[test]
#[cfg(unix)]
fn a_signal_to_one_of_two_stops_only_that_one() {
    let config = small_config("none");
    let cast = cast!(|role: &Role| {
        let (ticket, folder) = (
            Ticket::at(role.folder.join("ticket")),
            role.folder.join("run"),
        );
        let before_step = |_: &Worker, _| {
            role.report("training", "");
            Ok(())
        };
        let plan = || Plan {
            folder: Some(&folder),
            before_step: &before_step,
            ..Plan::new(&config, &[2, 1])
        };
        let results = launch(
            &if role.name == "first" {
                ticket.lead(2)
            } else {
                ticket.join()
            },
            plan,
        );
        role.report(
            &role.name,
            serde_json::to_string(&results.unwrap()[0]).unwrap(),
        );
    });
    let [first, _second] = ["first", "second"].map(|role| cast.start(&[], role));
    wait_for(|| cast.take("training"));
    // Both listen once a step is done.
    (0..4).for_each(|_| drop(wait_for(|| cast.take("training"))));
    signal("TERM", first.child.id());
    assert_eq!(wait_for(|| cast.take("first")), "[0,[]]");
    let (steps, weights): (usize, Vec<f32>) =
        serde_json::from_str(&wait_for(|| cast.take("second"))).unwrap();
    assert_close(&weights, &Plan::new(&config, &[1]).alone(steps), 1e-3);
}

#[test]
fn a_late_rank_that_strays_after_another_has_come_is_the_one_to_leave() {
    let (ticket, config, stage) = (Ticket::new(), small_config("none"), Mutex::new(0));
    let before_step = |_: &Worker, met| {
        *stage.lock().unwrap() = met;
        Ok(())
    };
    let stray =
        |worker: &Worker, met| Ok((met == 3).then(|| worker.barrier()).transpose().map(drop)?);
    let plan = || Plan {
        before_step: &before_step,
        ..Plan::new(&config, &[1, 2, 3, 2])
    };
    let reach = |wanted| wait_for(|| (*stage.lock().unwrap() >= wanted).then_some(()));
    std::thread::scope(|scope| {
        let first = scope.spawn(|| launch(&ticket.lead(1), plan));
        reach(1);
        let bad = scope.spawn(|| {
            launch(&ticket.join(), || Plan {
                before_step: &stray,
                ..plan()
            })
        });
        reach(2);
        let results = [
            launch(&ticket.join(), plan).unwrap(),
            first.join().unwrap().unwrap(),
        ]
        .concat();
        assert_mentions(bad.join().unwrap().unwrap_err(), &["called barrier"]);
        assert_alike(&results);
        assert_close(&results[0].1, &plan().alone(results[0].0), 1e-3);
    });
}

#[test]
#[cfg(unix)]
fn a_rank_that_waits_for_a_lost_majority_has_saved_and_ends_on_a_signal() {
    let config = small_config("none");
    let cast = cast!(|role: &Role| {
        let ticket = Ticket::at(role.folder.join("ticket"));
        let before_step = |_: &Worker, met| {
            if met > 0 {
                role.report(&role.name, "");
            }
            Ok(())
        };
        let folder = role.folder.join(&role.name).with_extension("run");
        let plan = || Plan {
            folder: Some(&folder),
            before_step: &before_step,
            ..Plan::new(&config, &[2, 1])
        };
        let result = launch(
            &if role.name == "first" {
                ticket.lead(2)
            } else {
                ticket.join()
            },
            plan,
        );
        role.report("error", result.unwrap_err());
    });
    let [mut first, second] = ["first", "second"].map(|role| cast.start(&[], role));
    wait_for(|| cast.take("second"));
    first.child.kill().unwrap();
    first.child.wait().unwrap();
    signal("INT", second.child.id());
    assert_mentions(
        wait_for(|| cast.take("error")),
        &["a signal has ended the wait"],
    );

    // Only a run that goes on from that step has met both sizes.
    let folder = cast.folder().join("second.run");
    let before_step = |_: &Worker, met| match met {
        0 => Err("it has started afresh".into()),
        _ => Ok(()),
    };
    let plan = || Plan {
        folder: Some(&folder),
        before_step: &before_step,
        ..Plan::new(&config, &[2, 1])
    };
    let (steps, weights) = (run_threads(1, |worker| plan().train(&worker)).unwrap()).remove(0);
    assert_close(&weights, &plan().alone(steps), 1e-3);
}
