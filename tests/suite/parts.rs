//! Checkpoints of which each rank writes its own part, on one disk or on one for each host.

use std::fs;
use std::path::{Path, PathBuf};

use burn::prelude::*;
use burn_compress::{Checkpoints, CompressedOptimizerConfig, Result, Worker};
use tempfile::TempDir;

use crate::cluster::Cluster;
use crate::job::{Net, bits};
use crate::support::{adam, small_config};

/// Resumes, and saves after each step until `stop`. The model's bits before and after a flush.
pub fn train(
    worker: &Worker,
    (config, model): (&CompressedOptimizerConfig, Net),
    checkpoints: &mut Checkpoints,
    stop: usize,
) -> Result<Vec<u32>> {
    let mut optim = adam(config, worker);
    let model = optim.broadcast(model)?;
    let (mut model, done) = checkpoints.load(&mut optim, model)?;
    for step in done.unwrap_or(0)..stop {
        let gradients = model.gradients(worker.rank(), step);
        model = optim.step(0.05, model, gradients)?;
        checkpoints.save(&mut optim, &model, &(step + 1))?;
    }
    checkpoints.wait(&optim)?;
    Ok([bits(&model), bits(&optim.flush(0.05, model)?)].concat())
}

/// A disk for each host.
struct Disks(TempDir);

impl Disks {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn of(&self, host: usize) -> PathBuf {
        self.0.path().join(host.to_string())
    }

    fn run(
        &self,
        hosts: &[usize],
        (config, device): (&CompressedOptimizerConfig, &Device),
        set: fn(Checkpoints) -> Checkpoints,
        stop: usize,
    ) -> Result<Vec<Vec<u32>>> {
        let results = Cluster::of(hosts).run(|worker, node| {
            let mut checkpoints = set(Checkpoints::new(self.of(node.host())));
            train(
                &worker,
                (config, Net::fixed(device)),
                &mut checkpoints,
                stop,
            )
        });
        results.into_iter().collect()
    }
}

/// In the order of their names.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn assert_resumes(hosts: &[usize], setup: (&CompressedOptimizerConfig, &Device), stop: usize) {
    let (disks, background) = (Disks::new(), |own: Checkpoints| own.with_background(true));
    let unbroken = Disks::new().run(hosts, setup, |own| own, stop).unwrap();
    // In the middle of a round of local steps.
    disks.run(hosts, setup, background, stop / 2).unwrap();
    assert!(entries(&disks.of(0)).len() == 2);
    assert!(
        disks.run(hosts, setup, background, stop).unwrap() == unbroken,
        "{:?}",
        setup.0
    );
}

fn a_save_in_the_background_resumes_to_the_same_bits(device: &Device) {
    assert_resumes(&[0, 1], (&small_config("1bit"), device), 4);
}

on_every_backend!(a_save_in_the_background_resumes_to_the_same_bits);

#[cfg(feature = "flex")]
mod on_flex {
    use burn_compress::{CompressedOptimizer, Method, run_threads};

    use super::*;
    use crate::cluster::Death;
    use crate::job::{STEPS, every_mode};
    use crate::support::{Bag, assert_close, assert_mentions, fixture, sgd};

    const HOSTS: [usize; 3] = [0, 0, 1];

    fn run(disks: &Disks, hosts: &[usize], stop: usize) -> Result<Vec<Vec<u32>>> {
        disks.run(
            hosts,
            (&small_config("1bit"), &Device::flex()),
            |own| own,
            stop,
        )
    }

    /// The step that a load comes to, and what it has passed over.
    fn load(disks: &Disks, hosts: &[usize], lacks_parts: bool) -> Result<(Option<usize>, String)> {
        let mut results = Cluster::of(hosts).run(|worker, node| {
            let mut checkpoints =
                Checkpoints::new(disks.of(node.host())).with_lost_parts(lacks_parts);
            let mut optim = adam(&small_config("1bit"), &worker);
            let (_, done) = checkpoints.load(&mut optim, Net::fixed(&Device::flex()))?;
            Ok((
                done,
                checkpoints
                    .passed_over()
                    .iter()
                    .map(ToString::to_string)
                    .collect(),
            ))
        });
        results.pop().unwrap()
    }

