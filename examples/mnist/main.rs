//! Trains a digit classifier on several workers that exchange compressed gradients.
//!
//! ```sh
//! cargo run --release --example mnist                 # the sample that ships with the crate
//! cargo run --release --example mnist -- --download   # all of MNIST
//! cargo build --release --example mnist --features mpi
//! mpirun -np 2 target/release/examples/mnist --mpi    # one process per worker
//! ```
//!
//! `train` is an ordinary Burn loop but for the three numbered lines and the checkpoints.

mod args;
mod data;
mod download;
mod idx;
mod model;
mod report;

use std::process::ExitCode;

use anyhow::Context;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_compress::{BoxError, CompressedOptimizerConfig, Worker, run_mpi, run_threads};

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
    report::announce(&worker, args, mnist);
    worker.set_timeout(args.timeout());
    let device = worker.pick_device(devices)?.autodiff();
    device.seed(args.seed);

    // 1. Wrap any Burn optimizer, such as `AdamConfig::new().init()`.
    let config = args.tune(CompressedOptimizerConfig::new(args.compression));
    let mut optim = config.init(args.optimizer.init(), &worker)?;
    // 2. Start every worker from the same weights.
    let mut model = optim.broadcast(Mlp::new(args.linear.precision(), &device))?;

    let mut epochs_done = 0;
    if let Some(folder) = &args.checkpoint {
        let saved;
        (model, saved) = optim.load_checkpoint(folder, model)?;
        epochs_done = saved.unwrap_or(0);
    }

    // Each worker gets its own share of the samples, in the same number of batches.
    let batches = worker.batches(mnist.train.len(), BATCH_SIZE)?;
    let mut progress = Progress::new(&worker, epochs_done..args.epochs, batches.len());
    let mut rate = 0.0;
    for epoch in epochs_done..args.last_epoch() {
        for indices in batches.clone().shuffled(args.seed, epoch) {
            // At the end of an epoch a worker may have no samples. It still takes the step.
            let mut grads = GradientsParams::new();
            if !indices.is_empty() {
                let loss = model.loss(mnist.train.batch(&indices, &device));
                grads = GradientsParams::from_grads(loss.backward(), &model);
            }
            // 3. Step on the mean of all workers' gradients.
            rate = args.optimizer.peak_rate() * progress.fraction_left();
            model = optim.step_weighted(rate, model, grads, indices.len())?;
            progress.step_done(optim.last_skip());
        }
        if epoch + 1 == args.epochs {
            // With --delay, the last gradient is still on its way.
            model = optim.flush(rate, model)?;
        }
        if let Some(folder) = &args.checkpoint {
            optim.save_checkpoint(folder, &model, &(epoch + 1))?;
        }
        progress.epoch_done(epoch, accuracy(&worker, &model, &mnist.test, &device)?);
    }
    let time = progress.elapsed();
    let accuracy = accuracy(&worker, &model, &mnist.test, &device)?;
    Outcome::new(&worker, (&model, &optim), accuracy, time)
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

fn run_on_threads(args: &Args) -> anyhow::Result<()> {
    let devices = args.device.devices()?;
    // It fails under a launcher, which is better found before every process downloads.
    run_threads(1, |_| Ok(())).context("under a launcher, pass --mpi")?;
    args.check_json_path()?;
    args.download()?;
    let mnist = Mnist::load(args.data_folder())?;

    let outcomes = run_threads(args.workers, |worker| train(worker, &devices, &mnist, args))?;
    report::conclude(args, &outcomes[0])
}

fn run_as_rank(args: &Args) -> anyhow::Result<()> {
    let outcome = run_mpi(args.timeout(), |worker| {
        let is_first = worker.rank() == 0;
        if is_first {
            args.check_json_path()?;
        }
        // Rank 0 goes first, so that on a shared disk the other machines find the files there.
        for is_turn in [is_first, !is_first && worker.local_rank() == 0] {
            if is_turn {
                args.download()?;
            }
            worker.barrier()?;
        }
        let (devices, mnist) = (args.device.devices()?, Mnist::load(args.data_folder())?);
        Ok(Some(train(worker, &devices, &mnist, args)?).filter(|_| is_first))
    })?;
    outcome.map_or(Ok(()), |outcome| report::conclude(args, &outcome))
}

fn main() -> ExitCode {
    let run = |args: Args| {
        if args.mpi {
            run_as_rank(&args)
        } else {
            run_on_threads(&args)
        }
    };
    match Args::read().and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
