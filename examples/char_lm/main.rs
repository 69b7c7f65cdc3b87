//! Trains a character-level transformer under AdamW, where the choice of method shows.
//!
//! ```sh
//! cargo run --release --example char_lm -- --text input.txt
//! cargo run --release --example char_lm -- --text input.txt --method updates --compare
//! ```

mod args;
#[path = "../common/mod.rs"]
mod common;
mod model;
mod text;

use std::process::ExitCode;

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_compress::{BoxError, Compression, Worker};
use clap::Parser;

use crate::args::Args;
use crate::common::{Example, Outcome, Progress, Score, Shared};
use crate::model::Transformer;
use crate::text::{Text, Windows};

/// Windows per worker and step.
const BATCH_SIZE: usize = 8;

/// Along the way only this many held-out windows are scored, and at the end all.
const QUICK_WINDOWS: usize = 128;

impl Example for Args {
    type Data = Text;

    fn shared(&self) -> &Shared {
        &self.shared
    }

    fn load(&self) -> anyhow::Result<Text> {
        Text::load(&self.text)
    }

    fn describe(&self, text: &Text) -> String {
        format!(
            "{}: {} training and {} held-out windows, of {} distinct bytes.\nMethod: {}. Local steps: {}. Peak rate: {}.",
            self.text.display(),
            text.train.len(),
            text.validation.len(),
            text.vocabulary,
            self.method,
            self.local_steps,
            self.peak_rate()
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
        let mut optim = self.config(compression).init(self.optimizer(), worker)?;
        let mut model = optim.broadcast(Transformer::new(text.vocabulary, device))?;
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

        let epoch = worker.batches(text.train.len(), BATCH_SIZE)?;
        let batches = (0..).flat_map(|number| epoch.clone().shuffled(seed, number));
        let mut progress = Progress::new(worker, first..self.steps);
        for (done, indices) in (1..=last).zip(batches).skip(first) {
            let mut grads = GradientsParams::new();
            if !indices.is_empty() {
                let loss = model.loss(text.train.batch(&indices, device));
                grads = GradientsParams::from_grads(loss.backward(), &model);
            }
            let rate = self.rate(progress.fraction_left());
            model = optim.step_weighted(rate, model, grads, indices.len())?;
            progress.step_done(optim.last_skip());

            if done % self.steps_per_evaluation() == 0 || done == self.steps {
                // With local steps the replicas differ until now.
                model = optim.flush(rate, model)?;
                if let Some(folder) = checkpoint {
                    optim.save_checkpoint(folder, &model, &done)?;
                }
                let loss = evaluate(worker, &model, &text.validation, QUICK_WINDOWS, device)?;
                let line = format!("step {done}/{}: loss {loss:.3}", self.steps);
                progress.evaluated(worker, &optim, loss, line)?;
            }
        }
        let value = evaluate(worker, &model, &text.validation, usize::MAX, device)?;
        let score = Score {
            key: "validation_loss",
            value,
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
        .batches(windows.len().min(limit), 2 * BATCH_SIZE)?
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