    #[test]
    fn every_mode_resumes_with_one_disk_and_with_several() {
        for (index, config) in every_mode().iter().enumerate() {
            for hosts in [[0; 3], HOSTS].iter().skip(usize::from(index % 4 > 0)) {
                assert_resumes(hosts, (config, &Device::flex()), STEPS);
            }
        }
    }

    #[test]
    fn no_residual_crosses_the_link_and_each_disk_has_one_model() {
        let disks = Disks::new();
        let bytes = Cluster::of(&HOSTS).run(|worker, node| {
            let (mut optim, model) = (
                sgd(&small_config("1bit"), &worker),
                Bag::new(&[20_000], &Device::flex()),
            );
            optim
                .reduce(&model, model.random_gradients(node.id, 0))
                .unwrap();
            let (mut checkpoints, before) = (
                Checkpoints::new(disks.of(node.host())),
                node.bytes_to_other_hosts(),
            );
            checkpoints.save(&mut optim, &model, &()).unwrap();
            let saved = node.bytes_to_other_hosts();
            checkpoints.load::<_, ()>(&mut optim, model).unwrap();
            [saved - before, node.bytes_to_other_hosts() - saved]
        });
        assert!(bytes.iter().all(|[to_save, _]| *to_save < 200), "{bytes:?}");
        // The model goes to the other host, and its rank passes half of it on.
        assert!(
            bytes.iter().map(|[_, to_load]| to_load).sum::<usize>() < 130_000,
            "{bytes:?}"
        );
        for (host, parts) in [
            ["rank-0", "rank-1", "shared", "whole"].as_slice(),
            &["rank-2", "shared", "whole"],
        ]
        .into_iter()
        .enumerate()
        {
            let checkpoint = entries(&disks.of(host)).remove(0);
            assert_eq!(
                entries(&checkpoint),
                Vec::from_iter(parts.iter().map(|part| checkpoint.join(part)))
            );
        }
    }

    #[test]
    fn other_ranks_on_other_hosts_load_what_rank_0_would_have_gathered() {
        let outer = small_config("1bit")
            .with_method(Method::Outer)
            .with_local_steps(2);
        for config in [small_config("1bit").with_delay(true), outer] {
            // Host 2 is new, and has no disk to speak of.
            for hosts in [&[2, 1, 0][..], &[1, 0], &[2, 0, 0, 1, 2]] {
                let (disks, gathered, device) =
                    (Disks::new(), TempDir::new().unwrap(), Device::flex());
                disks.run(&HOSTS, (&config, &device), |own| own, 3).unwrap();
                let gather = |ranks, stop| {
                    let train = |worker| {
                        crate::job::train(
                            &worker,
                            (&config, Net::fixed(&device)),
                            Some(gathered.path()),
                            stop,
                        )
                    };
                    run_threads(ranks, train).unwrap()
                };
                gather(HOSTS.len(), 3);
                let resumed = disks
                    .run(hosts, (&config, &device), |own| own, STEPS)
                    .unwrap();
                assert!(resumed == gather(hosts.len(), STEPS), "{hosts:?}");
            }
        }
    }

    #[test]
    fn old_checkpoints_are_pruned_and_nothing_else() {
        let (disks, config) = (Disks::new(), small_config("1bit"));
        run(&disks, &HOSTS, 1).unwrap();
        let copy = format!("{} (copy)", entries(&disks.of(1))[0].display());
        fs::create_dir(&copy).unwrap();
        disks
            .run(
                &HOSTS,
                (&config, &Device::flex()),
                |own| own.with_keep(3),
                5,
            )
            .unwrap();
        fs::remove_dir(copy).unwrap();
        for host in 0..2 {
            let names = entries(&disks.of(host));
            assert_eq!(names.len(), 3);
            assert_mentions(names[0].display(), &["step-000000003"]);
        }
        let none = disks.run(
            &HOSTS,
            (&config, &Device::flex()),
            |own| own.with_keep(0),
            6,
        );
        assert_mentions(none.unwrap_err(), &["keep", "at least 1"]);
    }

