//! Burn's `SupervisedTraining` on several ranks: one end, checkpoints, and lost ranks.

#![cfg(all(feature = "train", feature = "flex"))]

mod counter;
mod dealing;
mod drawn;
mod finished;
#[cfg(feature = "iroh")]
mod joining;
mod metrics;
mod pacing;
mod programs;
mod run;
mod schedule;
mod steps;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataloader::{DataLoader, DataLoaderBuilder};
use burn::data::dataset::{Dataset, DatasetError, InMemDataset};
use burn::module::Param;
use burn::optim::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::prelude::*;
use burn::train::metric::LossMetric;
use burn::train::metric::store::{Aggregate, Direction, Split};
use burn::train::{
    InferenceStep, LearnerSummary, MetricEarlyStoppingStrategy, RegressionOutput,
    StoppingCondition, SupervisedTraining, TrainLoader, TrainOutput, TrainStep,
};
use burn_compress::{
    Checkpoints, CompressedLearner, CompressedOptimizerConfig, DistributedLoaderBuilder, Method,
    Worker, run_threads,
};
use tempfile::TempDir;

use self::counter::Counter;
use crate::cluster::{Cluster, Death};
use crate::parts::entries;
use crate::process::{cast, signal};
use crate::support::{
    adam, assert_close, assert_mentions, fixture, random, sgd, small_config, tensor, values,
};

const WIDTH: usize = 256;

/// It learns the mean of its items.
#[derive(Module, Debug)]
struct Centre {
    point: Param<Tensor<2>>,
}

impl Centre {
    fn new() -> Self {
        Self {
            point: Param::from_tensor(Tensor::zeros([1, WIDTH], &Device::flex().autodiff())),
        }
    }

    fn output(&self, items: Tensor<2>) -> RegressionOutput {
        let loss = (self.point.val() - items.clone())
            .square()
            .sum_dim(1)
            .mean();
        RegressionOutput::new(loss, self.point.val(), items)
    }

    fn weights(&self) -> Vec<f32> {
        values(self.point.val())
    }
}

impl TrainStep for Centre {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, items: Tensor<2>) -> TrainOutput<RegressionOutput> {
        let output = self.output(items);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Centre {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, items: Tensor<2>) -> RegressionOutput {
        self.output(items)
    }
}

/// An item is the seed of its values, which lie around this.
struct Around(f32);

impl Batcher<u64, Tensor<2>> for Around {
    fn batch(&self, seeds: Vec<u64>, device: &Device) -> Tensor<2> {
        let items: Vec<f32> = seeds.iter().flat_map(|&seed| random(WIDTH, seed)).collect();
        tensor(&items, [seeds.len(), WIDTH], device) + self.0
    }
}

fn loader(centre: f32) -> DataLoaderBuilder<u64, Tensor<2>> {
    DataLoaderBuilder::new(Around(centre)).batch_size(2)
}

fn data(centre: f32) -> DistributedLoaderBuilder<u64, Tensor<2>> {
    DistributedLoaderBuilder::new(Around(centre)).batch_size(2)
}

fn seeds(items: u64) -> InMemDataset<u64> {
    InMemDataset::new((0..items).collect())
}

/// The validation items lie the other way, so their loss only ever rises.
fn training(folder: &Path, train: Arc<dyn DataLoader<Tensor<2>>>) -> SupervisedTraining<Centre> {
    validated_on(folder, train, loader(-3.0).build(seeds(5)))
}

fn validated_on(
    folder: &Path,
    train: TrainLoader<Centre>,
    valid: TrainLoader<Centre>,
) -> SupervisedTraining<Centre> {
    SupervisedTraining::new(folder, train, valid)
        .metrics((LossMetric::new(),))
        .with_application_logger(None)
}

fn epochs_logged(folder: &Path) -> usize {
    LearnerSummary::new(folder, &["Loss"]).unwrap().epochs
}

