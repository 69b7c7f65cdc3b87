//! A model with a weight for each item, which shows when and with what weight the item was trained on.

use std::path::Path;
use std::sync::{Arc, Mutex};

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataloader::{DataLoader, DataLoaderBuilder};
use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::module::{Param, RunningState};
use burn::optim::{GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn::train::metric::LossMetric;
use burn::train::{
    InferenceStep, Learner, LearnerSummary, RegressionOutput, SupervisedTraining, TrainOutput,
    TrainStep,
};
use burn_compress::DistributedLoaderBuilder;

use super::seeds;
use crate::support::{tensor, values};
use burn_compress::{CompressedOptimizer, CompressedOptimizerConfig, StateRule, Worker};

use crate::support::{setting, sgd};

pub type Loader = Arc<dyn DataLoader<Vec<u64>>>;

#[derive(Default)]
pub struct Log {
    pub trained: Vec<Vec<u64>>,
    pub validated: Vec<u64>,
    rates: Vec<f64>,
    /// Under SGD, the first weight is then the sum of the rates.
    pub has_constant_gradient: bool,
    watcher: Option<Box<dyn Fn(usize) + Send>>,
}

impl std::fmt::Debug for Log {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Log")
    }
}

#[derive(Module, Debug)]
pub struct Counter {
    weights: Param<Tensor<1>>,
    /// `optimize` keeps it.
    pub average: RunningState<Tensor<1>>,
    #[module(skip)]
    pub log: Arc<Mutex<Log>>,
}

/// A counter's average of the weights differs by rank under local steps.
pub fn declared(config: &CompressedOptimizerConfig) -> CompressedOptimizerConfig {
    match setting(config, "method") == "gradients" {
        true => config.clone(),
        false => config.clone().with_state("average", StateRule::Mean),
    }
}

pub fn optimizer(config: &CompressedOptimizerConfig, worker: &Worker) -> CompressedOptimizer {
    sgd(&declared(config), worker)
}

impl Counter {
    pub fn new(items: usize) -> Self {
        let zeros = || Tensor::zeros([items], &Device::flex().autodiff());
        Self {
            weights: Param::from_tensor(zeros()),
            average: RunningState::new(zeros()),
            log: Arc::default(),
        }
    }

    /// Calls `watcher` after each training batch, with the number of those so far.
    pub fn watch(&self, watcher: impl Fn(usize) + Send + 'static) {
        self.log.lock().unwrap().watcher = Some(Box::new(watcher));
    }

    pub fn weights(&self) -> Vec<f32> {
        values(self.weights.val())
    }

    pub fn rates(&self) -> Vec<f64> {
        self.log.lock().unwrap().rates.clone()
    }

    pub fn trained(&self) -> Vec<u64> {
        self.log.lock().unwrap().trained.concat()
    }
}

/// Its loss is the mean of the items.
fn output(items: &[u64]) -> RegressionOutput {
    let items: Vec<f32> = items.iter().map(|&item| item as f32).collect();
    let items = tensor(&items, [items.len(), 1], &Device::flex());
    RegressionOutput::new(items.clone().mean(), items.clone(), items)
}

impl TrainStep for Counter {
    type Input = Vec<u64>;
    type Output = RegressionOutput;

    fn step(&self, items: Vec<u64>) -> TrainOutput<RegressionOutput> {
        let indices: Vec<i32> = items.iter().map(|&item| item as i32).collect();
        let indices = Tensor::from_ints(&indices[..], &self.weights.device());
        let mut log = self.log.lock().unwrap();
        let loss = match log.has_constant_gradient {
            true => -self.weights.val().sum(),
            false => (self.weights.val().select(0, indices) - 1.0)
                .square()
                .mean(),
        };
        log.trained.push(items.clone());
        log.watcher
            .iter()
            .for_each(|watcher| watcher(log.trained.len()));
        TrainOutput::new(self, loss.backward(), output(&items))
    }

    fn optimize(
        self,
        optim: &mut ModuleOptimizer,
        rate: ModuleLearningRate,
        grads: GradientsParams,
    ) -> Self {
        self.log.lock().unwrap().rates.push(rate.base());
        let next = optim.step(rate, self, grads);
        let average = next.average.value_sync() * 0.9 + next.weights.val().detach() * 0.1;
        next.average.update(average.detach());
        next
    }
}

impl InferenceStep for Counter {
    type Input = Vec<u64>;
    type Output = RegressionOutput;

    fn step(&self, items: Vec<u64>) -> RegressionOutput {
        self.log.lock().unwrap().validated.extend(&items);
        output(&items)
    }
}

struct AsTheyAre;

impl Batcher<u64, Vec<u64>> for AsTheyAre {
    fn batch(&self, items: Vec<u64>, _: &Device) -> Vec<u64> {
        items
    }
}

pub fn loader(batch_size: usize) -> DataLoaderBuilder<u64, Vec<u64>> {
    DataLoaderBuilder::new(AsTheyAre).batch_size(batch_size)
}

pub fn data(batch_size: usize) -> DistributedLoaderBuilder<u64, Vec<u64>> {
    DistributedLoaderBuilder::new(AsTheyAre).batch_size(batch_size)
}

pub fn training(folder: &Path, train: Loader) -> SupervisedTraining<Counter> {
    validated_on(folder, train, loader(2).build(seeds(4)))
}

pub fn validated_on(folder: &Path, train: Loader, valid: Loader) -> SupervisedTraining<Counter> {
    let training = SupervisedTraining::new(folder, train, valid);
    training
        .metrics((LossMetric::new(),))
        .with_application_logger(None)
}

/// With Burn alone, under SGD.
pub fn plain(
    training: SupervisedTraining<Counter>,
    items: usize,
    schedule: impl Into<ModuleLrScheduler>,
) -> Counter {
    let result = training.launch(Learner::new(
        Counter::new(items),
        SgdConfig::new().init(),
        schedule,
    ));
    assert!(result.error.is_none());
    result.model
}

/// The last epoch's value of a metric, in training and in validation.
pub fn logged(folder: &Path, name: &str) -> [Option<f64>; 2] {
    let metrics = LearnerSummary::new(folder, &[name]).unwrap().metrics;
    [metrics.train, metrics.valid].map(|split| Some(split.first()?.entries.last()?.value))
}

pub fn sorted(items: impl IntoIterator<Item = u64>) -> Vec<u64> {
    let mut items = Vec::from_iter(items);
    items.sort_unstable();
    items
}
