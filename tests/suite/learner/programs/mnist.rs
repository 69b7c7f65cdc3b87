//! A `Learner` over a sampler and loaders with workers, with a composed schedule and early stopping.

use std::path::Path;

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataset::transform::{PartialDataset, SamplerDataset, SamplerDatasetOptions};
use burn::lr_scheduler::composed::ComposedLrSchedulerConfig;
use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn::train::metric::{AccuracyMetric, LearningRateMetric, LossMetric};
use burn::train::{Learner, SupervisedTraining};
use burn_compress::{
    BoxError, CompressedLearner, CompressedOptimizerConfig, DistributedLoaderBuilder, Worker,
};

use crate::learner::programs::digits::{ByIndex, Classifier, indices};
use crate::learner::stopping_after;

pub fn run(worker: &Worker, artifacts: &Path) -> Result<f64, BoxError> {
    let model = Classifier::new(&Device::flex().autodiff());
    let part = |start, end| PartialDataset::new(indices(), start, end);
    let loader = |size| {
        changed!(DataLoaderBuilder::new(ByIndex).batch_size(size) => DistributedLoaderBuilder::new(ByIndex).batch_size(size / worker.size()))
            .shuffle(1)
            .num_workers(2)
    };
    let draws = SamplerDatasetOptions::from(8000).without_replacement();
    let train = changed!(loader(32).build(SamplerDataset::new(part(0, 7500), draws)) => loader(32).sampler(draws).build(part(0, 7500)));
    let valid = loader(32).build(part(7500, 8000));
    let schedule = ComposedLrSchedulerConfig::new()
        .cosine(CosineAnnealingLrSchedulerConfig::new(1.0, 500))
        .linear(LinearLrSchedulerConfig::new(1e-4, 1e-2, 50))
        .init()?;
    let training = |train, valid| {
        SupervisedTraining::new(artifacts, train, valid)
            .metrics((AccuracyMetric::new(), LossMetric::new()))
            .metric_train_numeric(LearningRateMetric::new())
            .with_default_checkpointers()
            .early_stopping(stopping_after(5))
            .with_application_logger(None)
            .num_epochs(2)
    };

    let optim = AdamWConfig::new().init();
    let optim = changed!(optim => CompressedOptimizerConfig::default().init(optim, worker)?);
    let result = changed!(training(train, valid).launch(Learner::new(model, optim, schedule)) => CompressedLearner::new(model, optim, schedule).launch_on(train, valid, training)?);
    Ok(result.model.accuracy())
}