#[test]
fn rank_0_logs_the_ratio_and_the_loss_on_the_whole_validation_set() {
    let folder = TempDir::new().unwrap();
    let config = small_config("1bit").with_block_size(128);
    let models = run_threads(2, |worker| {
        let learner = CompressedLearner::new(Centre::new(), sgd(&config, &worker), 0.05);
        let (train, valid) = (
            data(3.0).num_workers(2).build(seeds(200)),
            data(-3.0).build(seeds(5)),
        );
        let build =
            |train, valid| validated_on(folder.path(), train, valid).with_default_checkpointers();
        Ok(learner.launch_on(train, valid, build)?.model)
    });
    let metrics = LearnerSummary::new(folder.path(), &["Loss", "Compression Ratio"])
        .unwrap()
        .metrics;
    let ratio = metrics
        .train
        .iter()
        .find(|metric| metric.name == "Compression Ratio")
        .unwrap();
    assert!(ratio.entries[0].value > 3.0);

    let model = models.unwrap().remove(1);
    let loss = |batch: &[u64]| {
        model
            .output(Around(-3.0).batch(batch.to_vec(), &Device::flex()))
            .loss
            .into_scalar::<f64>()
    };
    let of_batches = (loss(&[0, 1]) + loss(&[2, 3]) + loss(&[4])) / 3.0;
    assert_close(&[metrics.valid[0].entries[0].value], &[of_batches], 0.01);
    assert_eq!(
        Centre::new()
            .load_file(folder.path().join("checkpoint/model-1"))
            .weights(),
        model.weights()
    );
}

fn stopping_after(n_epochs: usize) -> MetricEarlyStoppingStrategy {
    MetricEarlyStoppingStrategy::new(
        &LossMetric::new(),
        Aggregate::Mean,
        Direction::Lowest,
        Split::Valid,
        StoppingCondition::NoImprovementSince { n_epochs },
    )
}

/// With a worker, only its slice, as the fixtures of versions 1 and 2 had it.
fn shuffled(
    items: impl Dataset<u64> + 'static,
    worker: Option<&Worker>,
) -> Arc<dyn DataLoader<Tensor<2>>> {
    let all = loader(3.0).shuffle(5).build(items);
    let edge = |rank: usize| (rank * all.num_items()).div_ceil(2);
    worker.map_or(all.clone(), |worker| {
        all.slice(edge(worker.rank()), edge(worker.rank() + 1))
    })
}

/// Shuffled, under a schedule, and with early stopping after `patience` epochs.
fn launch(
    worker: &Worker,
    config: &CompressedOptimizerConfig,
    folder: &Path,
    (epochs, patience): (usize, usize),
    in_slices: bool,
) -> Vec<f32> {
    let training = training(folder, shuffled(seeds(11), in_slices.then_some(worker)))
        .num_epochs(epochs)
        .early_stopping(stopping_after(patience));
    let schedule = ExponentialLrSchedulerConfig::new(0.1, 0.9).init().unwrap();
    let learner = CompressedLearner::new(Centre::new(), adam(config, worker), schedule);
    learner
        .with_own_data(in_slices)
        .with_checkpoints(folder.join("resume"))
        .launch(training)
        .unwrap()
        .model
        .weights()
}

#[test]
fn a_resumed_training_has_the_same_bits_and_stops_early_at_the_same_epoch() {
    let local = small_config("1bit")
        .with_method(Method::Updates)
        .with_local_steps(2);
    let outer = local.clone().with_method(Method::Outer);
    for config in [small_config("1bit").with_delay(true), local, outer] {
        let [whole, broken] = [(); 2].map(|()| TempDir::new().unwrap());
        let run = |folder: &TempDir, epochs| {
            run_threads(2, |worker| {
                Ok(launch(&worker, &config, folder.path(), (epochs, 3), false))
            })
            .unwrap()
        };
        let unbroken = run(&whole, 50);
        assert!(unbroken[0] == unbroken[1] && epochs_logged(whole.path()) == 4);
        assert_ne!(run(&broken, 2), unbroken);
        // The second time there is nothing left to do.
        assert_eq!(
            [run(&broken, 50), run(&broken, 50)],
            [unbroken.clone(), unbroken]
        );
        assert_eq!(epochs_logged(broken.path()), 4);
    }
}

fn copy_folder(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for path in entries(from) {
        let copy = to.join(path.file_name().unwrap());
        if path.is_dir() {
            copy_folder(&path, &copy);
        } else {
            std::fs::copy(path, copy).unwrap();
        }
    }
}

/// It is `launch` on 2 ranks after one epoch, and has each rank's optimizer and the outer momentum.
#[test]
fn the_version_1_fixture_opens() {
    let config = small_config("none")
        .with_method(Method::Updates)
        .with_local_steps(2)
        .with_outer_momentum(0.5);
    let run = |folder: &Path| {
        run_threads(2, |worker| {
            Ok(launch(&worker, &config, folder, (2, 9), true))
        })
        .unwrap()
        .remove(0)
    };
    let [fresh, resumed] = [(); 2].map(|()| TempDir::new().unwrap());
    copy_folder(&fixture("learner_v1"), &resumed.path().join("resume"));
    assert_close(&run(resumed.path()), &run(fresh.path()), 1e-4);
    assert!(
        !resumed.path().join("train/epoch-1").exists()
            && fresh.path().join("train/epoch-1").exists()
    );
}

