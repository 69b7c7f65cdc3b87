//! A `Learner` over composed samplers and loaders with workers, with a composed schedule and early stopping.

use std::path::Path;

use burn::data::dataset::transform::{ComposedDataset, PartialDataset, SamplerDataset};
use burn::lr_scheduler::composed::ComposedLrSchedulerConfig;
use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn::train::metric::{AccuracyMetric, LearningRateMetric, LossMetric};
use burn::train::{Learner, SupervisedTraining};
use burn_compress::{BoxError, CompressedLearner, CompressedOptimizerConfig, Worker};

use crate::learner::programs::digits::{Classifier, indices, loader};
use crate::learner::stopping_after;

pub fn run(worker: &Worker, artifacts: &Path) -> Result<f64, BoxError> {
    let model = Classifier::new(&Device::flex().autodiff());
    let part = |start, end| PartialDataset::new(indices(), start, end);
    let train = ComposedDataset::new(vec![
        SamplerDataset::without_replacement(part(0, 7500), 7500),
        SamplerDataset::with_replacement(part(0, 7500), 500),
    ]);
    let schedule = ComposedLrSchedulerConfig::new()
        .cosine(CosineAnnealingLrSchedulerConfig::new(1.0, 500))
        .linear(LinearLrSchedulerConfig::new(1e-4, 1e-2, 50))
        .init()?;
    let training = SupervisedTraining::new(
        artifacts,
        loader(changed!(32 => 32 / worker.size())).build(train),
        loader(32).build(part(7500, 8000)),
    )
    .metrics((AccuracyMetric::new(), LossMetric::new()))
    .metric_train_numeric(LearningRateMetric::new())
    .with_default_checkpointers()
    .early_stopping(stopping_after(5))
    .with_application_logger(None)
    .num_epochs(2);

    let optim = AdamWConfig::new().init();
    let optim = changed!(optim => CompressedOptimizerConfig::default().init(optim, worker)?);
    let learner = changed!(Learner::new(model, optim, schedule) => CompressedLearner::new(model, optim, schedule));
    let result = changed!(training.launch(learner) => learner.launch(training)?);
    Ok(result.model.accuracy())
}
