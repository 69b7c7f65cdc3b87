//! Trains a character-level transformer under AdamW, where the choice of method shows.
//!
//! ```sh
//! cargo run --release --example char_lm -- --text input.txt
//! cargo run --release --example char_lm -- --text input.txt --method outer --local-steps 10
//! cargo run --release --example char_lm -- --text input.txt --words 2000 --compare
//! ```

mod args;
#[path = "../common/mod.rs"]
mod common;
mod model;
mod text;

use std::process::ExitCode;

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_compress::{Method, Result, Worker};
use clap::Parser;

use crate::args::Args;
use crate::common::{Example, Job, Outcome, Progress, Sampler, Score, Shared, Trained};
use crate::model::Transformer;
use crate::text::{Text, Windows};

const SCORED_AT_ONCE: usize = 16;

/// Along the way only this many held-out windows are scored, and at the end all.
const QUICK_WINDOWS: usize = 128;

impl Example for Args {
    type Data = Text;

    fn shared(&self) -> &Shared {
        &self.shared
    }

    fn load(&self) -> anyhow::Result<Text> {
        Text::load(&self.text, self.words)
    }

    fn describe(&self, text: &Text) -> String {
        format!(
            "{}: {} training and {} held-out windows, of {} distinct tokens.{}\nMethod: {}. Local steps: {}.",
            self.text.display(),
            text.train.len(),
            text.validation.len(),
            text.vocabulary,
            if text.counts_returns {
                " Each byte is a token, and so is each carriage return in its line ends."
            } else {
                ""
            },
            self.method,
            self.shared.local_steps,
        )
    }

    fn train(&self, job: &Job<Text>) -> Trained {
        let (worker, device, text, compression) =
            (job.worker, job.device, job.data, job.compression);
        let mut optim = self
            .config(compression)
            .init(self.optimizer(compression), worker)?;
        let model = Transformer::new(text.vocabulary, self.words.is_some(), device);
        let model = optim.broadcast(model)?;
        self.shared.show_forecast(worker, &optim, &model)?;
        let peak_rate = self.peak_rate(compression);
        if worker.rank() == 0 && !worker.is_joining() {
            println!("Peak rate: {peak_rate}.");
        }
        let last = self.stop_after.map_or(self.steps, |stop| {
            stop.min(self.steps)
                .next_multiple_of(self.steps_per_evaluation())
                .min(self.steps)
        });

        let rate = |step| peak_rate * self.schedule(1.0 - step as f64 / self.steps as f64);
        let sampler = Sampler::new(
            &self.shared,
            worker,
            (text.train.len(), self.batch_size),
            false,
        );
        let (training, mut progress) = (self.shared.training_loop(), Progress::start());
        training.run(&mut optim, model, sampler.start(), |run| {
            let steps = sampler.steps_from(run.progress())?;
            progress.show(worker, steps.done..self.steps);
            for (step, indices) in steps.until(last) {
                let mut grads = GradientsParams::new();
                if !indices.is_empty() {
                    let loss = run.model().loss(text.train.batch(&indices, device));
                    grads = self.shared.backward(run, loss, indices.len())?;
                }
                run.step_weighted(rate(step), grads, indices.len(), steps.after(step))?;
                progress.step_done();
                let done = step + 1;
                if done.is_multiple_of(self.steps_per_evaluation()) || done == self.steps {
                    // A flush would cost the outer method an exchange, so each worker scores its own replica.
                    if self.method != Method::Outer || done == self.steps {
                        run.flush(rate(step))?;
                    }
                    run.save()?;
                    let (optim, model) = run.optim_and_model();
                    let loss = evaluate(worker, model, &text.validation, QUICK_WINDOWS, device)?;
                    let line = format!("step {done}/{}: loss {loss:.3}", self.steps);
                    progress.evaluated(worker, optim, loss, line)?;
                }
            }
            if self.method == Method::Outer && last < self.steps || self.shared.survives() {
                // A run that has ended early may have each worker's own weights, and the report needs them equal.
                run.flush(rate(last.saturating_sub(1)))?;
            }
            let (optim, model) = run.optim_and_model();
            let value = evaluate(worker, model, &text.validation, usize::MAX, device)?;
            let score = Score {
                key: "validation_loss",
                value,
                loss: value,
                text: format!("{value:.4}"),
            };
            Ok(Outcome::new(worker, model, optim, &progress, score)?)
        })
    }
}

/// The mean loss on up to `limit` of the windows. Each worker scores its share.
fn evaluate(
    worker: &Worker,
    model: &Transformer,
    windows: &Windows,
    limit: usize,
    device: &Device,
) -> Result<f64> {
    let (model, device) = (model.valid(), device.clone().without_autodiff());
    let (mut sum, mut seen) = (0.0, 0);
    for indices in worker
        .batches(windows.len().min(limit), SCORED_AT_ONCE)?
        .filter(|indices| !indices.is_empty())
    {
        sum += model
            .loss(windows.batch(&indices, &device))
            .into_scalar::<f64>()
            * indices.len() as f64;
        seen += indices.len();
    }
    Ok(worker.mean([sum / seen as f64], seen)?[0])
}

fn main() -> ExitCode {
    common::run(&Args::parse())
}
