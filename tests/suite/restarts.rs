//! Jobs that end and resume in new processes, where every parameter has a new id.

#![cfg(all(unix, feature = "flex"))]

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::time::Duration;

use burn::optim::AdamConfig;
use burn::prelude::*;
use burn::tensor::FloatDType;
use burn_compress::{Checkpoints, CompressedOptimizerConfig, run_threads};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use crate::job::{self, Net, STEPS};
use crate::parts;
use crate::process::{Role, cast, wait_for};
use crate::support::{Bag, adam, assert_mentions, small_config};

/// The role is the step to stop at, or `unbroken`.
fn train(role: &Role, modes: &[CompressedOptimizerConfig], last_step: usize) {
    let (stop, device) = (role.name.parse().ok(), Device::flex());
    let run = |(index, (config, ranks))| {
        let folder = stop.map(|_| role.folder.join(format!("mode {index}")));
        let job = |worker| {
            let (folder, stop) = (folder.as_deref(), stop.unwrap_or(last_step));
            job::train(&worker, (config, Net::lazy(&device)), folder, stop)
        };
        // Loading draws weights, so the seed is set anew.
        device.seed(7);
        run_threads(ranks, job)
    };
    // A lone worker takes no broadcast, so its transposed layer stays as it was drawn.
    let lone = (modes.len() > 1).then_some((&modes[0], 1));
    match modes
        .iter()
        .map(|mode| (mode, 3))
        .chain(lone)
        .enumerate()
        .map(run)
        .collect::<Result<Vec<_>, _>>()
    {
        Ok(models) => role.report("result", format!("{models:?}")),
        Err(error) => role.report("result", error),
    }
}

#[test]
fn every_mode_resumes_to_the_same_bits() {
    let cast = cast!(|role| train(role, &job::every_mode(), STEPS));
    let result = |role: &str| {
        cast.succeed(&[], role);
        cast.take("result").unwrap()
    };
    let unbroken = result("unbroken");
    assert!(unbroken.starts_with("[[["), "{unbroken}");
    assert_ne!(result("1"), unbroken);
    assert_ne!(result("4"), unbroken);
    assert_eq!(result(&STEPS.to_string()), unbroken);
}

#[test]
fn a_kill_at_any_moment_leaves_a_whole_checkpoint() {
    const LAST_STEP: usize = 100_000;
    let cast = cast!(|role| match role.name.strip_prefix("unbroken ") {
        Some(steps) => {
            let role = Role {
                name: "unbroken".into(),
                folder: role.folder.clone(),
            };
            train(
                &role,
                &[small_config("1bit").with_delay(true)],
                steps.parse().unwrap(),
            );
        }
        None => train(role, &[small_config("1bit").with_delay(true)], 0),
    });
    // Each step saves once, so a checkpoint's number is its step.
    let newest = || {
        let entries = std::fs::read_dir(cast.folder().join("mode 0")).ok()?;
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        names
            .filter_map(|name| name.strip_prefix("burn-compress-")?.parse::<usize>().ok())
            .max()
    };
    for kill in 0..20 {
        let (before, mut running) = (newest(), cast.start(&[], &LAST_STEP.to_string()));
        wait_for(|| {
            (newest() > before || running.child.try_wait().unwrap().is_some()).then_some(())
        });
        std::thread::sleep(Duration::from_micros(1700 * kill));
        running.child.kill().unwrap();
        running.finish();
        assert_eq!(cast.take("result"), None);
    }
    let steps = newest().unwrap() + 2;
    cast.succeed(&[], &steps.to_string());
    let resumed = cast.take("result").unwrap();
    cast.succeed(&[], &format!("unbroken {steps}"));
    assert!(resumed.starts_with("[[["), "{resumed}");
    assert_eq!(cast.take("result").unwrap(), resumed);
}

/// The role is the step to stop at. Rank 1 has a disk of its own.
fn train_in_parts(role: &Role) {
    let (stop, config) = (
        role.name.parse().unwrap(),
        small_config("1bit").with_delay(true),
    );
    let result = run_threads(3, |worker| {
        let folder = role.folder.join(format!("disk {}", worker.rank() % 2));
        let mut checkpoints = Checkpoints::new(folder).with_background(stop % 2 == 0);
        Ok(parts::train(
            &worker,
            (&config, Net::fixed(&Device::flex())),
            &mut checkpoints,
            stop,
        )?)
    });
    role.report(
        "result",
        result.map_or_else(|error| error.to_string(), |bits| format!("{bits:?}")),
    );
}

