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
use burn_compress::{BoxError, Compression, Method, Worker};
use clap::Parser;

use crate::args::Args;
use crate::common::{Example, Outcome, Progress, Score, Shared};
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
            "{}: {} training and {} held-out windows, of {} distinct tokens.\nMethod: {}. Local steps: {}.",
            self.text.display(),
            text.train.len(),
            text.validation.len(),
            text.vocabulary,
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
    ) -> Result<Outcome, BoxError> {
        let (seed, checkpoint) = (self.shared.seed, &self.shared.checkpoint);
        device.seed(seed);
        let mut optim = self
            .config(compression)
            .init(self.optimizer(compression), worker)?;
        let model = Transformer::new(text.vocabulary, self.words.is_some(), device);
        let mut model = optim.broadcast(model)?;
        self.shared.show_forecast(worker, &optim, &model)?;
        let peak_rate = self.peak_rate(compression);
        if worker.rank() == 0 {
            println!("Peak rate: {peak_rate}.");
        }
        let mut saved = None;
        if let Some(folder) = checkpoint {
            (model, saved) = optim.load_checkpoint(folder, model)?;
        }
        let first = saved.unwrap_or(0);
        let last = self.stop_after.map_or(self.steps, |stop| {
            stop.min(self.steps)
                .next_multiple_of(self.steps_per_evaluation())
                .min(self.steps)
        });

        let epoch = worker.batches(text.train.len(), self.batch_size)?;
        let batches = (0..).flat_map(|number| epoch.clone().shuffled(seed, number));
        let mut progress = Progress::new(worker, first..self.steps);
        for (done, indices) in (1..=last).zip(batches).skip(first) {
            let mut grads = GradientsParams::new();
            if !indices.is_empty() {
                let loss = model.loss(text.train.batch(&indices, device));
                grads = GradientsParams::from_grads(loss.backward(), &model);
            }
            let rate = peak_rate * self.schedule(progress.fraction_left());
            model = optim.step_weighted(rate, model, grads, indices.len())?;
            progress.step_done(optim.last_skip());

            if done % self.steps_per_evaluation() == 0 || done == self.steps {
                // A flush would cost the outer method an exchange, so each worker scores its own replica.
                if self.method != Method::Outer || done == self.steps {
                    model = optim.flush(rate, model)?;
                }
                if let Some(folder) = checkpoint {
                    optim.save_checkpoint(folder, &model, &done)?;
                }
                let loss = evaluate(worker, &model, &text.validation, QUICK_WINDOWS, device)?;
                let line = format!("step {done}/{}: loss {loss:.3}", self.steps);
                progress.evaluated(worker, &optim, loss, line)?;
            }
        }
        if self.method == Method::Outer && last < self.steps {
            // The checkpoint has each worker's own weights, and the report needs them equal.
            model = optim.flush(0.0, model)?;
        }
        let value = evaluate(worker, &model, &text.validation, usize::MAX, device)?;
        let score = Score {
            key: "validation_loss",
            value,
            loss: value,
            text: format!("{value:.4}"),
        };
        Outcome::new(worker, &model, &optim, progress, score)
    }
}

/// The mean loss on up to `limit` of the windows. Each worker scores its share.
fn evaluate(
    worker: &Worker,
    model: &Transformer,
    windows: &Windows,
    limit: usize,
    device: &Device,
) -> Result<f64, BoxError> {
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
