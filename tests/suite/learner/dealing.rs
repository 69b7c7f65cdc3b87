//! Every loader and dataset of Burn's gives the ranks together what it gives one device.

use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataloader::{DataLoader, DataLoaderBuilder, DataLoaderIterator, Progress};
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
use burn_compress::{CompressedLearner, CompressedOptimizerConfig, Method, Worker, run_threads};
use tempfile::TempDir;

use super::counter::{Counter, Loader, loader, logged, plain, sorted, training};
use super::seeds;
use crate::support::{
    adam, assert_close, assert_mentions, filled, random, sgd, small_config, tensor,
};

const ITEMS: usize = 53;

/// Each rank's model after two epochs.
fn on_ranks(
    (ranks, config): (usize, &CompressedOptimizerConfig),
    (accumulation, has_own_data): (usize, bool),
    train: impl Fn(&Worker) -> Loader + Sync,
) -> burn_compress::Result<Vec<Counter>> {
    let folder = TempDir::new().unwrap();
    run_threads(ranks, |worker| {
        let training = training(folder.path(), train(&worker)).num_epochs(2);
        let learner = CompressedLearner::new(Counter::new(ITEMS), sgd(config, &worker), 0.5);
        Ok(learner
            .with_own_data(has_own_data)
            .launch(training.grads_accumulation(accumulation))?
            .model)
    })
}

fn all_trained(models: &[Counter]) -> Vec<u64> {
    sorted(models.iter().flat_map(Counter::trained))
}

fn twice_each(items: usize) -> Vec<u64> {
    sorted((0..2 * items as u64).map(|index| index / 2))
}

fn sampler(size: usize, replaces: bool) -> SamplerDataset<InMemDataset<u64>, u64> {
    let options = SamplerDatasetOptions::default().with_replace_samples(replaces);
    SamplerDataset::new(
        seeds(ITEMS as u64),
        options.with_fixed_size(size).with_seed(3),
    )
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
        Box::new(sampler(40, true)),
        Box::new(sampler(ITEMS, false)),
        Box::new(ComposedDataset::new(vec![
            sampler(10, true),
            sampler(21, false),
        ])),
    ]
}

/// Its last accumulation is short, on some ranks more than on others.
#[test]
fn three_ranks_take_the_steps_of_one_device_with_three_times_the_batch() {
    for index in 0..every_dataset().len() {
        for (shuffles, accumulation) in [(false, 1), (true, 1), (true, 4)] {
            let train = |batch_size| {
                let builder = if shuffles {
                    loader(batch_size).shuffle(1)
                } else {
                    loader(batch_size)
                };
                builder.build(every_dataset().remove(index))
            };
            let folder = TempDir::new().unwrap();
            let alone = training(folder.path(), train(6))
                .num_epochs(2)
                .grads_accumulation(accumulation);
            let expected = plain(alone, ITEMS, 0.5);
            let models = on_ranks((3, &small_config("none")), (accumulation, false), |_| {
                train(2)
            })
            .unwrap();
            assert_eq!(
                all_trained(&models),
                sorted(expected.trained()),
                "dataset {index}"
            );
            assert_close(&models[2].weights(), &expected.weights(), 1e-5);
        }
    }
}

#[test]
fn a_loader_with_workers_gives_each_item_once_in_whole_batches() {
    for index in [0, 1, 2, 3, 4, 5] {
        let dataset = || every_dataset().remove(index);
        let train = |_: &Worker| loader(4).shuffle(1).num_workers(3).build(dataset());
        let models = on_ranks((3, &small_config("none")), (1, false), train).unwrap();
        let items = (0..2 * dataset().len()).map(|index| dataset().get(index / 2).unwrap());
        assert_eq!(all_trained(&models), sorted(items));
        let batches: usize = models
            .iter()
            .map(|model| model.log.lock().unwrap().trained.len())
            .sum();
        assert_eq!(batches, 2 * dataset().len().div_ceil(4));
    }
}

#[test]
fn a_sampler_with_a_seed_gives_the_ranks_different_draws_behind_workers_and_in_a_share() {
    let config = small_config("none");
    let with_workers = |_: &Worker| loader(4).num_workers(2).build(sampler(ITEMS, false));
    let draws = sampler(ITEMS, false);
    // The search for the batch size has the first 16.
    let draws = (0..16 + 2 * ITEMS)
        .map(|_| draws.get(0).unwrap())
        .collect::<Vec<_>>();
    let models = on_ranks((3, &config), (1, false), with_workers).unwrap();
    assert_eq!(all_trained(&models), sorted(draws[16..].to_vec()));

    let shared =
        |worker: &Worker| loader(4).build(worker.share(sampler(ITEMS, false)).without_padding());
    assert_eq!(
        all_trained(&on_ranks((3, &config), (1, true), shared).unwrap()),
        twice_each(ITEMS)
    );
}