fn unbroken_in_parts(steps: usize) -> String {
    let config = small_config("1bit").with_delay(true);
    let train = |worker| job::train(&worker, (&config, Net::fixed(&Device::flex())), None, steps);
    format!("{:?}", run_threads(3, train).unwrap())
}

/// Each start resumes what the last kill has left, so one wrong bit anywhere would show at the end.
#[test]
fn two_hundred_kills_among_saves_in_parts_resume_to_the_same_bits() {
    let cast = cast!(train_in_parts);
    let newest = || {
        let steps = |path: &PathBuf| {
            path.to_str()?.rsplit_once("-step-")?.1[..9]
                .parse::<usize>()
                .ok()
        };
        parts::entries(&cast.folder().join("disk 0"))
            .iter()
            .filter_map(steps)
            .max()
    };
    let mut random = ChaCha8Rng::seed_from_u64(1);
    for kill in 0..200 {
        let (before, mut running) = (newest(), cast.start(&[], &(100_000 + kill).to_string()));
        // A new name shows that a save has begun.
        wait_for(|| {
            (newest() > before || running.child.try_wait().unwrap().is_some()).then_some(())
        });
        std::thread::sleep(Duration::from_micros(random.random_range(0..12_000)));
        running.child.kill().unwrap();
        running.finish();
        assert_eq!(cast.take("result"), None);
    }
    let steps = newest().unwrap() + 2;
    cast.succeed(&[], &steps.to_string());
    assert!(cast.take("result").unwrap() == unbroken_in_parts(steps));
    // A start that is killed in the very first save is a run of its own, whose files no other deletes.
    let mut left = parts::entries(&cast.folder().join("disk 1"));
    left.retain(|path| !path.to_string_lossy().contains("step-000000001-"));
    assert_eq!(left.len(), 2, "{left:?}");
}

#[test]
fn a_full_disk_leaves_the_last_checkpoint_in_parts() {
    let cast = cast!(train_in_parts);
    cast.succeed(&[], "2");
    for stop in ["4", "5"] {
        cast.succeed(
            &["sh", "-c", "trap '' XFSZ; ulimit -f 8; exec \"$@\"", "sh"],
            stop,
        );
        assert_mentions(
            cast.take("result").unwrap(),
            &["optimizer.bpk", "too large"],
        );
    }
    cast.succeed(&[], &STEPS.to_string());
    assert!(cast.take("result").unwrap() == unbroken_in_parts(STEPS));
}

/// Only one rank listens, as if only its process had had the signal.
#[test]
fn a_signal_stops_all_ranks_after_one_step_and_kills_again_once_nobody_listens() {
    let cast = cast!(|role| {
        for config in job::every_mode().iter().step_by(2) {
            let stops = run_threads(3, |worker| {
                let (mut optim, mut model) = (adam(config, &worker), Net::fixed(&Device::flex()));
                if worker.rank() == 1 {
                    optim.stop_on_signals()?;
                }
                let mut steps = 0;
                while !optim.should_stop() {
                    if (worker.rank(), steps) == (1, 2) {
                        signal_hook::low_level::raise(role.name.parse()?)?;
                    }
                    let gradients = model.gradients(worker.rank(), steps);
                    (model, steps) = (optim.step(0.05, model, gradients)?, steps + 1);
                }
                Ok(steps)
            });
            let stops = stops.unwrap();
            assert!(
                stops == [stops[0]; 3] && (3..=5).contains(&stops[0]),
                "{stops:?}"
            );
        }
        role.report("result", "stopped");
        signal_hook::low_level::raise(role.name.parse().unwrap()).unwrap();
    });
    for signal in [signal_hook::consts::SIGTERM, signal_hook::consts::SIGUSR1] {
        let (status, output) = cast.start(&[], &signal.to_string()).finish();
        assert_eq!(
            (status.signal(), cast.take("result")),
            (Some(signal), Some("stopped".into())),
            "{output}"
        );
    }
}

