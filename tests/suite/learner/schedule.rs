//! The schedule ends with the run, or the run is refused.

use std::sync::Arc;

use burn::lr_scheduler::composed::ComposedLrSchedulerConfig;
use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn_compress::{CompressedLearner, Method, Worker, run_threads};
use tempfile::TempDir;

use super::counter::{Counter, Loader, data, loader, validated_on};
use super::finished::Stream;
use super::run::{Run, Train};
use super::seeds;
use crate::support::{assert_close, assert_mentions, every_method, small_config};

pub fn decay(steps: usize) -> Result<ModuleLrScheduler, String> {
    LinearLrSchedulerConfig::new(1.0, 0.0, steps).init()
}

pub fn falling(steps: usize) -> Vec<f64> {
    (0..steps)
        .map(|step| 1.0 - step as f64 / steps as f64)
        .collect()
}

#[test]
fn a_schedule_runs_whole_and_once_under_every_method_and_loader_and_on_other_ranks() {
    // Each has 24 batches.
    let loaders: [fn(&Worker) -> Train; 3] = [
        |_| data(2).shuffle(1).num_workers(3).build(seeds(47)).into(),
        |_| loader(2).shuffle(1).build(seeds(47)).into(),
        |_| (Arc::new(Stream(24)) as Loader).into(),
    ];
    for config in every_method(&small_config("4bit")) {
        for (train, is_for_one) in loaders.iter().flat_map(|one| [(one, false), (one, true)]) {
            let mut run = Run {
                config: config.clone(),
                saves: true,
                adapt: match is_for_one {
                    true => |learner| learner.with_schedule_for_one_device(true),
                    false => |learner| learner.with_schedule_for_one_device(false),
                },
                ..Run::new(0, 47)
            };
            let mut rates = |ranks, epochs| {
                run.schedule = decay(4 * 24 / if is_for_one { 1 } else { ranks }).ok();
                (run.ranks, run.epochs) = (ranks, epochs);
                run.over(train).unwrap()[0].rates()
            };
            assert_close(&rates(2, 2), &falling(48)[..24], 1e-9);
            assert_close(&rates(4, 4), &falling(24)[12..], 1e-9);
        }
    }
}

#[test]
fn a_decay_for_one_device_is_refused_until_the_user_says_what_is_meant() {
    let cosine = ComposedLrSchedulerConfig::new()
        .cosine(CosineAnnealingLrSchedulerConfig::new(1.0, 60))
        .linear(LinearLrSchedulerConfig::new(0.01, 1.0, 35));
    // The warm-up of the second outlasts the run, and the third ends a little early.
    for (schedule, accumulation) in [(decay(120), 1), (cosine.init(), 2), (decay(100), 1)] {
        let mut run = Run {
            epochs: 3,
            accumulation,
            schedule: schedule.ok(),
            ..Run::new(4, 400)
        };
        let last_rate = |run: &Run| {
            let models = run.over(|_| loader(10).build(seeds(400)));
            models.map(|models| models[0].rates().pop().unwrap())
        };
        assert_mentions(
            last_rate(&run).unwrap_err(),
            &[
                "`CompressedLearner::scheduled`",
                "`with_schedule_for_one_device`",
            ],
        );
        run.adapt = |learner| learner.with_schedule_for_one_device(true);
        assert!(last_rate(&run).unwrap() < 0.05);
        run.adapt = |learner| learner.with_schedule_for_one_device(false);
        assert!(last_rate(&run).unwrap() > 0.1);
    }
}

/// The last step has a batch for only one of the two ranks.
#[test]
fn the_steps_add_up_to_the_sum_of_the_rates() {
    let local = small_config("none").with_local_steps(8);
    let updates = local.clone().with_method(Method::Updates);
    let outer = local.with_method(Method::Outer).with_outer_momentum(0.0);
    for config in [small_config("4bit"), updates, outer] {
        for workers in [None, Some(0), Some(4), Some(8)] {
            let folder = TempDir::new().unwrap();
            let sums = run_threads(2, |worker| {
                let model = Counter::new(1);
                model.log.lock().unwrap().has_constant_gradient = true;
                let learner = CompressedLearner::new(
                    model,
                    super::counter::optimizer(&config, &worker),
                    decay(33)?,
                );
                let build = |train, valid| validated_on(folder.path(), train, valid).num_epochs(3);
                let result = match workers {
                    Some(workers) => {
                        let train = data(10).shuffle(1).num_workers(workers).build(seeds(206));
                        learner.launch_on(train, data(1).build(seeds(1)), build)
                    }
                    None => {
                        let train = loader(10).shuffle(1).build(seeds(206));
                        learner.launch(build(train, loader(1).build(seeds(1))))
                    }
                };
                Ok(result?.model.weights()[0])
            });
            assert_close(&sums.unwrap(), &[17.0; 2], 1e-4);
        }
    }
}

#[test]
fn a_schedule_from_the_steps_ends_with_uneven_batches_and_with_own_data() {
    let run = Run {
        epochs: 2,
        accumulation: 2,
        schedule: None,
        ..Run::new(3, 100)
    };
    // A step takes 18 of the 100 items.
    let uneven = run.over(|worker| data(2 + worker.rank()).build(seeds(100)));
    assert_close(&uneven.unwrap()[0].rates(), &falling(2 * 6), 1e-9);

    let own = Run {
        adapt: |learner| learner.with_own_data(true),
        ..run
    };
    let files = own.over(|worker| loader(4).build(seeds([10, 37, 0][worker.rank()])));
    assert_close(&files.unwrap()[0].rates(), &falling(2 * 5), 1e-9);
    let refusal = own.over(|_| Arc::new(Stream(5)) as Loader).unwrap_err();
    assert_mentions(refusal, &["schedule", "stream"]);
}

#[test]
fn a_schedule_from_the_steps_goes_on_within_an_epoch_on_other_ranks_and_batches() {
    let run = Run {
        epochs: 2,
        schedule: None,
        ..Run::new(2, 120)
    };
    let [first, rest] = run.with_stop(45);
    let before = first.over(|_| data(2).build(seeds(120))).unwrap();
    assert_close(&before[0].rates(), &falling(60)[..45], 1e-9);
    let after = rest
        .on_ranks(4)
        .over(|_| data(3).build(seeds(120)))
        .unwrap();
    assert_close(&after[0].rates(), &falling(20)[15..], 1e-9);
}
