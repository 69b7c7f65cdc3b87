//! A loop by hand over a loader with workers.

use std::path::Path;

use burn::data::dataloader::DataLoaderBuilder;
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burn_compress::{BoxError, CompressedOptimizerConfig, Worker};

use crate::learner::programs::digits::{ByIndex, Classifier, indices};

pub fn run(worker: &Worker, _: &Path) -> Result<f64, BoxError> {
    let device = Device::flex().autodiff();
    let optim = AdamConfig::new().init();
    let mut optim = changed!(optim => CompressedOptimizerConfig::default().init(optim, worker)?);
    let mut model =
        changed!(Classifier::new(&device) => optim.broadcast(Classifier::new(&device))?);
    let (size, items) = changed!((32, indices()) => (32 / worker.size(), worker.share(indices())));
    let train = DataLoaderBuilder::new(ByIndex)
        .batch_size(size)
        .shuffle(1)
        .num_workers(2)
        .set_device(device)
        .build(items);

    for rate in [4e-3, 5e-4] {
        for batch in train.iter() {
            let grads = GradientsParams::from_grads(model.classify(batch?).loss.backward(), &model);
            model = changed!(optim.step(rate, model, grads) => optim.step(rate, model, grads)?);
        }
    }
    Ok(model.accuracy())
}
