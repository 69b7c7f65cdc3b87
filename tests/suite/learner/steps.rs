//! The user's hook and a resumed run, against what plain Burn does on one device.

use std::path::Path;

use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::optim::AdamConfig;
use burn::train::Learner;
use burn_compress::{CompressedLearner, CompressedOptimizerConfig, Method, run_threads};
use tempfile::TempDir;

use super::counter::{Counter, loader, plain, sorted, training};
use super::schedule::{decay, falling};
use super::seeds;
use crate::support::{adam, assert_close, assert_mentions, small_config, values};

#[test]
fn the_hook_keeps_the_average_that_it_keeps_on_one_device() {
    let folder = TempDir::new().unwrap();
    let train =
        |batch_size| training(folder.path(), loader(batch_size).build(seeds(48))).num_epochs(3);
    let expected = values::<f32, 1>(plain(train(8), 48, 1.0).average.value());
    assert!(expected[0] > 0.2);
    for config in [
        small_config("none"),
        small_config("none").with_method(Method::Updates),
    ] {
        run_threads(4, |worker| {
            let result = CompressedLearner::new(
                Counter::new(48),
                super::counter::optimizer(&config, &worker),
                1.0,
            )
            .launch(train(2))?;
            assert_close(&values(result.model.average.value()), &expected, 1e-5);
            Ok(())
        })
        .unwrap();
    }
}

/// One epoch of 400 items, interrupted once the items before `stop` are done.
fn run_until(
    folder: &Path,
    config: &CompressedOptimizerConfig,
    (ranks, batch_size): (usize, usize),
    stop: usize,
) -> Vec<Counter> {
    let models = run_threads(ranks, |worker| {
        let training = training(folder, loader(batch_size).build(seeds(400)));
        let (model, interrupter) = (Counter::new(400), training.interrupter());
        model.watch(move |batches| {
            if stop < 400 && batches * ranks * batch_size == stop {
                interrupter.stop(None);
            }
        });
        let schedule = decay(400 / ranks / batch_size)?;
        let learner = CompressedLearner::new(
            model,
            adam(&super::counter::declared(config), &worker),
            schedule,
        );
        let result = learner
            .with_checkpoints(folder.join("resume"))
            .launch(training)?;
        assert_eq!(result.interrupted.is_some(), stop < 400);
        Ok(result.model)
    });
    models.unwrap()
}

#[test]
fn a_run_that_is_interrupted_at_step_90_of_100_has_10_left() {
    let local = small_config("1bit")
        .with_method(Method::Outer)
        .with_local_steps(5);
    for config in [
        small_config("1bit"),
        small_config("1bit").with_delay(true),
        local,
    ] {
        let [whole, broken] = [(); 2].map(|()| TempDir::new().unwrap());
        let steps = |models: &[Counter]| models[0].log.lock().unwrap().trained.len();
        assert_eq!(steps(&run_until(broken.path(), &config, (2, 2), 360)), 90);
        let resumed = run_until(broken.path(), &config, (2, 2), 400);
        assert_eq!(steps(&resumed), 10);
        assert_eq!(
            resumed[0].weights(),
            run_until(whole.path(), &config, (2, 2), 400)[0].weights()
        );
    }
}

#[test]
fn the_rest_of_an_epoch_goes_to_other_ranks_with_other_batches() {
    let (folder, config) = (TempDir::new().unwrap(), small_config("1bit"));
    run_until(folder.path(), &config, (2, 2), 360);
    let resumed = run_until(folder.path(), &config, (5, 1), 400);
    assert_eq!(
        sorted(resumed.iter().flat_map(Counter::trained)),
        sorted(360..400)
    );
    assert_close(&resumed[0].rates(), &falling(80)[72..], 1e-9);
}

#[test]
fn a_run_of_plain_burn_goes_on_with_two_ranks() {
    let [whole, broken] = [(); 2].map(|()| TempDir::new().unwrap());
    let train = |folder: &TempDir, batch_size, epochs| {
        let training = training(folder.path(), loader(batch_size).build(seeds(48)));
        training.num_epochs(epochs).with_default_checkpointers()
    };
    let schedule = || LinearLrSchedulerConfig::new(0.1, 0.0, 48).init().unwrap();
    let alone = |folder, epochs| {
        let learner = Learner::new(Counter::new(48), AdamConfig::new().init(), schedule());
        train(folder, 4, epochs).launch(learner).model.weights()
    };
    let (expected, halfway) = (alone(&whole, 4), alone(&broken, 2));
    assert!(expected[47] - halfway[47] > 0.1);
    run_threads(2, |worker| {
        let launch = |items, epoch, epochs| {
            let learner = CompressedLearner::new(
                Counter::new(items),
                adam(&small_config("none"), &worker),
                schedule(),
            );
            let training = train(&broken, 2, epochs).checkpoint(epoch);
            learner
                .with_checkpoints(broken.path().join(format!("resume {items}")))
                .launch(training)
        };
        // Rank 1 alone lacks its files.
        let missing = launch(48, 2 + 7 * worker.rank(), 4).err().unwrap();
        assert_mentions(missing, &["Burn cannot start it", "model checkpoint"]);
        assert_mentions(launch(49, 2, 4).err().unwrap(), &["weights", "shape"]);

        launch(48, 2, 3)?;
        // The same program again goes on from its own checkpoint, which is further.
        let model = launch(48, 2, 4)?.model;
        assert_close(&model.weights(), &expected, 1e-5);
        assert_eq!(model.rates().len(), 12);
        let average = |model: Counter| values::<f32, 1>(model.average.value());
        assert_eq!(average(launch(48, 3, 4)?.model), average(model));
        Ok(())
    })
    .unwrap();
}

