//! A transformer in a `Learner`, over a sampler, with accumulation and Noam's schedule.

use std::path::Path;

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataset::transform::SamplerDataset;
use burn::lr_scheduler::noam::NoamLrSchedulerConfig;
use burn::optim::AdamConfig;
use burn::prelude::*;
use burn::train::metric::{AccuracyMetric, LossMetric, PerplexityMetric};
use burn::train::{Learner, SupervisedTraining};
use burn_compress::{
    BoxError, CompressedLearner, CompressedOptimizerConfig, DistributedLoaderBuilder, Worker,
};

use crate::learner::programs::text::{Windows, Writer, starts};

pub fn run(worker: &Worker, artifacts: &Path) -> Result<f64, BoxError> {
    let model = Writer::new(&Device::flex().autodiff());
    let [train, valid] = [3200, 100].map(|size: usize| {
        changed!(DataLoaderBuilder::new(Windows).batch_size(16).num_workers(2).build(SamplerDataset::new(starts(), size))
            => DistributedLoaderBuilder::new(Windows).batch_size(16).num_workers(2).sampler(size).build(starts()))
    });
    let schedule = NoamLrSchedulerConfig::new(0.4)
        .with_warmup_steps(20)
        .with_model_size(32)
        .init()?;
    let training = |train, valid| {
        SupervisedTraining::new(artifacts, train, valid)
            .metrics((
                AccuracyMetric::new(),
                PerplexityMetric::new(),
                LossMetric::new(),
            ))
            .grads_accumulation(changed!(4 => 4 / worker.size()))
            .with_application_logger(None)
            .num_epochs(3)
    };

    let optim = AdamConfig::new().init();
    let optim = changed!(optim => CompressedOptimizerConfig::default().init(optim, worker)?);
    let result = changed!(training(train, valid).launch(Learner::new(model, optim, schedule)) => CompressedLearner::new(model, optim, schedule).launch_on(train, valid, training)?);
    Ok(result.model.loss())
}