#[test]
fn an_interruption_or_a_bad_item_on_one_rank_ends_all() {
    struct Broken;
    impl Dataset<u64> for Broken {
        fn get(&self, index: usize) -> Result<u64, DatasetError> {
            if index == 9 {
                Err(DatasetError::new(std::io::Error::other("bad sector")))
            } else {
                Ok(0)
            }
        }

        fn len(&self) -> usize {
            12
        }
    }
    let folder = TempDir::new().unwrap();
    run_threads(3, |worker| {
        let learner =
            || CompressedLearner::new(Centre::new(), sgd(&small_config("1bit"), &worker), 0.05);
        let stopped = training(folder.path(), loader(3.0).build(seeds(12))).num_epochs(usize::MAX);
        if worker.rank() == 1 {
            stopped.interrupter().stop(Some("tea time"));
        }
        assert_eq!(
            learner()
                .launch(stopped)?
                .interrupted
                .unwrap()
                .reason
                .unwrap(),
            "tea time"
        );

        let failed = learner().launch(training(folder.path(), loader(3.0).build(Broken)));
        assert_mentions(failed.err().unwrap(), &["failed", "bad sector"]);
        Ok(())
    })
    .unwrap();
}

/// Calls a closure with each item that is read.
struct Watched<F>(usize, F);

impl<F: Fn(usize) + Send + Sync> Dataset<u64> for Watched<F> {
    fn get(&self, index: usize) -> Result<u64, DatasetError> {
        self.1(index);
        Ok(index as u64)
    }

    fn len(&self) -> usize {
        self.0
    }
}

#[test]
fn survivors_deal_the_data_again_and_go_on_where_they_were() {
    let deaths = [0, 2]
        .into_iter()
        .flat_map(|rank| (0..90).step_by(7).map(move |after| (rank, after)));
    for (rank, after) in deaths {
        let folder = TempDir::new().unwrap();
        let cluster = Cluster {
            deaths: vec![Death {
                rank,
                after,
                unreached: None,
            }],
            ..Cluster::of(&[0; 3])
        };
        let results = cluster.run(|worker, node| {
            let model = Counter::new(24);
            model.watch(move |_| node.arm_if(true));
            let optim = sgd(&small_config("none"), &worker);
            let [train, valid] =
                [24, 4].map(|items| counter::data(2).shuffle(1).build(seeds(items)));
            let result = CompressedLearner::scheduled(model, optim, schedule::decay)
                .with_checkpoint_parts(Checkpoints::new(folder.path().join("parts")))
                .with_recovery(true)
                .launch_on(train, valid, |train, valid| {
                    counter::validated_on(folder.path(), train, valid).num_epochs(5)
                });
            result.map_or_else(
                |failed| (false, failed.into_model()),
                |result| (true, result.model),
            )
        });
        let (has_ended, mut models): (Vec<bool>, Vec<Counter>) = results.into_iter().unzip();
        assert_eq!(has_ended, [0, 1, 2].map(|other| other != rank));
        // Only batches of the step that failed are done again.
        let trained: Vec<u64> = models.iter().flat_map(Counter::trained).collect();
        let times = |item| trained.iter().filter(|&&other| other == item).count();
        assert!(
            (0..24).all(|item| (5..=6).contains(&times(item)))
                && trained.len().abs_diff(5 * 24) <= 6
        );

        models.remove(rank);
        assert!(
            models[0].weights() == models[1].weights(),
            "rank {rank} after {after}"
        );
        // The schedule was for 3 ranks, and ends with the run all the same.
        let rates = models[1].rates();
        assert!(rates.is_sorted_by(|a, b| a >= b), "{rates:?}");
        assert!((0.04..0.11).contains(&rates[rates.len() - 1]), "{rates:?}");
    }
}

#[test]
fn a_rank_that_takes_the_place_of_rank_0_stops_early_too() {
    let folder = TempDir::new().unwrap();
    let cluster = Cluster {
        deaths: vec![Death {
            rank: 0,
            after: 60,
            unreached: None,
        }],
        ..Cluster::of(&[0; 2])
    };
    let results = cluster.run(|worker, node| {
        let read = Arc::new(AtomicUsize::new(0));
        let count = Arc::clone(&read);
        let data = Watched(8, move |_| _ = count.fetch_add(1, Ordering::Relaxed));
        node.arm_if(true);
        let training = training(folder.path(), loader(3.0).build(data));
        let result =
            CompressedLearner::new(Centre::new(), sgd(&small_config("none"), &worker), 0.01)
                .with_own_data(true)
                .with_recovery(true)
                .with_epoch_restart(true)
                .launch(training.num_epochs(50).early_stopping(stopping_after(6)));
        result.ok().map(|_| read.load(Ordering::Relaxed))
    });
    assert!(
        results[0].is_none() && (7 * 8..14 * 8).contains(&results[1].unwrap()),
        "{results:?}"
    );
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Slices,
    Burns,
    Distributed,
}

