//! A resume on other ranks or under another method, and a recovery, count each rank's work once.

#![cfg(feature = "flex")]

use std::path::{Path, PathBuf};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamConfig, AdamWConfig, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn_compress::{
    Checkpoints, CommError, Communicator, CompressedOptimizerConfig, Error, Method,
    ThreadCommunicator, run_threads,
};
use tempfile::TempDir;

use crate::cluster::{Cluster, Death};
use crate::state::{Quantizer, declared};
use crate::support::{Bag, adam, assert_close, assert_mentions, fixture, sgd, small_config};
use crate::transports::run_wrapped;

fn bag() -> Bag {
    Bag::new(&[64, 40, 3], &Device::flex())
}

/// Resumes or starts, takes `steps` of its own, and saves. Returns the weights after a flush.
fn run(
    config: &CompressedOptimizerConfig,
    ranks: usize,
    folder: &Path,
    steps: usize,
    last: Option<&str>,
) -> Vec<f32> {
    let results = run_threads(ranks, |worker| {
        let mut optim = sgd(config, &worker);
        let (mut model, done) = optim.load_checkpoint::<_, ()>(folder, bag())?;
        for step in 0..steps {
            let gradients = model.random_gradients(worker.rank(), step);
            model = optim.step_weighted(0.1, model, gradients, 1 + worker.rank())?;
        }
        if done.is_none() {
            optim.save_checkpoint(folder, &model, &())?;
        }
        // Steps of zeros with no codec deliver what is left.
        if let Some(codec) = last {
            optim.set_compression(codec.parse()?);
            for _ in 0..2 {
                let zeros = model.gradients(&[64, 40, 3].map(|len| Some(vec![0.0f32; len])));
                model = optim.step_weighted(0.1, model, zeros, 1 + worker.rank())?;
            }
        }
        Ok(optim.flush(0.1, model)?.weights().concat())
    });
    results.unwrap().remove(0)
}

#[test]
fn local_steps_and_their_outer_momentum_arrive_on_any_ranks() {
    for method in [Method::Outer, Method::Updates] {
        let config = small_config("none")
            .with_method(method)
            .with_local_steps(12)
            .with_outer_momentum(0.5);
        // In some of these steps, a fragment has left and not landed.
        for steps in [3, 4, 17] {
            let folder = TempDir::new().unwrap();
            let expected = run(&config, 4, folder.path(), steps, None);
            for ranks in [2, 3, 6] {
                assert_close(
                    &run(&config, ranks, folder.path(), 0, None),
                    &expected,
                    1e-5,
                );
            }
        }
    }
}

#[test]
fn another_method_delivers_all_that_the_saved_run_owed() {
    let base = small_config("1bit");
    let local = base.clone().with_local_steps(6).with_outer_momentum(0.0);
    let all = [
        base.clone(),
        base.with_delay(true),
        local.clone().with_method(Method::Updates),
        local.with_method(Method::Outer),
    ];
    let expected = run(
        &small_config("none"),
        3,
        TempDir::new().unwrap().path(),
        8,
        None,
    );
    for saved in &all {
        let folder = TempDir::new().unwrap();
        run(saved, 3, folder.path(), 8, None);
        for (next, ranks) in all
            .iter()
            .flat_map(|next| [(next, 3), (next, 2), (next, 1)])
        {
            let weights = run(next, ranks, folder.path(), 0, Some("none"));
            let gap = weights
                .iter()
                .zip(&expected)
                .fold(0f32, |gap, (a, b)| gap.max((a - b).abs()));
            let names = [saved, next].map(|config| serde_json::to_string(config).unwrap());
            assert!(gap < 1e-5, "{gap} on {ranks} ranks, for {names:?}");
        }
    }
}

#[test]
fn one_bit_adam_warms_up_after_another_method_and_gives_its_moments_to_none() {
    let (first, second) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let config = small_config("1bit")
        .with_method(Method::OneBitAdam)
        .with_dense_warmup(2);
    run(&small_config("1bit"), 2, first.path(), 5, None);
    run(&config, 2, second.path(), 5, None);
    run_threads(2, |worker| {
        let mut optim = sgd(&config, &worker);
        optim.load_checkpoint::<_, ()>(&first, bag())?;
        assert_eq!(optim.compression().to_string(), "none");
        let refused = sgd(&small_config("1bit"), &worker).load_checkpoint::<_, ()>(&second, bag());
        assert_mentions(refused.unwrap_err(), &["onebit-adam", "model.bpk"]);
        Ok(())
    })
    .unwrap();
}