    #[test]
    fn a_lost_or_damaged_file_is_named_and_the_checkpoint_before_it_loads() {
        let unbroken = run(&Disks::new(), &HOSTS, STEPS).unwrap();
        type Harm = fn(&Path);
        let harms: [(&str, Harm); 4] = [
            ("rank-2", |path| fs::remove_dir_all(path).unwrap()),
            ("rank-2/residuals-2.cbor", |path| {
                fs::remove_file(path).unwrap()
            }),
            ("rank-2/model-2.bpk", |path| {
                fs::write(path, "short").unwrap()
            }),
            ("rank-2/manifest", |path| fs::write(path, "").unwrap()),
        ];
        for (file, harm) in harms {
            let disks = Disks::new();
            run(&disks, &HOSTS, 3).unwrap();
            harm(&entries(&disks.of(1))[1].join(file));
            let (done, fault) = load(&disks, &HOSTS, false).unwrap();
            assert_eq!(done, Some(2));
            assert_mentions(fault, &["step-000000003", file]);
            let strict = Cluster::of(&HOSTS).run(|worker, node| {
                let mut optim = adam(&small_config("1bit"), &worker);
                let loaded = optim.load_checkpoint::<_, usize>(
                    disks.of(node.host()),
                    Net::fixed(&Device::flex()),
                );
                loaded.unwrap_err().to_string()
            });
            assert_mentions(&strict[0], &[file]);
            assert!(run(&disks, &HOSTS, STEPS).unwrap() == unbroken);
        }
    }

    #[test]
    fn a_damaged_model_is_read_from_another_disk() {
        let disks = Disks::new();
        run(&disks, &HOSTS, 3).unwrap();
        fs::write(entries(&disks.of(0))[1].join("shared/model.bpk"), "short").unwrap();
        assert_eq!(
            load(&disks, &HOSTS, false).unwrap(),
            (Some(3), String::new())
        );
    }

    #[test]
    fn pruning_keeps_the_checkpoint_that_loaded_and_not_the_one_that_did_not() {
        let disks = Disks::new();
        run(&disks, &[0], 3).unwrap();
        let [sound, damaged] = entries(&disks.of(0)).try_into().unwrap();
        fs::write(damaged.join("rank-0/manifest"), "").unwrap();
        fs::remove_file(sound.join("whole")).unwrap();
        run(&disks, &[0], 3).unwrap();
        assert!(sound.exists() && !damaged.exists());
    }

    #[test]
    fn a_save_that_has_no_mark_yet_outlives_a_lost_disk() {
        let disks = Disks::new();
        run(&disks, &HOSTS, 3).unwrap();
        for host in 0..2 {
            fs::remove_file(entries(&disks.of(host))[1].join("whole")).unwrap();
        }
        assert_eq!(load(&disks, &[1], true).unwrap().0, Some(3));
        // With all disks there, it is a save that was cut short.
        fs::remove_dir_all(entries(&disks.of(0))[1].join("rank-1")).unwrap();
        assert_eq!(load(&disks, &HOSTS, true).unwrap().0, Some(2));
    }

    #[test]
    fn a_lost_disk_is_an_error_unless_it_is_allowed() {
        let disks = Disks::new();
        run(&disks, &HOSTS, 3).unwrap();
        fs::remove_dir_all(disks.of(0)).unwrap();
        assert_mentions(
            load(&disks, &[1], false).unwrap_err(),
            &["step-000000003", "rank-0", "no rank's disk"],
        );
        assert_eq!(load(&disks, &[1], true).unwrap(), (Some(3), String::new()));
    }

