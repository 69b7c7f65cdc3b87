//! The ranks together get what one device gets, from every dataset, and each loads only its own items.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::transform::{
    ComposedDataset, Mapper, MapperDataset, PartialDataset, SamplerDataset, SamplerDatasetOptions,
    SelectionDataset, ShuffledDataset, WindowsDataset,
};
use burn::data::dataset::{Dataset, DatasetError, InMemDataset};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::train::metric::AccuracyMetric;
use burn::train::{
    ClassificationOutput, InferenceStep, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_compress::{
    CompressedLearner, CompressedOptimizerConfig, DistributedLoaderBuilder, Method, Worker,
    run_threads,
};
use tempfile::TempDir;

use super::counter::{Counter, data, loader, logged, plain, sorted, training};
use super::run::{Run, Train, all_trained, each};
use super::schedule::falling;
use super::{Watched, seeds};
use crate::cluster::{Cluster, Death};
use crate::support::{
    adam, assert_close, assert_mentions, filled, random, sgd, small_config, tensor, values,
};

const ITEMS: usize = 53;

pub fn draws(size: usize, replaces: bool) -> SamplerDatasetOptions {
    let options = SamplerDatasetOptions::default().with_replace_samples(replaces);
    options.with_fixed_size(size).with_seed(3)
}

fn sampler(size: usize, replaces: bool) -> SamplerDataset<InMemDataset<u64>, u64> {
    SamplerDataset::new(seeds(ITEMS as u64), draws(size, replaces))
}

pub fn with_and_without_local_steps() -> [CompressedOptimizerConfig; 2] {
    let local = small_config("1bit").with_method(Method::Outer);
    [small_config("none"), local.with_local_steps(5)]
}

fn every_dataset() -> Vec<Box<dyn Dataset<u64>>> {
    struct Last;
    impl Mapper<Vec<u64>, u64> for Last {
        fn map(&self, window: &Vec<u64>) -> u64 {
            window[2]
        }
    }
    let all = || seeds(ITEMS as u64);
    vec![
        Box::new(all()),
        Box::new(seeds(2)),
        Box::new(ShuffledDataset::new(all(), 7)),
        Box::new(PartialDataset::new(all(), 5, 30)),
        Box::new(SelectionDataset::from_indices_checked(
            all(),
            vec![9, 4, 4, 50, 1, 17, 30],
        )),
        Box::new(MapperDataset::new(WindowsDataset::new(all(), 3), Last)),
    ]
}

/// Its last accumulation is short, on some ranks more than on others.
#[test]
fn three_ranks_take_the_steps_of_one_device_with_three_times_the_batch() {
    for index in 0..every_dataset().len() {
        for (seed, accumulation) in [(None, 1), (Some(1), 1), (Some(1), 4)] {
            let dataset = || every_dataset().remove(index);
            let burns = |size| {
                seed.into_iter()
                    .fold(loader(size), |one, seed| one.shuffle(seed))
            };
            let ours = || {
                seed.into_iter()
                    .fold(data(2), |one, seed| one.shuffle(seed))
            };
            let run = Run {
                epochs: 2,
                accumulation,
                ..Run::new(3, ITEMS)
            };
            let alone = training(run.folder.path(), burns(6).build(dataset())).num_epochs(2);
            let expected = plain(alone.grads_accumulation(accumulation), ITEMS, 0.5);
            for models in [
                run.over(|_| ours().num_workers(2).build(dataset()))
                    .unwrap(),
                run.over(|_| burns(2).build(dataset())).unwrap(),
            ] {
                assert_eq!(all_trained(&models), sorted(expected.trained()), "{index}");
                assert_close(&models[2].weights(), &expected.weights(), 1e-5);
            }
        }
    }
}

#[test]
fn workers_give_each_item_once_and_a_rank_loads_only_its_own() {
    for config in with_and_without_local_steps() {
        let reads = Arc::new(AtomicU64::new(0));
        let run = Run {
            config,
            ..Run::new(4, 2000)
        };
        // The ranks' seeds differ, as they often do in programs for PyTorch.
        let models = run.over(|worker| {
            let reads = Arc::clone(&reads);
            let counted = Watched(2000, move |_| _ = reads.fetch_add(1, Relaxed));
            data(10)
                .shuffle(worker.rank() as u64)
                .num_workers(4)
                .build(counted)
        });
        assert_eq!(all_trained(&models.unwrap()), each(2000, 1));
        // Each rank checks 32 items twice.
        assert_eq!(reads.load(Relaxed), 2000 + 4 * 64);
    }
}

#[test]
fn an_epoch_with_workers_goes_on_with_the_items_that_are_left_on_any_ranks() {
    // The sampler has no seed, so the checkpoint must keep one.
    let loaders: [fn(&Worker) -> Train; 2] = [
        |_| data(10).shuffle(1).num_workers(4).build(seeds(500)).into(),
        |_| {
            let options = SamplerDatasetOptions::default().without_replacement();
            data(10).sampler(options).build(seeds(500)).into()
        },
    ];
    for (config, train) in with_and_without_local_steps().into_iter().zip(loaders) {
        for ranks in [2, 4] {
            let run = Run {
                config: config.clone(),
                epochs: 2,
                ..Run::new(2, 500)
            };
            let [first, rest] = run.with_stop(32);
            let before = first.over(train).unwrap();
            assert!((640..1000).contains(&all_trained(&before).len()));
            let after = rest.on_ranks(ranks).over(train).unwrap();
            assert_eq!(all_trained(&[before, after].concat()), each(500, 2));
        }
    }
}

#[test]
fn an_epoch_that_cannot_go_on_is_refused_or_starts_again() {
    let share = |worker: &Worker| {
        let own = worker.share(seeds(60)).without_padding();
        data(2).shuffle(1).num_workers(2).build(own)
    };
    let own = Run {
        adapt: |learner| learner.with_own_data(true),
        ..Run::new(2, 60)
    };
    let [first, rest] = own.with_stop(4);
    let before = first.over(share).unwrap();
    let refusal = rest.on_ranks(3).over(share).unwrap_err();
    assert_mentions(refusal, &["other ranks", "`with_epoch_restart(true)`"]);
    let after = rest.over(share).unwrap();
    assert_eq!(all_trained(&[before, after].concat()), each(60, 1));

    let [first, mut rest] = Run::new(2, 60).with_stop(4);
    first.over(|_| data(2).shuffle(1).build(seeds(60))).unwrap();
    let reseeded = |_: &Worker| data(2).shuffle(2).build(seeds(60));
    assert_mentions(rest.over(reseeded).unwrap_err(), &["seed", "epoch 1"]);
    rest.adapt = |learner| learner.with_epoch_restart(true);
    assert_eq!(all_trained(&rest.over(reseeded).unwrap()), each(60, 1));
}

#[test]
fn survivors_go_on_in_their_own_data_and_the_schedule_still_ends() {
    let run = std::sync::Mutex::new(Run {
        epochs: 2,
        schedule: None,
        adapt: |learner| learner.with_own_data(true).with_recovery(true),
        ..Run::new(3, 60)
    });
    let cluster = Cluster {
        deaths: vec![Death {
            rank: 0,
            after: 12,
            unreached: None,
        }],
        ..Cluster::of(&[0; 3])
    };
    let mut ends = cluster.run(|worker, node| {
        let (run, own) = (run.lock().unwrap().clone(), worker.share(seeds(60)));
        run.one_rank(&worker, data(2).build(own).into(), move || {
            node.arm_if(true)
        })
    });
    assert!(ends.remove(0).is_err());
    for (rank, model) in (1..).zip(ends.into_iter().map(Result::unwrap)) {
        let mut batches = model.log.lock().unwrap().trained.clone();
        // The step that failed is taken again.
        batches.dedup();
        assert_eq!(
            batches.concat(),
            Vec::from_iter((rank..60).step_by(3)).repeat(2)
        );
        assert_close(&model.rates(), &falling(20), 1e-9);
    }
}

#[test]
fn shards_are_all_used_or_refused_whatever_their_lengths() {
    for edges in [[0, 13, 26, 39, 52], [0, 5, 5, 30, 52]] {
        let own = |worker: &Worker| {
            InMemDataset::new((edges[worker.rank()]..edges[worker.rank() + 1]).collect())
        };
        let loaders: [&(dyn Fn(&Worker) -> Train + Sync); 3] = [
            &|worker| data(4).shuffle(1).num_workers(2).build(own(worker)).into(),
            &|worker| {
                loader(4)
                    .shuffle(1)
                    .num_workers(2)
                    .build(own(worker))
                    .into()
            },
            &|worker| loader(4).shuffle(1).build(own(worker)).into(),
        ];
        for config in with_and_without_local_steps() {
            for train in loaders {
                let mut run = Run {
                    config: config.clone(),
                    epochs: 2,
                    accumulation: 2,
                    ..Run::new(4, 52)
                };
                assert_mentions(run.over(train).unwrap_err(), &["`with_own_data(true)`"]);
                run.adapt = |learner| learner.with_own_data(true);
                assert_eq!(all_trained(&run.over(train).unwrap()), each(52, 2));
            }
        }
    }
}

#[test]
fn a_sampler_gives_each_item_once_or_is_refused() {
    let run = Run {
        epochs: 2,
        ..Run::new(4, ITEMS)
    };
    let unseeded = || SamplerDatasetOptions::default().without_replacement();
    let all = || seeds(ITEMS as u64);
    for models in [
        run.over(|_| data(3).sampler(unseeded()).num_workers(2).build(all())),
        run.over(|_| loader(3).build(sampler(ITEMS, false))),
    ] {
        assert_eq!(all_trained(&models.unwrap()), each(ITEMS, 2));
    }
    let refusal = run.over(|_| loader(3).build(SamplerDataset::new(all(), unseeded())));
    assert_mentions(refusal.unwrap_err(), &["without a seed", "`launch_on"]);

    let hidden = |_: &Worker| {
        let parts: Vec<Box<dyn Dataset<u64>>> = vec![Box::new(all()), Box::new(sampler(9, true))];
        data(3).build(ComposedDataset::new(parts))
    };
    let refusal = run.over(hidden).unwrap_err();
    assert_mentions(refusal, &["`sampler`", "`random_items(true)`"]);
}

/// Its items are odd or even at random, as an image is flipped or not. It counts its reads.
struct Augmented(Arc<AtomicU64>);

impl Dataset<u64> for Augmented {
    fn get(&self, index: usize) -> Result<u64, DatasetError> {
        Ok(2 * index as u64 + u64::from(self.0.fetch_add(1, Relaxed).count_ones() % 2))
    }

    fn len(&self) -> usize {
        20
    }
}

#[test]
fn random_items_are_shared_out_once_they_are_declared() {
    let samples = |items: Vec<u64>| sorted(items.into_iter().map(|item| item / 2));
    let train = |declares| {
        let builder = || data(3).shuffle(1).random_items(declares);
        Run::new(2, 40).over(|_| builder().build(Augmented(Arc::default())))
    };
    assert_mentions(train(false).unwrap_err(), &["`random_items(true)`"]);
    assert_eq!(samples(all_trained(&train(true).unwrap())), each(20, 1));

    let shares = run_threads(4, |worker| {
        let reads = Arc::<AtomicU64>::default();
        let share = || worker.share(Augmented(Arc::clone(&reads)));
        let declared: Vec<u64> = share()
            .with_random_items()
            .iter()
            .map(Result::unwrap)
            .collect();
        assert_eq!(reads.load(Relaxed), 5);
        Ok([declared, share().iter().map(Result::unwrap).collect()].concat())
    });
    assert_eq!(samples(shares.unwrap().concat()), each(20, 2));
}

#[test]
fn the_shares_of_a_boxed_sampler_cover_its_items_in_every_pass() {
    for (len, is_padded) in [(1000, true), (ITEMS, false), (ITEMS, true)] {
        let passes = run_threads(4, |worker| {
            let boxed: Arc<dyn Dataset<u64>> =
                Arc::new(SamplerDataset::new(seeds(len as u64), draws(len, false)));
            let share = worker.share(boxed);
            let share = if is_padded {
                share
            } else {
                share.without_padding()
            };
            let train = loader(4).shuffle(1).num_workers(2).build(share);
            Ok([(); 3].map(|()| train.iter().flat_map(Result::unwrap).collect::<Vec<_>>()))
        });
        let passes = passes.unwrap();
        for pass in 0..3 {
            let mut items = sorted(passes.iter().flat_map(|own| own[pass].clone()));
            assert_eq!(
                items.len(),
                if is_padded {
                    len.next_multiple_of(4)
                } else {
                    len
                }
            );
            items.dedup();
            assert_eq!(items, each(len, 1));
        }
    }
}

#[test]
fn a_share_soon_reads_each_item_of_a_plain_dataset_only_once() {
    let reads = run_threads(2, |worker| {
        let reads = AtomicU64::new(0);
        let share = worker.share(Watched(2000, |_| _ = reads.fetch_add(1, Relaxed)));
        let own = (worker.rank() as u64..2000).step_by(2);
        assert!(share.iter().map(Result::unwrap).eq(own));
        Ok(reads.load(Relaxed))
    });
    assert_eq!(reads.unwrap(), [1000 + 64; 2]);
}

#[test]
fn bad_data_on_one_rank_is_an_error_on_all() {
    struct Failing(bool);
    impl Dataset<u64> for Failing {
        fn get(&self, index: usize) -> Result<u64, DatasetError> {
            match (index, self.0) {
                (41, true) => panic!("a torn page"),
                (41, false) => Err(DatasetError::new(std::io::Error::other("a bad sector"))),
                _ => Ok(index as u64),
            }
        }

        fn len(&self) -> usize {
            100
        }
    }
    struct Fussy;
    impl Batcher<u64, Vec<u64>> for Fussy {
        fn batch(&self, items: Vec<u64>, _: &Device) -> Vec<u64> {
            assert!(items.len() == 3, "a short batch");
            items
        }
    }
    type Case = (fn(&Worker) -> Train, &'static str);
    let cases: [Case; 8] = [
        (
            |worker| data(worker.rank()).build(seeds(9)).into(),
            "batch size",
        ),
        (|_| data(2).build(seeds(0)).into(), "no items"),
        (|_| loader(2).build(seeds(0)).into(), "no items"),
        (|_| data(2).sampler(10).build(seeds(0)).into(), "no items"),
        (
            |_| data(2).num_workers(2).build(Failing(true)).into(),
            "a torn page",
        ),
        (|_| data(2).build(Failing(true)).into(), "a torn page"),
        (
            |_| data(2).num_workers(2).build(Failing(false)).into(),
            "a bad sector",
        ),
        (
            |_| {
                DistributedLoaderBuilder::new(Fussy)
                    .batch_size(3)
                    .num_workers(1)
                    .build(seeds(10))
                    .into()
            },
            "a short batch",
        ),
    ];
    for config in with_and_without_local_steps() {
        for (train, cause) in cases {
            let run = std::sync::Mutex::new(Run {
                config: config.clone(),
                ..Run::new(3, 100)
            });
            run_threads(3, |worker| {
                let run = run.lock().unwrap().clone();
                let failed = run.one_rank(&worker, train(&worker), || {}).unwrap_err();
                assert_mentions(failed, &[cause]);
                Ok(())
            })
            .unwrap();
        }
    }
}

#[test]
fn a_closure_that_builds_loaders_of_its_own_is_refused() {
    let folder = TempDir::new().unwrap();
    let refusal = run_threads(2, |worker| {
        let learner =
            CompressedLearner::new(Counter::new(4), sgd(&small_config("none"), &worker), 0.1);
        let [train, valid] = [(); 2].map(|()| data(2).build(seeds(4)));
        let result = learner.launch_on(train, valid, |train, _| training(folder.path(), train));
        Ok(result.map(drop)?)
    });
    assert_mentions(refusal.unwrap_err(), &["closure of `launch_on`"]);
}

const CLASSES: usize = 4;

#[derive(Module, Debug)]
struct Normalised {
    input: Linear,
    norm: BatchNorm,
    output: Linear,
}

type Points = (Tensor<2>, Tensor<1, Int>);

/// 500 points of each class in turn, around a corner of its own.
struct ByClass;

impl Batcher<u64, Points> for ByClass {
    fn batch(&self, items: Vec<u64>, device: &Device) -> Points {
        let classes: Vec<i32> = items.iter().map(|item| (item / 500) as i32).collect();
        let classes = Tensor::<1, Int>::from_ints(&classes[..], device);
        let noise: Vec<f32> = items
            .iter()
            .flat_map(|&item| random(CLASSES, item))
            .collect();
        let corners = classes.clone().one_hot::<2>(CLASSES).float();
        (
            corners + tensor(&noise, [items.len(), CLASSES], device) * 0.35,
            classes,
        )
    }
}

impl InferenceStep for Normalised {
    type Input = Points;
    type Output = ClassificationOutput;

    fn step(&self, (points, classes): Points) -> ClassificationOutput {
        let logits = self
            .output
            .forward(self.norm.forward(self.input.forward(points)));
        let loss = CrossEntropyLossConfig::new().init(&logits.device());
        ClassificationOutput::new(
            loss.forward(logits.clone(), classes.clone()),
            logits,
            classes,
        )
    }
}

impl TrainStep for Normalised {
    type Input = Points;
    type Output = ClassificationOutput;

    fn step(&self, points: Points) -> TrainOutput<ClassificationOutput> {
        let output = InferenceStep::step(self, points);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

/// The validation accuracy and the weights after four epochs. The points lie class by class.
fn classified(sizes: &[usize], is_distributed: bool) -> (f64, Vec<f32>) {
    let folder = TempDir::new().unwrap();
    let models = run_threads(sizes.len(), |worker| {
        let (device, size) = (&Device::flex().autodiff(), sizes[worker.rank()]);
        let model = filled(Normalised {
            input: LinearConfig::new(CLASSES, 16).init(device),
            norm: BatchNormConfig::new(16).init(device),
            output: LinearConfig::new(16, CLASSES).init(device),
        });
        let learner = CompressedLearner::new(model, adam(&small_config("4bit"), &worker), 0.02);
        let build = |train, valid| {
            SupervisedTraining::new(folder.path(), train, valid)
                .num_epochs(4)
                .metrics((AccuracyMetric::new(),))
                .with_application_logger(None)
        };
        let result = if is_distributed {
            let builder = DistributedLoaderBuilder::new(ByClass).batch_size(size);
            let points = builder.shuffle(1).num_workers(2).build(seeds(2000));
            learner.launch_on(points.clone(), points, build)
        } else {
            let points = || {
                DataLoaderBuilder::new(ByClass)
                    .batch_size(size)
                    .shuffle(1)
                    .build(seeds(2000))
            };
            learner.launch(build(points(), points()))
        };
        Ok(result?.model)
    });
    let model = models.unwrap().remove(0);
    let weights = [
        values(model.input.weight.val()),
        values(model.norm.running_var.value()),
    ];
    (
        logged(folder.path(), "Accuracy")[1].unwrap(),
        weights.concat(),
    )
}

#[test]
fn sorted_data_under_batch_norm_trains_as_on_one_rank_with_any_batch_sizes() {
    let (alone, _) = classified(&[80], true);
    assert!(alone > 97.0, "{alone}");
    for sizes in [[20; 4], [48, 32, 32, 32]] {
        assert_close(&[classified(&sizes, true).0], &[alone], 1.0);
    }
}

#[test]
fn the_check_of_burns_loaders_changes_no_weight_and_no_statistic() {
    assert_eq!(classified(&[50; 2], false).1, classified(&[50; 2], true).1);
}

#[test]
fn the_same_training_data_is_not_taken_for_each_ranks_own() {
    let folder = tempfile::tempdir().unwrap();
    let refused = run_threads(2, |worker| {
        let learner =
            CompressedLearner::new(Counter::new(8), sgd(&small_config("none"), &worker), 0.1);
        let build = |train, valid| {
            burn::train::SupervisedTraining::new(folder.path(), train, valid)
                .with_application_logger(None)
        };
        let [train, valid] = [(); 2].map(|()| data(2).build(seeds(8)));
        Ok(learner
            .with_own_data(true)
            .launch_on(train, valid, build)
            .map(drop)?)
    });
    assert_mentions(
        refused.unwrap_err(),
        &["the same training items", "worker.share"],
    );
}