fn in_rounds() -> CompressedOptimizerConfig {
    declared(
        small_config("none")
            .with_method(Method::Updates)
            .with_local_steps(5),
    )
}

/// Three ranks have observed twice since their last merge.
fn save_unmerged(folder: &Path) {
    run_threads(3, |worker| {
        let mut optim = adam(&in_rounds(), &worker);
        let mut model = optim.broadcast(Quantizer::new(&Device::flex()))?;
        for _ in 0..7 {
            model = model.observe(worker.rank()).step(&mut optim);
        }
        Ok(optim.save_checkpoint(folder, &model, &())?)
    })
    .unwrap();
}

#[test]
fn unmerged_state_counts_once_on_any_ranks_and_its_fixture_opens() {
    let folder = TempDir::new().unwrap();
    save_unmerged(folder.path());
    for (folder, ranks) in [folder.path(), &fixture("buffers_v1")]
        .into_iter()
        .flat_map(|folder| (1..=4).map(move |ranks| (folder, ranks)))
    {
        run_threads(ranks, |worker| {
            let mut optim = adam(&in_rounds(), &worker);
            let (model, _) =
                optim.load_checkpoint::<_, ()>(folder, Quantizer::new(&Device::flex()))?;
            let own = 7.0 * (1 + 2 * (worker.rank() % 3)) as f32;
            assert_close(
                &optim.flush(0.1, model)?.state(),
                &[21.0, 21.0, 63.0, 7.0, own],
                1e-4,
            );
            Ok(())
        })
        .unwrap();
    }
}

/// Runs `steps` on three ranks, of which the last dies after some exchange of the third step.
fn outlive<M: Module, T: Send>(
    (config, inner): (&CompressedOptimizerConfig, ModuleOptimizer),
    death: Death,
    build: fn() -> M,
    step: impl Fn(&mut burn_compress::CompressedOptimizer, M, usize) -> Result<M, Error> + Sync,
    read: fn(M) -> T,
) -> Vec<T> {
    let cluster = Cluster {
        deaths: vec![death],
        ..Cluster::of(&[0, 1, 2])
    };
    let results = cluster.run(|worker, node| {
        let mut optim = config.init(inner.clone(), &worker).unwrap();
        let (mut model, mut done) = (optim.broadcast(build()).unwrap(), 0);
        while done < 6 {
            node.arm_if(done == 2);
            (model, done) = match step(&mut optim, model.clone(), node.id) {
                Ok(model) => (model, done + 1),
                Err(_) if node.id == 2 => return None,
                Err(_) => optim.recover(model, &done).unwrap(),
            };
        }
        Some(read(model))
    });
    results.into_iter().flatten().collect()
}

#[test]
fn a_failed_step_leaves_the_inner_optimizer_as_it_was() {
    let heavy = SgdConfig::new().with_momentum(Some(
        MomentumConfig::new().with_momentum(0.9).with_dampening(0.0),
    ));
    let expected = 1.0
        + (1..=6)
            .map(|step| 10.0 * (1.0 - 0.9f32.powi(step)))
            .sum::<f32>();
    let base = small_config("none");
    for config in [
        base.clone().with_method(Method::Updates),
        base.clone().with_method(Method::Outer).with_dense_warmup(9),
        base,
    ] {
        for after in 0..2 {
            let step = |optim: &mut burn_compress::CompressedOptimizer, model: Bag, _| {
                let gradients = model.gradients(&[Some(vec![-1.0f32])]);
                Ok(optim.step(1.0, model, gradients)?)
            };
            let death = Death {
                rank: 2,
                after,
                unreached: None,
            };
            let weights = outlive(
                (&config, heavy.init()),
                death,
                || Bag::new(&[1], &Device::flex()),
                step,
                |model| model.weights()[0][0],
            );
            assert_close(&weights, &[expected; 2], 1e-4);
        }
    }
}

