//! Trains a digit classifier on several workers that exchange compressed gradients.
//!
//! ```sh
//! cargo run --release --example mnist                 # the sample that ships with the crate
//! cargo run --release --example mnist -- --download   # all of MNIST
//! cargo build --release --example mnist --features mpi
//! mpirun -np 2 target/release/examples/mnist --mpi    # one process per worker
//! ```
//!
//! `train` is an ordinary Burn loop but for the three numbered lines. It runs inside a
//! `TrainingLoop`, which is optional: that resumes from checkpoints, and outlives lost workers.

mod args;
#[path = "../common/mod.rs"]
mod common;
mod conv;
mod data;
mod download;
mod idx;
mod model;
mod score;
mod setup;

use burn::optim::GradientsParams;
use clap::Parser;

use crate::args::Args;
use crate::common::{Job, Progress, Trained};
use crate::data::Mnist;
use crate::model::Classifier;

/// What each worker runs.
fn train(args: &Args, job: &Job<Mnist>, model: impl Classifier) -> Trained {
    let (worker, digits, config) = (job.worker, &job.data.train, args.config(job.compression));
    // 1. Wrap any Burn optimizer, such as `AdamConfig::new().init()`.
    let mut optim = config.init(args.optimizer.init(), worker)?;
    // 2. Start every worker from the same weights.
    let model = optim.broadcast(model)?;
    args.shared.show_forecast(worker, &optim, &model)?;

    let (sampler, mut progress) = (args.sampler(worker, digits.len()), Progress::start());
    let training = args.shared.training_loop();
    training.run(&mut optim, model, sampler.start(), |run| {
        // Each worker gets its own share of the samples, in the same number of steps.
        let steps = sampler.steps_from(run.progress())?;
        let [total, end] = [args.epochs, args.last_epoch()].map(|epochs| epochs * steps.per_epoch);
        let rate = |step| args.peak_rate() * (1.0 - step as f64 / total as f64);
        progress.show(worker, steps.done..total);
        for (step, indices) in steps.until(end) {
            // At the end of an epoch a worker may have no samples. It still takes the step.
            let mut grads = GradientsParams::new();
            if !indices.is_empty() {
                let loss = run.model().loss(digits.batch(&indices, job.device));
                grads = args.shared.backward(run, loss, indices.len())?;
            }
            // 3. Step on the mean of all workers' gradients.
            run.step_weighted(rate(step), grads, indices.len(), steps.after(step))?;
            progress.step_done();
            if step + 1 == total {
                // This applies what --delay or --local-steps has left unsent.
                run.flush(rate(step))?;
            }
            if (step + 1).is_multiple_of(steps.per_epoch) {
                run.save()?;
                let epoch = (step + 1) / steps.per_epoch;
                score::after_epoch(job, run, &mut progress, (epoch, args.epochs))?;
            }
        }
        if args.may_end_unflushed() {
            run.flush(rate(end.saturating_sub(1)))?;
        }
        Ok(score::at_end(job, run, &progress)?)
    })
}

fn main() -> std::process::ExitCode {
    common::run(&Args::parse())
}
