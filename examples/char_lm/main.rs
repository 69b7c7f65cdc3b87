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
use burn_compress::{Compression, Method, Result, Worker};
use clap::Parser;

use crate::args::Args;
use crate::common::{Example, Keeper, Outcome, Progress, Score, Shared};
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

    fn train(
        &self,
        worker: &Worker,
        device: &Device,
        text: &Text,
        compression: Compression,
    ) -> Result<Outcome> {
        let seed = self.shared.seed;
        device.seed(seed);
        let mut optim = self
            .config(compression)
            .init(self.optimizer(compression), worker)?;
        let model = Transformer::new(text.vocabulary, self.words.is_some(), device);
        let model = optim.broadcast(model)?;
        self.shared.show_forecast(worker, &optim, &model)?;
        let peak_rate = self.peak_rate(compression);
        if worker.rank() == 0 {
            println!("Peak rate: {peak_rate}.");
        }
        let last = self.stop_after.map_or(self.steps, |stop| {
            stop.min(self.steps)
                .next_multiple_of(self.steps_per_evaluation())
                .min(self.steps)
        });

        let keeper = Keeper::new(&self.shared, worker, self.batch_size, 1);
        let (mut progress, mut rate) = (Progress::start(), 0.0);
        keeper.run(&mut optim, model, |keeper, optim, model| {
            let epoch = worker.shared_batches(text.train.len(), keeper.place.batch_size)?;
            let batches = (0..).flat_map(|number| epoch.clone().shuffled(seed, number));
            progress.show(worker, keeper.place.steps..self.steps);
            for (done, indices) in (1..=last).zip(batches).skip(keeper.place.steps) {
                let mut grads = GradientsParams::new();
                if !indices.is_empty() {
                    let loss = model.loss(text.train.batch(&indices, device));
                    grads = self.shared.backward(optim, loss, model, indices.len())?;
                }
                rate = peak_rate * self.schedule(1.0 - (done - 1) as f64 / self.steps as f64);
                *model = optim.step_weighted(rate, model.clone(), grads, indices.len())?;
                progress.step_done(optim.last_skip());
                if keeper.ends_after_step(optim, model)? {
                    break;
                }
                if done % self.steps_per_evaluation() == 0 || done == self.steps {
                    // A flush would cost the outer method an exchange, so each worker scores its own replica.
                    if self.method != Method::Outer || done == self.steps {
                        *model = optim.flush(rate, model.clone())?;
                    }
                    keeper.save(optim, model)?;
                    let loss = evaluate(worker, model, &text.validation, QUICK_WINDOWS, device)?;
                    let line = format!("step {done}/{}: loss {loss:.3}", self.steps);
                    progress.evaluated(worker, optim, loss, line)?;
                }
            }
            if self.method == Method::Outer && last < self.steps || self.shared.survive {
                // A run that has ended early may have each worker's own weights, and the report needs them equal.
                *model = optim.flush(rate, model.clone())?;
            }
            let value = evaluate(worker, model, &text.validation, usize::MAX, device)?;
            let score = Score {
                key: "validation_loss",
                value,
                loss: value,
                text: format!("{value:.4}"),
            };
            Outcome::new(worker, model, optim, &progress, score)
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