#[test]
fn a_recovery_keeps_each_ranks_own_state_and_counts_no_change_twice() {
    // With a rank unreached, the two that live are a step apart.
    for (after, unreached) in (0..8).flat_map(|after| [(after, None), (after, Some(1))]) {
        let step = |optim: &mut burn_compress::CompressedOptimizer, model: Quantizer, id| {
            let gradients = model.gradients();
            Ok(optim.step(0.1, model.observe(id), gradients)?)
        };
        let (config, death) = (
            declared(small_config("none")),
            Death {
                rank: 2,
                after,
                unreached,
            },
        );
        let states = outlive(
            (&config, SgdConfig::new().init()),
            death,
            || Quantizer::new(&Device::flex()),
            step,
            |model| model.state(),
        );
        // The lost rank has had two or three steps.
        assert!(
            [34.0, 39.0].contains(&states[0][2]) && states[0][2] == states[1][2],
            "{states:?}"
        );
        assert_eq!([states[0][4], states[1][4]], [6.0, 18.0]);
        // A running state has changed in place, and a mean of the first two ranks is 2.
        assert!([14.0, 15.0].contains(&states[0][1]), "{states:?}");
    }
}

/// Each host has a disk of its own. Returns the step from which the job has gone on.
fn on_hosts(
    disks: &Path,
    hosts: &[&str],
    in_background: bool,
    steps: usize,
) -> Result<Option<usize>, Error> {
    let results = run_threads(hosts.len(), |worker| {
        let (mut optim, folder) = (
            sgd(&small_config("1bit"), &worker),
            disks.join(hosts[worker.rank()]),
        );
        let (mut model, done) = optim.load_checkpoint::<_, usize>(&folder, bag())?;
        for step in done.unwrap_or(0)..steps {
            let gradients = model.random_gradients(worker.rank(), step);
            model = optim.step(0.1, model, gradients)?;
        }
        match in_background {
            true => Checkpoints::new(folder)
                .with_background(true)
                .save(&mut optim, &model, &steps)?,
            false => optim.save_checkpoint(&folder, &model, &steps)?,
        }
        Ok(done)
    });
    Ok(results?[0])
}

#[test]
fn a_job_never_starts_afresh_or_from_an_older_step_if_a_host_knows_better() {
    let disks = TempDir::new().unwrap();
    let run = |hosts: &[&str], steps| on_hosts(disks.path(), hosts, false, steps);
    assert_eq!(run(&["a", "b", "c"], 2).unwrap(), None);
    assert_mentions(
        run(&["b", "c"], 4).unwrap_err(),
        &[
            "after step 2",
            "copy that checkpoint",
            "burn-compress-mark1-",
        ],
    );
    assert_mentions(run(&["new", "c"], 4).unwrap_err(), &["rank 1 took part"]);
    let copy = std::process::Command::new("cp")
        .arg("-r")
        .args(["a", "old"].map(|host| disks.path().join(host)))
        .status();
    assert!(copy.unwrap().success());
    assert_eq!(run(&["a", "c", "b"], 4).unwrap(), Some(2));
    assert_mentions(run(&["old", "b"], 6).unwrap_err(), &["after step 4"]);

    // This is a mark of version 1.
    std::fs::create_dir(disks.path().join("new")).unwrap();
    std::fs::write(
        disks
            .path()
            .join("new/burn-compress-mark1-00000000000000ff-step-9"),
        "",
    )
    .unwrap();
    assert_mentions(run(&["new"], 2).unwrap_err(), &["after step 9"]);

    // A save in the background that nobody has waited for has no mark.
    let disks = TempDir::new().unwrap();
    on_hosts(disks.path(), &["a", "b", "c"], true, 2).unwrap();
    assert_mentions(
        on_hosts(disks.path(), &["b", "c"], true, 4).unwrap_err(),
        &["rank-0", "with_lost_parts"],
    );
}

/// Waits at the barrier once the folder has a lock and a draft.
struct HangsInSave {
    inner: ThreadCommunicator,
    hang: Option<(PathBuf, Arc<Barrier>)>,
}

impl Communicator for HangsInSave {
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn size(&self) -> usize {
        self.inner.size()
    }

    fn exchange(
        &mut self,
        outgoing: &[&[u8]],
        incoming: &mut [Vec<u8>],
        timeout: Duration,
    ) -> Result<(), CommError> {
        if let Some((_, barrier)) = self
            .hang
            .take_if(|(root, _)| root.read_dir().unwrap().count() > 1)
        {
            barrier.wait();
        }
        self.inner.exchange(outgoing, incoming, timeout)
    }

    fn abort(&mut self, reason: &str) {
        self.inner.abort(reason);
    }

