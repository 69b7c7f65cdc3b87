//! Ranks that die at any moment. The others go on, with the same bits, from the last committed step.

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_compress::{CompressedOptimizer, Error, Result, Worker};
#[cfg(feature = "flex")]
use {
    crate::support::small_config,
    burn_compress::{CompressedOptimizerConfig, Method},
};

use crate::backward::{Stack, in_waves};
use crate::cluster::{Cluster, Death};
use crate::job::bits;
use crate::support::adam;

/// Takes steps until so many are done, and flushes.
pub fn survive<M: Module>(
    optim: &mut CompressedOptimizer,
    (mut model, steps): (M, usize),
    mut gradients: impl FnMut(&mut CompressedOptimizer, &M, usize) -> Result<GradientsParams>,
) -> Result<M> {
    let mut done = 0;
    while done <= steps {
        let result = if done == steps {
            optim.flush(0.01, model.clone()).map_err(Error::from)
        } else {
            gradients(optim, &model, done)
                .and_then(|grads| Ok(optim.step(0.01, model.clone(), grads)?))
        };
        (model, done) = match result {
            Ok(model) => (model, done + 1),
            Err(Error::Comm(_)) => optim.recover(model, &done)?,
            Err(error) => return Err(error),
        };
    }
    Ok(model)
}

/// Five overlapped steps.
pub fn train_stack(
    worker: &Worker,
    device: &Device,
    mut before_step: impl FnMut(usize),
) -> Result<Vec<u32>> {
    let mut optim = adam(&in_waves("1bit"), worker);
    let model = survive(&mut optim, (Stack::new(device), 5), |optim, model, step| {
        before_step(step);
        optim.backward(
            model.loss(&[0, 1, 2, 3], 10 * step + worker.rank(), false),
            model,
        )
    })?;
    Ok(bits(&model))
}

#[cfg(feature = "flex")]
pub fn methods() -> Vec<CompressedOptimizerConfig> {
    let local = |method| small_config("1bit").with_method(method).with_local_steps(2);
    vec![
        small_config("1bit").with_local_momentum(0.5),
        small_config("lowrank:1"),
        small_config("1bit").with_two_level(true),
        small_config("signs").with_delay(true),
        small_config("1bit")
            .with_delay(true)
            .with_delayed_agreement(true),
        small_config("1bit")
            .with_method(Method::OneBitAdam)
            .with_dense_warmup(2),
        local(Method::Updates).with_outer_momentum(0.5),
        local(Method::Outer),
    ]
}

/// Seven plain steps.
#[cfg(feature = "flex")]
pub fn train_under(
    config: &CompressedOptimizerConfig,
    worker: &Worker,
    before_step: impl Fn(usize),
) -> Result<Vec<u32>> {
    let start = (Stack::new(&Device::flex()), 7);
    let model = survive(&mut adam(config, worker), start, |_, model, step| {
        before_step(step);
        let loss = model.loss(&[0, 1], 10 * step + worker.rank(), false);
        Ok(GradientsParams::from_grads(loss.backward(), model))
    })?;
    Ok(bits(&model))
}

fn survivors_go_on(device: &Device) {
    let deaths = vec![Death {
        rank: 0,
        after: 4,
        unreached: None,
    }];
    let cluster = Cluster {
        deaths,
        ..Cluster::of(&[0; 3])
    };
    let results = cluster.run(|worker, node| {
        let result = train_stack(&worker, device, |step| node.arm_if(step == 2));
        result.ok().map(|bits| (bits, worker.rank(), worker.size()))
    });
    let bits = results[1].clone().unwrap().0;
    assert!(results == [None, Some((bits.clone(), 0, 2)), Some((bits, 1, 2))]);
}

on_every_backend!(survivors_go_on);

#[cfg(feature = "flex")]
mod on_flex {
    use std::sync::Barrier;
    use std::time::Duration;

    use burn_compress::run_threads;

    use super::*;
    use crate::support::{Bag, assert_close, assert_mentions, sgd};
    use crate::transports::{run_tapped, untouched};

    const STEPS: usize = 7;

    /// Kills a rank after each exchange of two steps. `run` takes a
    /// closure that it calls before each step.
    fn kill_in_every_phase<T: Send + PartialEq>(
        run: impl Fn(&Worker, &dyn Fn(usize)) -> Result<T> + Sync,
        mut check: impl FnMut(&T),
    ) {
        let hosts = [0, 0, 1, 1];
        let count = Cluster::of(&hosts).run(|worker, node| {
            let count = std::cell::Cell::new(0);
            let note = |step| match step {
                2 => node.arm_if(true),
                4 => count.set(node.exchanges()),
                _ => {}
            };
            run(&worker, &note).unwrap();
            count.get()
        });
        assert!(count[0] >= 2);
        for after in 0..count[0] {
            for (rank, unreached) in [(0, None), (0, Some(1)), (2, Some(0))] {
                let deaths = vec![Death {
                    rank,
                    after,
                    unreached,
                }];
                let mut results = Cluster {
                    deaths,
                    ..Cluster::of(&hosts)
                }
                .run(|worker, node| {
                    let arm = |step| node.arm_if(step == 2);
                    run(&worker, &arm).map(|result| (result, worker.size()))
                });
                assert!(results.remove(rank).is_err());
                let results: Vec<_> = results.into_iter().map(Result::unwrap).collect();
                let is_alike = |(own, size): &(T, usize)| *own == results[0].0 && *size == 3;
                assert!(results.iter().all(is_alike), "rank {rank} after {after}");
                check(&results[0].0);
            }
        }
    }