    #[test]
    fn a_save_that_fails_on_one_disk_fails_on_all_ranks_and_training_goes_on() {
        for in_background in [false, true] {
            let disks = Disks::new();
            run(&disks, &HOSTS, 2).unwrap();
            Cluster::of(&HOSTS).run(|worker, node| {
                let (mut optim, model) = (
                    adam(&small_config("1bit"), &worker),
                    Net::fixed(&Device::flex()),
                );
                let mut checkpoints =
                    Checkpoints::new(disks.of(node.host())).with_background(in_background);
                let (model, _) = checkpoints.load::<_, usize>(&mut optim, model).unwrap();
                struct Unsavable(bool);
                impl serde::Serialize for Unsavable {
                    fn serialize<S: serde::Serializer>(
                        &self,
                        to: S,
                    ) -> std::result::Result<S::Ok, S::Error> {
                        if self.0 {
                            Err(serde::ser::Error::custom("out of ink"))
                        } else {
                            to.serialize_u8(9)
                        }
                    }
                }
                let failed = checkpoints.save(&mut optim, &model, &Unsavable(node.id == 2));
                assert_mentions(
                    failed.and_then(|()| checkpoints.wait(&optim)).unwrap_err(),
                    &["out of ink"],
                );
                assert_eq!(
                    checkpoints.load::<_, usize>(&mut optim, model).unwrap().1,
                    Some(2)
                );
            });
        }
    }

    #[test]
    fn another_runs_checkpoints_are_safe_from_both_kinds_of_save() {
        let disks = Disks::new();
        run(&disks, &[0], 1).unwrap();
        let gathered = TempDir::new().unwrap();
        Cluster::of(&[0]).run(|worker, _| {
            let (mut optim, model) = (
                adam(&small_config("1bit"), &worker),
                Net::fixed(&Device::flex()),
            );
            adam(&small_config("1bit"), &worker)
                .save_checkpoint(&gathered, &model, &())
                .unwrap();
            for error in [
                optim.save_checkpoint(disks.of(0), &model, &()),
                Checkpoints::new(disks.of(0)).save(&mut optim, &model, &()),
                Checkpoints::new(disks.of(0)).rescue(&mut optim, &model, &()),
                Checkpoints::new(gathered.path()).save(&mut optim, &model, &()),
            ] {
                assert_mentions(error.unwrap_err(), &["another run"]);
            }
        });
    }

    /// All ranks have the same gradients, so the mean does not depend on who is left.
    #[test]
    fn a_rescue_or_a_save_through_rank_0_deletes_older_rescues() {
        let folder = TempDir::new().unwrap();
        let results = run_threads(2, |worker| {
            let mut optim = adam(&small_config("1bit"), &worker);
            let mut model = optim.broadcast(Net::fixed(&Device::flex()))?;
            let mut counts = Vec::new();
            for step in 0..5 {
                Checkpoints::new(folder.path()).rescue(&mut optim, &model, &step)?;
                let gradients = model.gradients(worker.rank(), step);
                model = optim.step(0.05, model, gradients)?;
                if step > 2 {
                    optim.save_checkpoint(folder.path(), &model, &(step + 1))?;
                }
                let has_parts = |path: &&PathBuf| path.join("rank-0").exists();
                counts.push(entries(folder.path()).iter().filter(has_parts).count());
                worker.barrier()?;
            }
            Ok((
                counts,
                optim.load_checkpoint::<_, usize>(folder.path(), model)?.1,
            ))
        });
        for (counts, done) in results.unwrap() {
            assert_eq!((counts, done), (vec![1, 1, 1, 0, 0], Some(5)));
        }
    }