#[test]
fn burns_files_are_refused_if_they_lack_state_of_the_run() {
    let outer = small_config("none").with_method(Method::Outer);
    for (config, is_whole) in [
        (small_config("1bit"), false),
        (outer.with_local_steps(2), false),
        (small_config("none").with_method(Method::Updates), false),
        (small_config("1bit").with_dense_warmup(100), false),
        (small_config("none"), true),
    ] {
        let folder = TempDir::new().unwrap();
        let train = |epochs| {
            let training = training(folder.path(), loader(2).build(seeds(48)));
            training.num_epochs(epochs).with_default_checkpointers()
        };
        // Each launch has its own threads, so Burn has written all its files before the next.
        let launch = |config: &_, from: Option<usize>, resets: bool, own: bool| {
            run_threads(2, |worker| {
                let optim = adam(&super::counter::declared(config), &worker);
                let mut learner = CompressedLearner::new(Counter::new(48), optim, 0.1);
                if own {
                    learner = learner.with_checkpoints(folder.path().join("resume"));
                }
                let training = from
                    .into_iter()
                    .fold(train(from.unwrap_or(0) + 1), |all, epoch| {
                        all.checkpoint(epoch)
                    });
                Ok(learner
                    .with_residual_reset(resets)
                    .launch(training)?
                    .model
                    .rates()
                    .len())
            })
        };
        assert_eq!(launch(&config, None, false, true).unwrap(), [12; 2]);
        // It is the run that wrote the files that counts, and not the one that reads them.
        match launch(&small_config("none"), Some(1), false, false) {
            Ok(steps) => assert!(is_whole && steps == [12; 2]),
            Err(error) => {
                assert!(!is_whole);
                assert_mentions(error, &["with_checkpoints", "with_residual_reset(true)"]);
            }
        }
        assert_eq!(launch(&config, Some(1), true, false).unwrap(), [12; 2]);
        assert_eq!(launch(&config, Some(1), false, true).unwrap(), [12; 2]);
        // Plain Burn reads the marked files, and those that it writes have no mark.
        let plain = Learner::new(Counter::new(48), burn::optim::SgdConfig::new().init(), 0.1);
        assert!(train(3).checkpoint(2).launch(plain).error.is_none());
        assert_eq!(launch(&config, Some(3), false, false).unwrap(), [12; 2]);
    }
}

#[test]
fn the_mark_of_version_1_is_still_seen() {
    let folder = TempDir::new().unwrap();
    std::fs::create_dir(folder.path().join("checkpoint")).unwrap();
    for file in std::fs::read_dir(crate::support::fixture("marked_v1"))
        .unwrap()
        .flatten()
    {
        std::fs::copy(
            file.path(),
            folder.path().join("checkpoint").join(file.file_name()),
        )
        .unwrap();
    }
    let resume = |resets| {
        run_threads(1, |worker| {
            let learner =
                CompressedLearner::new(Counter::new(48), adam(&small_config("none"), &worker), 0.1);
            let training = training(folder.path(), loader(2).build(seeds(48)))
                .num_epochs(2)
                .with_default_checkpointers();
            Ok(learner
                .with_residual_reset(resets)
                .launch(training.checkpoint(1))?
                .model
                .rates()
                .len())
        })
    };
    assert_mentions(resume(false).unwrap_err(), &["with_residual_reset(true)"]);
    assert_eq!(resume(true).unwrap(), [24]);
}

#[test]
fn sharding_refuses_a_hook_that_it_would_skip_and_a_save_of_one_share() {
    let folder = TempDir::new().unwrap();
    for (saves, cause) in [(false, "TrainStep::optimize"), (true, "with_checkpoints")] {
        run_threads(2, |worker| {
            let optim =
                super::counter::optimizer(&small_config("none").with_sharding(true), &worker);
            let mut training = training(folder.path(), loader(2).build(seeds(8)));
            if saves {
                training = training.with_default_checkpointers();
            }
            let refused = CompressedLearner::new(Counter::new(8), optim, 1.0).launch(training);
            assert_mentions(refused.err().unwrap(), &["sharding", cause]);
            Ok(())
        })
        .unwrap();
    }
}