/// Two epochs on 2 ranks. `on_read` gets each item's index. Returns the weights, and if it was stopped.
fn launch_in_parts(folder: &Path, on_read: fn(usize), way: Way) -> (Vec<f32>, bool) {
    try_in_parts(folder, on_read, way, false).unwrap()
}

fn try_in_parts(
    folder: &Path,
    on_read: fn(usize),
    way: Way,
    restarts: bool,
) -> burn_compress::Result<(Vec<f32>, bool)> {
    let results = run_threads(2, |worker| {
        let mut optim = sgd(&small_config("none"), &worker);
        optim.stop_on_signals()?;
        let schedule = ExponentialLrSchedulerConfig::new(0.1, 0.9).init().unwrap();
        let learner = CompressedLearner::new(Centre::new(), optim, schedule)
            .with_own_data(way == Way::Slices)
            .with_epoch_restart(restarts)
            .with_checkpoint_parts(Checkpoints::new(folder.join("resume")));
        let items = Watched(25, on_read);
        let result = if way == Way::Distributed {
            let train = data(3.0).shuffle(5).random_items(true).build(items);
            learner.launch_on(train, data(-3.0).build(seeds(5)), |train, valid| {
                validated_on(folder, train, valid).num_epochs(2)
            })?
        } else {
            let train = shuffled(items, (way == Way::Slices).then_some(&worker));
            learner.launch(training(folder, train).num_epochs(2))?
        };
        Ok((result.model.weights(), result.interrupted.is_some()))
    });
    Ok(results?.remove(0))
}

#[test]
#[cfg(unix)]
fn a_signal_stops_it_within_an_epoch_and_it_resumes_to_the_same_bits() {
    let cast = cast!(|role| {
        static READ: AtomicUsize = AtomicUsize::new(0);
        let (_, is_stopped) = launch_in_parts(
            &role.folder,
            |_| {
                if READ.fetch_add(1, Ordering::Relaxed) == 9 {
                    signal("TERM", std::process::id());
                    // The signal may reach another thread a moment later.
                    std::thread::sleep(std::time::Duration::from_millis(200));
                }
            },
            Way::Distributed,
        );
        assert!(is_stopped);
    });
    cast.succeed(&[], "stopped");
    assert!(!cast.folder().join("valid/epoch-1").exists());
    let unbroken = launch_in_parts(TempDir::new().unwrap().path(), |_| {}, Way::Distributed);
    assert_eq!(
        launch_in_parts(cast.folder(), |_| {}, Way::Distributed),
        unbroken
    );
}

/// All are `launch_in_parts`, stopped within its first epoch.
#[test]
fn the_fixtures_of_versions_2_to_4_open() {
    for (name, way) in [
        ("learner_v2", Way::Slices),
        ("learner_v3", Way::Burns),
        ("learner_v3", Way::Distributed),
        ("learner_v4", Way::Distributed),
        ("learner_v4_fingerprints", Way::Burns),
    ] {
        let [fresh, resumed] = [(); 2].map(|()| TempDir::new().unwrap());
        copy_folder(&fixture(name), &resumed.path().join("resume"));
        let (weights, _) = launch_in_parts(resumed.path(), |_| {}, way);
        assert_close(
            &weights,
            &launch_in_parts(fresh.path(), |_| {}, way).0,
            1e-4,
        );
        let steps_logged = |folder: &TempDir| {
            let log = std::fs::read_to_string(folder.path().join("train/epoch-1/Loss.log"));
            log.unwrap().lines().count()
        };
        assert!(steps_logged(&resumed) < steps_logged(&fresh));
    }
}

#[test]
fn an_epoch_of_version_2_over_shared_data_starts_again_only_on_request() {
    let folder = TempDir::new().unwrap();
    copy_folder(&fixture("learner_v2"), &folder.path().join("resume"));
    let launch = |restarts| try_in_parts(folder.path(), |_| {}, Way::Distributed, restarts);
    assert_mentions(
        launch(false).unwrap_err(),
        &["version 2", "with_epoch_restart"],
    );
    launch(true).unwrap();
    let log = std::fs::read_to_string(folder.path().join("train/epoch-1/Loss.log"));
    // A line for each of its 13 batches, and one for the epoch.
    assert_eq!(log.unwrap().lines().count(), 14);
}
