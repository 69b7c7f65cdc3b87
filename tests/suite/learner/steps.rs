//! The schedule, the user's hook and a resumed run, against what plain Burn does on one device.

use std::path::Path;
use std::sync::Arc;

use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::optim::AdamConfig;
use burn::train::{Interrupter, Learner};
use burn_compress::{CompressedLearner, CompressedOptimizerConfig, Method, run_threads};
use tempfile::TempDir;

use super::counter::{Counter, Loader, loader, plain, sorted, training};
use super::dealing::Stream;
use super::{Watched, seeds};
use crate::support::{
    adam, assert_close, assert_mentions, every_method, sgd, small_config, values,
};

const ITEMS: usize = 47;
const BATCHES: usize = 24;

fn decay(steps: usize) -> ModuleLrScheduler {
    LinearLrSchedulerConfig::new(1.0, 0.0, steps)
        .init()
        .unwrap()
}

fn falling(steps: usize) -> Vec<f64> {
    (0..steps)
        .map(|step| 1.0 - step as f64 / steps as f64)
        .collect()
}

fn every_loader() -> [Loader; 3] {
    let shuffled = |workers| {
        loader(2)
            .shuffle(1)
            .num_workers(workers)
            .build(seeds(ITEMS as u64))
    };
    [shuffled(0), shuffled(3), Arc::new(Stream(BATCHES as u64))]
}

/// The rates of the steps that this run takes.
fn rates(
    (config, loader): (&CompressedOptimizerConfig, usize),
    folder: &Path,
    (ranks, epochs): (usize, usize),
    is_for_one: bool,
) -> Vec<f64> {
    let rates = run_threads(ranks, |worker| {
        let schedule = decay(4 * BATCHES / if is_for_one { 1 } else { ranks });
        let learner = CompressedLearner::new(Counter::new(ITEMS), sgd(config, &worker), schedule)
            .with_schedule_for_one_device(is_for_one)
            .with_checkpoints(folder.join("resume"));
        let training = training(folder, every_loader()[loader].clone());
        Ok(learner.launch(training.num_epochs(epochs))?.model.rates())
    });
    rates.unwrap().remove(0)
}

#[test]
fn a_schedule_runs_whole_and_once_under_every_method_and_loader_and_on_other_ranks() {
    for config in every_method(&small_config("4bit")) {
        for (loader, is_for_one) in (0..3).flat_map(|loader| [(loader, false), (loader, true)]) {
            let folder = TempDir::new().unwrap();
            let run = |ranks_and_epochs| {
                rates(
                    (&config, loader),
                    folder.path(),
                    ranks_and_epochs,
                    is_for_one,
                )
            };
            assert_close(&run((2, 2)), &falling(48)[..24], 1e-9);
            // Their mean is 0.27.
            assert_close(&run((4, 4)), &falling(24)[12..], 1e-9);
        }
    }
}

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
            let result = CompressedLearner::new(Counter::new(48), sgd(&config, &worker), 1.0)
                .launch(train(2))?;
            assert_close(&values(result.model.average.value()), &expected, 1e-5);
            Ok(())
        })
        .unwrap();
    }
}

/// One epoch of 400 items, interrupted as soon as it reads item `stop`.
fn run_until(
    folder: &Path,
    config: &CompressedOptimizerConfig,
    (ranks, batch_size): (usize, usize),
    stop: usize,
) -> Vec<Counter> {
    let models = run_threads(ranks, |worker| {
        let interrupter = Interrupter::new();
        let trigger = interrupter.clone();
        let data = Watched(400, move |index| {
            if index == stop {
                trigger.stop(None);
            }
        });
        let training =
            training(folder, loader(batch_size).build(data)).with_interrupter(interrupter);
        let learner = CompressedLearner::new(
            Counter::new(400),
            adam(config, &worker),
            decay(400 / ranks / batch_size),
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