    fn shrink(&mut self, timeout: Duration) -> Result<(), CommError> {
        self.inner.shrink(timeout)
    }
}

#[test]
fn a_rank_that_hangs_in_a_save_does_not_keep_the_others_from_saving() {
    let folder = TempDir::new().unwrap();
    // Rank 0 has begun its draft when it stops, until the others have saved without it.
    let has_saved = Arc::new(Barrier::new(3));
    let (stall, root) = (has_saved.clone(), folder.path().to_owned());
    let wrap = |inner: ThreadCommunicator| {
        let hang = (inner.rank() == 0).then(|| (root.clone(), stall.clone()));
        (HangsInSave { inner, hang }, ())
    };
    let saved = run_wrapped(3, wrap, |worker, ()| {
        let mut optim = sgd(&small_config("1bit"), &worker);
        let model = optim.broadcast(bag()).unwrap();
        worker.set_timeout(Duration::from_secs(2));
        assert!(optim.save_checkpoint(&folder, &model, &1).is_err());
        if worker.rank() == 0 {
            return None;
        }
        let recovered = optim.recover(model, &()).map_err(Error::from);
        let saved = recovered.and_then(|(model, ())| optim.save_checkpoint(&folder, &model, &2));
        has_saved.wait();
        saved.unwrap();
        optim.load_checkpoint::<_, usize>(&folder, bag()).unwrap().1
    });
    assert_eq!(saved, [None, Some(2), Some(2)]);
}

#[test]
fn adam_refuses_the_state_of_adamw_and_names_the_way_over() {
    let folder = TempDir::new().unwrap();
    let adamw = |decay| AdamWConfig::new().with_weight_decay(decay).init();
    run_threads(2, |worker| {
        let config = small_config("1bit");
        let (mut optim, model) = (config.init(adamw(0.1), &worker)?, bag());
        let gradients = model.random_gradients(0, 0);
        let model = optim.step(0.1, model, gradients)?;
        optim.save_checkpoint(&folder, &model, &())?;
        assert_mentions(
            adam(&config, &worker)
                .load_checkpoint::<_, ()>(&folder, bag())
                .unwrap_err(),
            &["AdamW", "inner_mut"],
        );

        let mut optim = config.init(adamw(0.01), &worker)?;
        let (model, _) = optim.load_checkpoint::<_, ()>(&folder, bag())?;
        *optim.inner_mut() = AdamConfig::new()
            .init()
            .load_record(optim.inner().to_record());
        optim.save_checkpoint(&folder, &model, &())?;
        Ok(adam(&config, &worker)
            .load_checkpoint::<_, ()>(&folder, bag())
            .map(drop)?)
    })
    .unwrap();
}

#[test]
fn a_save_changes_no_bit_of_a_model_in_half_precision() {
    let train = |dtype, saves: bool| {
        let folder = TempDir::new().unwrap();
        let results = run_threads(2, |worker| {
            let mut optim = adam(&small_config("4bit"), &worker);
            let mut model = Bag::of_type(&[64], dtype, &Device::flex());
            for step in 0..20 {
                let gradients = model.random_gradients(worker.rank(), step);
                model = optim.step(0.01, model, gradients)?;
                if saves && step == 3 {
                    optim.save_checkpoint(&folder, &model, &())?;
                }
            }
            Ok(model.weights())
        });
        results.unwrap()
    };
    for dtype in [DType::BF16, DType::F16] {
        assert_eq!(train(dtype, true), train(dtype, false));
    }
}

/// Reading it would take more memory than a machine has.
#[test]
#[cfg(unix)]
fn a_huge_manifest_is_refused_unread_and_a_large_progress_loads() {
    let (folder, progress) = (TempDir::new().unwrap(), "x".repeat(3 << 20));
    run_threads(1, |worker| {
        let mut optim = sgd(&small_config("none"), &worker);
        optim.save_checkpoint(&folder, &bag(), &progress)?;
        assert!(
            optim
                .load_checkpoint::<_, String>(&folder, bag())?
                .1
                .as_ref()
                == Some(&progress)
        );
        let path = folder.path().join("burn-compress-000001/manifest");
        std::fs::File::options()
            .write(true)
            .open(path)?
            .set_len(1 << 40)?;
        assert_mentions(
            optim
                .load_checkpoint::<_, String>(&folder, bag())
                .unwrap_err(),
            &["manifest", "cannot have"],
        );
        Ok(())
    })
    .unwrap();
}