    #[test]
    fn a_later_rescue_of_another_run_is_not_taken_for_this_one() {
        let disks = Disks::new();
        let on_hosts = |steps: usize,
                        end: &(
                             dyn Fn(&mut CompressedOptimizer, Net, PathBuf) -> Result<()> + Sync
                         )| {
            Cluster::of(&[0, 1]).run(|worker, node| {
                let mut optim = adam(&small_config("1bit"), &worker);
                let mut model = optim.broadcast(Net::fixed(&Device::flex()))?;
                for step in 0..steps {
                    let gradients = model.gradients(worker.rank(), step);
                    model = optim.step(0.05, model, gradients)?;
                }
                end(&mut optim, model, disks.of(node.host()))
            })
        };
        let old = on_hosts(3, &|optim, model, disk| {
            Checkpoints::new(disk).rescue(optim, &model, &3)
        });
        fs::remove_dir_all(disks.of(0)).unwrap();
        let new = on_hosts(1, &|optim, model, disk| {
            optim.save_checkpoint(disk, &model, &1)
        });
        assert!(old.iter().chain(&new).all(Result::is_ok));
        for loaded in on_hosts(0, &|optim, model, disk| {
            Ok(optim.load_checkpoint::<_, usize>(disk, model).map(drop)?)
        }) {
            assert_mentions(loaded.unwrap_err(), &["of another run", "delete"]);
        }
    }

    #[test]
    fn survivors_rescue_the_last_step_and_a_restart_needs_nothing_of_the_lost_host() {
        let local = |method| {
            small_config("none")
                .with_method(method)
                .with_local_steps(2)
                .with_outer_momentum(0.0)
        };
        for config in [
            small_config("none"),
            local(Method::Updates),
            local(Method::Outer),
        ] {
            let run = |cluster: Cluster, disks: &Disks| {
                cluster.run(|worker, node| {
                    let (mut optim, mut checkpoints) = (
                        sgd(&config, &worker),
                        Checkpoints::new(disks.of(node.host())),
                    );
                    let (mut model, done) = checkpoints
                        .load(&mut optim, Bag::new(&[40, 5], &Device::flex()))
                        .unwrap();
                    node.arm_if(true);
                    for step in done.unwrap_or(0)..12 {
                        let gradients = model.random_gradients(0, step);
                        model = match optim.step(0.01, model, gradients) {
                            Ok(model) => model,
                            Err(failed) => {
                                checkpoints
                                    .rescue(&mut optim, &failed.into_model(), &step)
                                    .unwrap();
                                return (Some(step), Vec::new());
                            }
                        };
                    }
                    (done, optim.flush(0.01, model).unwrap().weights().concat())
                })
            };
            let (_, unbroken) = run(Cluster::of(&[0]), &Disks::new()).remove(0);
            for after in 3..9 {
                let (disks, deaths) = (
                    Disks::new(),
                    vec![Death {
                        rank: 0,
                        after,
                        unreached: Some(1),
                    }],
                );
                let reached = run(
                    Cluster {
                        deaths,
                        ..Cluster::of(&[0, 1, 2])
                    },
                    &disks,
                );
                let (resumed_at, weights) = run(Cluster::of(&[3, 1, 2]), &disks).remove(0);
                assert!(resumed_at >= reached[1].0.max(reached[2].0));
                assert_close(&weights, &unbroken, 1e-5);
            }
        }
    }

    /// It is 3 steps of 2 ranks under updates, so it is in the middle of a round.
    #[test]
    fn the_version_1_fixture_opens() {
        let config = small_config("1bit")
            .with_method(Method::Updates)
            .with_local_steps(2);
        let setup = (&config, &Device::flex());
        let floats =
            |bits: Vec<Vec<u32>>| Vec::from_iter(bits.concat().into_iter().map(f32::from_bits));
        let resumed = Cluster::of(&[0, 0]).run(|worker, _| {
            let mut optim = adam(&config, &worker);
            let (model, done) = optim
                .load_checkpoint(fixture("parts_v1"), Net::fixed(setup.1))
                .unwrap();
            assert_eq!(done, Some(3));
            let gradients = model.gradients(worker.rank(), 3);
            let model = optim.step(0.05, model, gradients).unwrap();
            [bits(&model), bits(&optim.flush(0.05, model).unwrap())].concat()
        });
        let unbroken = Disks::new().run(&[0, 0], setup, |own| own, 4).unwrap();
        assert_close(&floats(resumed), &floats(unbroken), 1e-3);
    }
}
