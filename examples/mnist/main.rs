//! Trains a digit classifier on several workers that exchange compressed gradients.
//!
//! ```sh
//! cargo run --release --example mnist                 # the sample that ships with the crate
//! cargo run --release --example mnist -- --download   # all of MNIST
//! cargo build --release --example mnist --features mpi
//! mpirun -np 2 target/release/examples/mnist --mpi    # one process per worker
//! ```
//!
//! `train` is an ordinary Burn loop but for the three numbered lines, and the `Keeper` of its
//! checkpoints.

mod args;
#[path = "../common/mod.rs"]
mod common;
mod conv;
mod data;
mod download;
mod idx;
mod model;

use std::process::ExitCode;

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_compress::{Compression, Method, Result, Worker};
use clap::Parser;

use crate::args::{Args, Network};
use crate::common::{Example, Keeper, Outcome, Progress, Score, Shared};
use crate::conv::ConvNet;
use crate::data::{Digits, Mnist};
use crate::model::{Classifier, Mlp};

/// What each worker runs.
fn train(
    worker: &Worker,
    device: &Device,
    mnist: &Mnist,
    args: &Args,
    compression: Compression,
    model: impl Classifier,
) -> Result<Outcome> {
    device.seed(args.shared.seed);

    // 1. Wrap any Burn optimizer, such as `AdamConfig::new().init()`.
    let mut optim = args
        .config(compression)
        .init(args.optimizer.init(), worker)?;
    // 2. Start every worker from the same weights.
    let model = optim.broadcast(model)?;
    args.shared.show_forecast(worker, &optim, &model)?;

    let steps_per_epoch = worker.batches(mnist.train.len(), args.batch_size)?.len();
    let keeper = Keeper::new(&args.shared, worker, args.batch_size, steps_per_epoch);
    let (mut progress, mut rate) = (Progress::start(), 0.0);
    keeper.run(&mut optim, model, |keeper, optim, model| {
        // Each worker gets its own share of the samples, in the same number of batches.
        let batches = worker.shared_batches(mnist.train.len(), keeper.place.batch_size)?;
        let (steps_per_epoch, steps) = (batches.len(), args.epochs * batches.len());
        progress.show(worker, keeper.place.steps..steps);
        'epochs: for epoch in keeper.place.steps / steps_per_epoch..args.last_epoch() {
            let shuffled = batches.clone().shuffled(args.shared.seed, epoch);
            for indices in shuffled.skip(keeper.place.steps % steps_per_epoch) {
                // At the end of an epoch a worker may have no samples. It still takes the step.
                let mut grads = GradientsParams::new();
                if !indices.is_empty() {
                    let loss = model.loss(mnist.train.batch(&indices, device));
                    grads = args.shared.backward(optim, loss, model, indices.len())?;
                }
                // 3. Step on the mean of all workers' gradients.
                rate = args.peak_rate() * (1.0 - keeper.place.steps as f64 / steps as f64);
                *model = optim.step_weighted(rate, model.clone(), grads, indices.len())?;
                progress.step_done(optim.last_skip());
                if keeper.ends_after_step(optim, model)? {
                    break 'epochs;
                }
            }
            if epoch + 1 == args.epochs {
                // With --delay the last gradient is still on its way, and with local steps the replicas differ.
                *model = optim.flush(rate, model.clone())?;
            }
            keeper.save(optim, model)?;
            let [loss, accuracy] = evaluate(worker, model, &mnist.test, device)?;
            let text = format!("epoch {}/{}: {accuracy:.2}%", epoch + 1, args.epochs);
            progress.evaluated(worker, optim, loss, text)?;
        }
        if args.method == Method::Outer && args.last_epoch() < args.epochs || args.shared.survive {
            // A run that has ended early may have each worker's own weights, and the report needs them equal.
            *model = optim.flush(rate, model.clone())?;
        }
        let [loss, value] = evaluate(worker, model, &mnist.test, device)?;
        let score = Score {
            key: "test_accuracy",
            value,
            loss,
            text: format!("{value:.2}%"),
        };
        Outcome::new(worker, model, optim, &progress, score)
    })
}

/// The loss, and the percentage of `digits` that the model gets right. Each worker scores its share.
fn evaluate(
    worker: &Worker,
    model: &impl Classifier,
    digits: &Digits,
    device: &Device,
) -> Result<[f64; 2]> {
    let (model, device) = (model.valid(), device.clone().without_autodiff());
    let (mut sums, mut seen) = ([0.0; 2], 0);
    for indices in worker
        .batches(digits.len(), 500)?
        .filter(|indices| !indices.is_empty())
    {
        let (loss, correct) = model.score(digits.batch(&indices, &device));
        sums = [sums[0] + loss, sums[1] + 100.0 * correct];
        seen += indices.len();
    }
    worker.mean(sums.map(|sum| sum / seen as f64), seen)
}

impl Example for Args {
    type Data = Mnist;

    fn shared(&self) -> &Shared {
        &self.shared
    }

    fn download(&self) -> anyhow::Result<()> {
        match self.data_folder().filter(|_| self.download) {
            Some(folder) => download::fetch_all(&folder, self.mirror.as_deref()),
            None => Ok(()),
        }
    }

    fn load(&self) -> anyhow::Result<Mnist> {
        let is_float = self.linear.precision().is_none();
        anyhow::ensure!(
            is_float || self.model == Network::Mlp,
            "--linear is for --model mlp"
        );
        Mnist::load(self.data_folder())
    }

    fn describe(&self, mnist: &Mnist) -> String {
        let sizes = format!(
            "{} training and {} test digits",
            mnist.train.len(),
            mnist.test.len()
        );
        let data = match &mnist.folder {
            Some(folder) => format!("MNIST from {}: {sizes}.", folder.display()),
            None => format!(
                "This is the bundled MNIST sample: {sizes}. For the full set, pass --download or --data DIR."
            ),
        };
        format!(
            "{data}\nLayers: {}.",
            format!("{:?}", self.linear).to_lowercase()
        )
    }

    fn train(
        &self,
        worker: &Worker,
        device: &Device,
        mnist: &Mnist,
        compression: Compression,
    ) -> Result<Outcome> {
        // Burn draws the weights only when they are first used, which is after the seed is set.
        match self.model {
            Network::Mlp => {
                let model = Mlp::new(self.linear.precision(), device);
                train(worker, device, mnist, self, compression, model)
            }
            Network::Conv => train(
                worker,
                device,
                mnist,
                self,
                compression,
                ConvNet::new(device),
            ),
        }
    }
}

fn main() -> ExitCode {
    common::run(&Args::parse())
}