/// A limit on the size of files stands in for a full disk. Its signal is a kill in mid-write.
#[test]
fn a_full_disk_leaves_the_last_checkpoint() {
    let cast = cast!(|role| train(role, &[small_config("1bit")], STEPS));
    cast.succeed(&[], "2");
    // In blocks of 512 bytes. The first stops the model's file, and the second the optimizer's.
    for (blocks, file) in [(2, "model.bpk"), (8, "optimizer.bpk")] {
        let limit = format!("ulimit -c 0; ulimit -f {blocks}; exec \"$@\"");
        let survive = format!("trap '' XFSZ; {limit}");
        cast.succeed(&["sh", "-c", &survive, "sh"], "4");
        assert_mentions(
            cast.take("result").unwrap(),
            &["checkpoint", file, "too large"],
        );
        assert!(!cast.folder().join("mode 0/burn-compress-partial").exists());

        let (status, _) = cast.start(&["sh", "-c", &limit, "sh"], "4").finish();
        assert_eq!((status.code(), cast.take("result")), (None, None));
    }
    cast.succeed(&[], &STEPS.to_string());
    let resumed = cast.take("result").unwrap();
    cast.succeed(&[], "unbroken");
    assert_eq!(cast.take("result").unwrap(), resumed);
}

/// Burn loads optimizer state in the default device's float type, which a process sets once.
#[test]
fn other_float_types_resume_on_a_device_configured_for_them() {
    let cast = cast!(|role| {
        let dtype = if role.name == "f64" {
            FloatDType::F64
        } else {
            FloatDType::BF16
        };
        Device::default().configure(dtype).unwrap();
        let run = |folder: Option<&std::path::Path>, stop| {
            run_threads(2, |worker| {
                let mut optim = small_config("1bit").init(AdamConfig::new().init(), &worker)?;
                let (mut model, mut done) = (
                    Bag::of_type(&[5, 70], dtype.into(), &Device::default()),
                    None,
                );
                if let Some(folder) = folder {
                    (model, done) = optim.load_checkpoint(folder, model)?;
                }
                for step in done.unwrap_or(0)..stop {
                    let gradients = model.random_gradients(worker.rank(), step);
                    model = optim.step(0.1, model, gradients)?;
                }
                folder
                    .map(|folder| optim.save_checkpoint(folder, &model, &stop))
                    .transpose()?;
                Ok(model.tensors[1].val().into_data())
            })
            .unwrap()
        };
        let folder = role.folder.join(&role.name);
        run(Some(&folder), 2);
        assert_eq!(run(Some(&folder), 4), run(None, 4));
    });
    for dtype in ["f64", "bf16"] {
        cast.succeed(&["env", "BURN_DEVICE=flex"], dtype);
    }
}

#[test]
fn threads_under_a_launcher_are_refused() {
    let cast = cast!(|role| role.report("result", format!("{:?}", run_threads(1, |_| Ok(())))));
    let result = |variables: &[&str]| {
        cast.succeed(&[&["env"], variables].concat(), "any");
        cast.take("result").unwrap()
    };
    let remedy = if cfg!(feature = "mpi") {
        "call `run_mpi`"
    } else {
        "the `mpi` feature"
    };
    for variable in [
        "OMPI_COMM_WORLD_SIZE=3",
        "PMI_SIZE=3",
        "SLURM_STEP_NUM_TASKS=3",
    ] {
        assert_mentions(result(&[variable]), &["Launch", "3 processes", remedy]);
    }
    assert_eq!(result(&["OMPI_COMM_WORLD_SIZE=1"]), "Ok([()])");
    assert_eq!(
        result(&["PMI_SIZE=3", "BURN_COMPRESS_SEPARATE_RUNS=1"]),
        "Ok([()])"
    );
}

#[test]
#[cfg(not(feature = "mpi"))]
fn mpi_without_its_feature_says_so() {
    let result = burn_compress::run_mpi(Duration::ZERO, |_| Ok(()));
    assert_mentions(result.unwrap_err(), &["without the `mpi` feature"]);
}
