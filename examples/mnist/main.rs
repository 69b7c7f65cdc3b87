//! Trains a digit classifier on several workers that exchange compressed gradients.
//!
//! ```sh
//! cargo run --release --example mnist                 # the sample that ships with the crate
//! cargo run --release --example mnist -- --download   # all of MNIST
//! ```
//!
//! `train` is an ordinary Burn loop but for the three numbered lines.

mod args;
mod data;
mod download;
mod idx;
mod model;
mod report;

use std::process::ExitCode;

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_compress::{BoxError, CompressedOptimizerConfig, Worker, run_threads};

use crate::args::Args;
use crate::data::{Digits, Mnist};
use crate::model::Mlp;
use crate::report::{Outcome, Progress};

/// Samples per worker and step.
const BATCH_SIZE: usize = 32;

/// What each worker runs.
fn train(
    worker: Worker,
    devices: &[Device],
    mnist: &Mnist,
    args: &Args,
) -> Result<Outcome, BoxError> {
    let device = worker.pick_device(devices)?.autodiff();
    device.seed(args.seed);

    // 1. Wrap any Burn optimizer, such as `AdamConfig::new().init()`.
    let config = args.tune(CompressedOptimizerConfig::new(args.compression));
    let mut optim = config.init(args.optimizer.init(), &worker)?;
    // 2. Start every worker from the same weights.
    let mut model = optim.broadcast(Mlp::new(args.linear.precision(), &device))?;

    // Each worker gets its own share of the samples, in the same number of batches.
    let batches = worker.batches(mnist.train.len(), BATCH_SIZE)?;
    let mut progress = Progress::new(&worker, args.epochs, batches.len());
    for epoch in 0..args.epochs {
        for indices in batches.clone().shuffled(args.seed, epoch) {
            // At the end of an epoch a worker may have no samples. It still takes the step.
            let mut grads = GradientsParams::new();
            if !indices.is_empty() {
                let loss = model.loss(mnist.train.batch(&indices, &device));
                grads = GradientsParams::from_grads(loss.backward(), &model);
            }
            // 3. Step on the mean of all workers' gradients.
            let rate = args.optimizer.peak_rate() * progress.fraction_left();
            model = optim.step_weighted(rate, model, grads, indices.len())?;
            progress.step_done(optim.last_skip());
        }
        progress.epoch_done(epoch, accuracy(&worker, &model, &mnist.test, &device)?);
    }
    Outcome::new(&model, &optim, progress)
}

/// The percentage of `digits` that the model gets right. Each worker scores its share.
fn accuracy(
    worker: &Worker,
    model: &Mlp,
    digits: &Digits,
    device: &Device,
) -> Result<f64, BoxError> {
    let (model, device) = (model.valid(), device.clone().without_autodiff());
    let (mut correct, mut seen) = (0, 0);
    for indices in worker
        .batches(digits.len(), 500)?
        .filter(|indices| !indices.is_empty())
    {
        correct += model.count_correct(digits.batch(&indices, &device));
        seen += indices.len();
    }
    let [percent] = worker.mean([100.0 * correct as f64 / seen as f64], seen)?;
    Ok(percent)
}

fn run(args: &Args) -> anyhow::Result<()> {
    let devices = args.device.devices()?;
    args.check_json_path()?;
    let mnist = Mnist::load(args.data_folder()?)?;
    report::announce(args, &mnist);

    let outcomes = run_threads(args.workers, |worker| train(worker, &devices, &mnist, args))?;
    report::conclude(args, &outcomes)
}

fn main() -> ExitCode {
    match Args::read().and_then(|args| run(&args)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