#[test]
fn files_of_each_ranks_own_are_all_used_or_refused() {
    let edges = [0, 5, 5, 30, ITEMS as u64];
    let own = |worker: &Worker| {
        let items = edges[worker.rank()]..edges[worker.rank() + 1];
        loader(4)
            .shuffle(1)
            .num_workers(2)
            .build(InMemDataset::new(items.collect()))
    };
    let local = small_config("1bit")
        .with_method(Method::Updates)
        .with_local_steps(3);
    for config in [small_config("none"), local] {
        assert_eq!(
            all_trained(&on_ranks((4, &config), (2, true), own).unwrap()),
            twice_each(ITEMS)
        );
        let refusal = on_ranks((4, &config), (1, false), own).unwrap_err();
        assert_mentions(refusal, &["has 0 items, not 5", "`with_own_data`"]);
    }
}

#[test]
fn a_loader_that_threads_share_and_batches_of_different_sizes_give_each_item_once() {
    let (config, one) = (
        small_config("none"),
        loader(4).shuffle(1).build(seeds(ITEMS as u64)),
    );
    let models = on_ranks((3, &config), (1, false), |_| one.clone()).unwrap();
    assert_eq!(all_trained(&models), twice_each(ITEMS));
    for workers in [0, 2] {
        let own = |worker: &Worker| {
            loader(2 + worker.rank())
                .shuffle(1)
                .num_workers(workers)
                .build(seeds(ITEMS as u64))
        };
        assert_eq!(
            all_trained(&on_ranks((3, &config), (1, false), own).unwrap()),
            twice_each(ITEMS)
        );
    }
}

/// So many batches of one item, with no length and no progress.
#[derive(Clone, Copy)]
pub struct Stream(pub u64);

struct Flow(std::ops::Range<u64>);

impl Iterator for Flow {
    type Item = Result<Vec<u64>, DatasetError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().map(|item| Ok(vec![item]))
    }
}

impl DataLoaderIterator<Vec<u64>> for Flow {
    fn progress(&self) -> Progress {
        Progress::new(0, 0, None)
    }
}

impl DataLoader<Vec<u64>> for Stream {
    fn iter(&self) -> Box<dyn DataLoaderIterator<Vec<u64>> + '_> {
        Box::new(Flow(0..self.0))
    }

    fn num_items(&self) -> usize {
        0
    }

    fn to_device(&self, _: &Device) -> Loader {
        Arc::new(*self)
    }

    fn slice(&self, _: usize, _: usize) -> Loader {
        panic!("a stream has no slices")
    }
}

#[test]
fn a_stream_is_trained_on_to_its_end() {
    let local = small_config("none")
        .with_method(Method::Outer)
        .with_local_steps(3);
    for config in [small_config("none"), local] {
        for (ranks, has_own_data, steps) in [(1, false, 20), (3, false, 7), (2, true, 20)] {
            let models = on_ranks((ranks, &config), (1, has_own_data), |_| {
                Arc::new(Stream(20))
            })
            .unwrap();
            assert_eq!(models[0].rates().len(), 2 * steps);
            assert_eq!(
                all_trained(&models[..if has_own_data { 1 } else { ranks }]),
                twice_each(20)
            );
        }
        let uneven = |worker: &Worker| Arc::new(Stream(10 + worker.rank() as u64)) as Loader;
        assert_mentions(
            on_ranks((2, &config), (1, false), uneven).unwrap_err(),
            &["[10, 11]", "`with_own_data`"],
        );
    }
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

#[test]
fn sorted_data_under_batch_norm_trains_as_on_one_rank() {
    let accuracy = |ranks, workers, shares: bool| {
        let folder = TempDir::new().unwrap();
        run_threads(ranks, |worker| {
            let device = &Device::flex().autodiff();
            let model = filled(Normalised {
                input: LinearConfig::new(CLASSES, 16).init(device),
                norm: BatchNormConfig::new(16).init(device),
                output: LinearConfig::new(16, CLASSES).init(device),
            });
            let [train, valid] = [(); 2].map(|()| {
                let builder = DataLoaderBuilder::new(ByClass)
                    .batch_size(20)
                    .shuffle(1)
                    .num_workers(workers);
                match shares {
                    true => builder.build(worker.share(seeds(2000))),
                    false => builder.build(seeds(2000)),
                }
            });
            let training = SupervisedTraining::new(folder.path(), train, valid).num_epochs(3);
            let training = training
                .metrics((AccuracyMetric::new(),))
                .with_application_logger(None);
            let learner = CompressedLearner::new(model, adam(&small_config("4bit"), &worker), 0.02);
            Ok(learner.with_own_data(shares).launch(training).map(drop)?)
        })
        .unwrap();
        logged(folder.path(), "Accuracy")[1].unwrap()
    };
    let alone = accuracy(1, 0, false);
    assert!(alone > 97.0, "{alone}");
    for (workers, shares) in [(0, false), (2, false), (2, true)] {
        assert_close(&[accuracy(4, workers, shares)], &[alone], 1.0);
    }
}