    #[test]
    fn under_every_method_the_survivors_end_bit_identical() {
        for config in methods() {
            let run = |worker: &Worker, before_step: &dyn Fn(usize)| {
                train_under(&config, worker, before_step)
            };
            kill_in_every_phase(run, |_| {});
        }
    }

    #[test]
    fn so_they_do_in_the_middle_of_a_backward_pass() {
        kill_in_every_phase(
            |worker, before_step| train_stack(worker, &Device::flex(), before_step),
            |_| {},
        );
    }

    /// All ranks have the same gradients, so the mean does not depend on who is left.
    #[test]
    fn no_step_is_lost_or_taken_twice() {
        let local = |method| {
            small_config("none")
                .with_method(method)
                .with_local_steps(3)
                .with_outer_momentum(0.0)
        };
        for config in [
            small_config("none"),
            local(Method::Updates),
            local(Method::Outer),
        ] {
            let run = |worker: &Worker, before_step: &dyn Fn(usize)| {
                let start = (Bag::new(&[40, 5], &Device::flex()), STEPS);
                let model = survive(&mut sgd(&config, worker), start, |_, model, step| {
                    before_step(step);
                    Ok(model.random_gradients(0, step))
                })?;
                Ok(model.weights().concat())
            };
            let alone = Cluster::of(&[0]).run(|worker, _| run(&worker, &|_| {}).unwrap());
            kill_in_every_phase(run, |weights| assert_close(weights, &alone[0], 1e-5));
        }
    }

    #[test]
    fn the_survivors_residuals_are_still_delivered() {
        let results = run_threads(3, |worker| {
            let mut optim = sgd(&small_config("1bit"), &worker);
            let model = Bag::new(&[300], &Device::flex());
            let gradients = model.random_gradients(worker.rank(), 0);
            let model = optim.step(1.0, model, gradients)?;
            let unsent = serde_json::to_value(optim.residuals()?)?;
            if worker.rank() == 1 {
                return Err("it breaks down".into());
            }
            worker.barrier().unwrap_err();
            let (model, ()) = optim.recover(model, &())?;
            optim.set_compression("none".parse()?);
            let means = optim.reduce(&model, model.gradients(&[Some(vec![0f32; 300])]))?;
            Ok((
                unsent,
                model.read::<f32>(&means.unwrap()).remove(0).unwrap(),
            ))
        })
        .unwrap();
        let mut expected = vec![0f32; 300];
        for (unsent, _) in &results {
            let entry = &unsent["parameters"][0];
            for (key, start) in [
                ("sender", 0),
                ("owner", entry["owner_start"].as_u64().unwrap()),
            ] {
                let bytes: Vec<u8> = serde_json::from_value(entry[key].clone()).unwrap();
                let values = bytemuck::pod_collect_to_vec::<u8, f32>(&bytes);
                (expected[start as usize..].iter_mut().zip(values))
                    .for_each(|(sum, value)| *sum += value);
            }
        }
        assert_eq!(results.len(), 2);
        assert_close(&results[0].1, &expected, 1e-6);
    }

    #[test]
    fn a_second_death_during_the_recovery_is_survived_too() {
        for after in 1..16 {
            let death = |rank, after| Death {
                rank,
                after,
                unreached: None,
            };
            let cluster = Cluster {
                deaths: vec![death(3, 0), death(0, after)],
                ..Cluster::of(&[0; 4])
            };
            let results = cluster.run(|worker, node| {
                train_stack(&worker, &Device::flex(), |step| node.arm_if(step == 1)).ok()
            });
            assert!(
                results[1].is_some()
                    && results == [None, results[1].clone(), results[1].clone(), None]
            );
        }
    }

    #[test]
    fn a_silent_thread_is_left_out_and_cannot_come_back() {
        let all_done = Barrier::new(3);
        let results = Cluster::of(&[0; 3]).run(|worker, node| {
            let mut optim = sgd(&small_config("1bit"), &worker);
            let model = Bag::new(&[40], &Device::flex());
            if node.id == 1 {
                all_done.wait();
            }
            worker.set_timeout(Duration::from_secs(2));
            worker.barrier().unwrap_err();
            let result = optim.recover(model, &()).map(|_| worker.size());
            if node.id != 1 {
                all_done.wait();
            }
            result.map_err(|error| error.to_string())
        });
        assert_eq!([&results[0], &results[2]], [&Ok(2); 2]);
        assert_mentions(results[1].as_ref().unwrap_err(), &["gone on without it"]);
    }

    #[test]
    fn other_optimizers_of_the_worker_must_recover_too() {
        run_threads(3, |worker| {
            let [mut first, mut second] = [(); 2].map(|()| sgd(&small_config("1bit"), &worker));
            let model = Bag::new(&[40], &Device::flex());
            if worker.rank() == 2 {
                return Err("it breaks down".into());
            }
            let (model, ()) = first.recover(model, &())?;
            let refused = second.reduce(&model, model.random_gradients(0, 0));
            assert_mentions(refused.unwrap_err(), &["3 ranks", "recover"]);
            let (model, ()) = second.recover(model, &())?;
            Ok(second
                .reduce(&model, model.random_gradients(0, 0))
                .map(drop)?)
        })
        .unwrap();
    }

    #[test]
    fn a_transport_that_cannot_shrink_says_so() {
        let errors = run_tapped(2, untouched, |worker| {
            let (mut optim, model) = (
                sgd(&small_config("1bit"), &worker),
                Bag::new(&[4], &Device::flex()),
            );
            (worker.rank() == 0).then(|| optim.recover(model, &()).unwrap_err().to_string())
        });
        assert_mentions(errors[0].as_ref().unwrap(), &["cannot go on"]);
    }
}
