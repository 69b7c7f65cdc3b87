//! A checkpoint that cannot be used is named, and a call that fails changes nothing.

#![cfg(feature = "flex")]

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use burn::optim::{AdamConfig, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn_compress::{Error, run_threads};
use tempfile::TempDir;

use crate::job::{self, Net, bits};
use crate::support::{Bag, assert_mentions, sgd, small_config};
use crate::transports::run_tapped;

const NEWEST: &str = "burn-compress-000002";

/// Two steps of two ranks, with a file of every kind.
fn saved() -> TempDir {
    let (config, folder) = (
        small_config("1bit").with_delay(true),
        TempDir::new().unwrap(),
    );
    let train = |worker| {
        job::train(
            &worker,
            (&config, Net::fixed(&Device::flex())),
            Some(folder.path()),
            2,
        )
    };
    run_threads(2, train).unwrap();
    folder
}

fn names(folder: &Path) -> Vec<String> {
    let name =
        |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string().unwrap();
    let mut names: Vec<_> = fs::read_dir(folder).unwrap().map(name).collect();
    names.sort();
    names
}

/// Each rank must refuse its folder, with `parts` in the error, and keep all its state.
#[track_caller]
fn assert_refused<M: Module>(
    folders: [&Path; 2],
    (model, inner): (impl Fn() -> M + Sync, fn() -> ModuleOptimizer),
    parts: &[&str],
) {
    let errors = run_threads(2, |worker| {
        let (mut optim, model) = (small_config("1bit").init(inner(), &worker)?, model());
        let before = (bits(&model), optim.residuals()?);
        let failed = optim.load_checkpoint::<_, usize>(folders[worker.rank()], model);
        let (error, model) = failed.unwrap_err().into_parts();
        assert!((bits(&model), optim.residuals()?) == before);
        assert!(optim.inner().to_record().is_empty() && optim.stats().steps == 0);
        worker.barrier()?;
        Ok(error)
    });
    for error in errors.unwrap() {
        assert!(matches!(error, Error::Checkpoint { .. }));
        assert_mentions(error, parts);
    }
}

fn net() -> Net {
    Net::fixed(&Device::flex())
}

fn adam() -> ModuleOptimizer {
    AdamConfig::new().init()
}

#[test]
fn each_damaged_file_is_named() {
    let folder = saved();
    let newest = folder.path().join(NEWEST);
    let files = names(&newest);
    assert_eq!(files.len(), 10, "{files:?}");
    for file in files {
        let path = newest.join(&file);
        let whole = fs::read(&path).unwrap();
        let flipped = |index: usize| {
            let mut bytes = whole.clone();
            bytes[index] ^= 4;
            bytes
        };
        let len = whole.len();
        let (short, long) = (whole[..len - 1].to_vec(), [&whole[..], &[0]].concat());
        let name = path.to_str().unwrap();
        for damaged in [
            flipped(0),
            flipped(9),
            flipped(len / 2),
            flipped(len - 1),
            short,
            long,
            vec![],
        ] {
            fs::write(&path, damaged).unwrap();
            assert_refused([folder.path(); 2], (net, adam), &[name, "damaged"]);
        }
        fs::remove_file(&path).unwrap();
        assert_refused([folder.path(); 2], (net, adam), &[name]);
        fs::write(&path, whole).unwrap();
    }
}

#[test]
fn a_later_version_is_named() {
    let folder = saved();
    let path = folder.path().join(NEWEST).join("manifest");
    let mut bytes = fs::read(&path).unwrap();
    bytes[8] = 9;
    bytes.truncate(bytes.len() - 4);
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    fs::write(path, bytes).unwrap();
    assert_refused([folder.path(); 2], (net, adam), &["manifest", "version 9"]);
}

fn saved_bag(progress: impl serde::Serialize + Sync) -> TempDir {
    let folder = TempDir::new().unwrap();
    run_threads(2, |worker| {
        let mut optim = small_config("1bit").init(adam(), &worker)?;
        let model = Bag::new(&[5, 20], &Device::flex());
        let gradients = model.random_gradients(worker.rank(), 0);
        let model = optim.step(0.1, model, gradients)?;
        Ok(optim.save_checkpoint(&folder, &model, &progress)?)
    })
    .unwrap();
    folder
}

#[test]
fn another_model_optimizer_or_progress_is_named() {
    let folder = saved_bag(1);
    let bag = |lens: &'static [usize], dtype| move || Bag::of_type(lens, dtype, &Device::flex());
    for (model, difference) in [
        (
            bag(&[5, 21], DType::F32),
            "`tensors.1` has shape [20] there and [21] here",
        ),
        (bag(&[5], DType::F32), "`tensors.1` is not in this one"),
        (bag(&[5, 20, 1], DType::F32), "`tensors.2` is not in it"),
        (bag(&[5, 20], DType::F64), "`tensors.0` is f32 there"),
    ] {
        assert_refused(
            [folder.path(); 2],
            (model, adam),
            &["model.bpk", "another model", difference],
        );
    }
    let same = bag(&[5, 20], DType::F32);
    let parts = ["optimizer.bpk", "another optimizer", "of `tensors."];
    assert_refused(
        [folder.path(); 2],
        (same, || SgdConfig::new().init()),
        &parts,
    );

    let folder = saved_bag("epoch one");
    assert_refused(
        [folder.path(); 2],
        (same, adam),
        &["progress is of another type"],
    );
}

#[test]
fn what_could_not_be_resumed_is_not_saved() {
    let folder = TempDir::new().unwrap();
    for (dtype, rate, parts) in [
        // Burn would round this state to f32.
        (DType::F64, 0.1, ["is f64", "Device::default()"]),
        (DType::F32, f64::INFINITY, ["weights", "not finite"]),
    ] {
        run_threads(2, |worker| {
            let mut optim = small_config("1bit").init(adam(), &worker)?;
            let model = Bag::of_type(&[20], dtype, &Device::flex());
            let gradients = model.random_gradients(worker.rank(), 0);
            let model = optim.step(rate, model, gradients)?;
            assert_mentions(
                optim.save_checkpoint(&folder, &model, &0).unwrap_err(),
                &parts,
            );
            Ok(())
        })
        .unwrap();
        assert_eq!(names(folder.path()), ["burn-compress.lock"]);
    }
}

#[test]
fn another_runs_checkpoint_is_not_replaced() {
    let (folder, best) = (saved(), TempDir::new().unwrap());
    run_threads(2, |worker| {
        let new = || small_config("1bit").init(adam(), &worker);
        assert_mentions(
            new()?.save_checkpoint(&folder, &net(), &0).unwrap_err(),
            &[NEWEST, "another run"],
        );
        // A run that has resumed is the same run, in all of its folders.
        for _ in 0..2 {
            let mut optim = new()?;
            let (model, _) = optim.load_checkpoint::<_, usize>(&folder, net())?;
            optim.save_checkpoint(&best, &model, &0)?;
            assert_eq!(
                optim.stats().bytes_sent,
                0,
                "checkpoints do not count as training"
            );
        }
        Ok(())
    })
    .unwrap();
    assert_eq!(names(best.path()), [NEWEST, "burn-compress.lock"]);
}

#[test]
fn only_rank_0_needs_the_disk() {
    let (folder, elsewhere) = (saved(), TempDir::new().unwrap());
    let missing = elsewhere.path().join("missing");
    let config = small_config("1bit").with_delay(true);
    let run = |folders: Option<[&Path; 2]>| {
        let folder = |rank: usize| folders.map(|folders| folders[rank]);
        run_threads(2, |worker| {
            job::train(&worker, (&config, net()), folder(worker.rank()), 4)
        })
        .unwrap()
    };
    assert_refused(
        [&missing, folder.path()],
        (net, adam),
        &[NEWEST, "rank 1 has it and rank 0 does not"],
    );
    assert_eq!(run(Some([folder.path(), &missing])), run(None));
    // The other ranks leave only an empty mark, and need not even be able to.
    assert_eq!(names(&missing).len(), 1);
    let file = elsewhere.path().join("file");
    fs::write(&file, "").unwrap();
    assert_eq!(run(Some([folder.path(), &file])), run(None));
}

#[test]
fn a_wrong_folder_is_not_taken_for_an_empty_one() {
    let folder = saved();
    let newest = folder.path().join(NEWEST);
    assert_refused(
        [&newest; 2],
        (net, adam),
        &["give the folder that holds it"],
    );
    assert_refused([&newest.join("manifest"); 2], (net, adam), &["manifest"]);
}

#[test]
fn saving_deletes_only_its_own_older_checkpoints() {
    let folder = saved();
    let strangers = [
        "burn-compress-000000",
        "burn-compress-000001-best",
        "burn-compress-7",
    ];
    for name in strangers.iter().chain(&["burn-compress-partial"]) {
        fs::create_dir(folder.path().join(name)).unwrap();
        fs::write(folder.path().join(name).join("model.bpk"), "half").unwrap();
    }
    run_threads(2, |worker| {
        job::train(
            &worker,
            (&small_config("1bit"), net()),
            Some(folder.path()),
            3,
        )
    })
    .unwrap();
    let mut expected = [
        strangers.as_slice(),
        &["burn-compress-000003", "burn-compress.lock"],
    ]
    .concat();
    expected.sort_unstable();
    assert_eq!(names(folder.path()), expected);
}

#[test]
fn a_save_that_fails_is_heard_on_every_rank_and_training_goes_on() {
    let folder = saved();
    let lock = File::create(folder.path().join("burn-compress.lock")).unwrap();
    lock.lock().unwrap();
    let file: PathBuf = folder.path().join(NEWEST).join("manifest");
    run_threads(2, |worker| {
        let (mut optim, model) = (sgd(&small_config("1bit"), &worker), net());
        let error = optim.save_checkpoint(&folder, &model, &0).unwrap_err();
        assert!(matches!(error, Error::Checkpoint { .. }));
        assert_mentions(error, &["another job is saving"]);
        assert_mentions(
            optim.save_checkpoint(&file, &model, &0).unwrap_err(),
            &["manifest"],
        );
        let stray = match worker.rank() {
            0 => optim.save_checkpoint(&folder, &model, &0),
            _ => worker.barrier(),
        };
        assert_mentions(stray.unwrap_err(), &["called barrier, not save"]);
        let gradients = model.gradients(worker.rank(), 0);
        Ok(optim.step(0.1, model, gradients).map(drop)?)
    })
    .unwrap();
    assert_eq!(names(folder.path()), [NEWEST, "burn-compress.lock"]);
}

#[test]
fn bytes_damaged_on_the_way_never_replace_a_checkpoint() {
    let folder = saved();
    let tap = |rank, _, outgoing: &mut [Vec<u8>]| {
        if rank == 1 && outgoing[0].len() > 1000 {
            outgoing[0][999] ^= 1;
        }
        Ok(())
    };
    let errors = run_tapped(2, tap, |worker| {
        let mut optim = small_config("1bit").init(adam(), &worker).unwrap();
        let (model, _) = optim.load_checkpoint::<_, usize>(&folder, net()).unwrap();
        optim.save_checkpoint(&folder, &model, &3).unwrap_err()
    });
    for error in errors {
        assert_mentions(error, &["message from rank 1", "checksum"]);
    }
    assert_eq!(names(folder.path()), [NEWEST, "burn-compress.lock"]);
}
