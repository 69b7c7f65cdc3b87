//! Progress while training, and the results after it.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use burn::module::{ModuleVisitor, Param};
use burn::prelude::*;
use burn_compress::{BoxError, CompressedOptimizer, Skip, Stats, Worker};
use indicatif::{HumanBytes, ProgressBar};
use sha2::{Digest, Sha256};

use crate::args::Args;
use crate::data::Mnist;

/// Counts steps on every worker, and shows them on the first.
pub struct Progress {
    bar: Option<ProgressBar>,
    epochs: usize,
    steps: usize,
    steps_done: usize,
    start: Instant,
    accuracy: f64,
}

impl Progress {
    pub fn new(worker: &Worker, epochs: usize, steps_per_epoch: usize) -> Self {
        let steps = epochs * steps_per_epoch;
        let bar = (worker.rank() == 0).then(|| ProgressBar::new(steps as u64));
        Self {
            bar,
            epochs,
            steps,
            steps_done: 0,
            start: Instant::now(),
            accuracy: 0.0,
        }
    }

    pub fn fraction_left(&self) -> f64 {
        1.0 - self.steps_done as f64 / self.steps as f64
    }

    pub fn step_done(&mut self, skip: Option<&Skip>) {
        self.steps_done += 1;
        if let Some(bar) = &self.bar {
            bar.inc(1);
            if let Some(skip) = skip {
                bar.suspend(|| eprintln!("skipped step {}: {skip}", self.steps_done));
            }
        }
    }

    pub fn epoch_done(&mut self, epoch: usize, accuracy: f64) {
        self.accuracy = accuracy;
        if let Some(bar) = &self.bar {
            let (epoch, epochs, elapsed) = (epoch + 1, self.epochs, self.start.elapsed());
            bar.suspend(|| println!("epoch {epoch}/{epochs}: {accuracy:.2}% after {elapsed:.1?}"));
        }
    }
}

/// What one worker ends with.
pub struct Outcome {
    accuracy: f64,
    time: Duration,
    stats: Stats,
    residual_norm: f64,
    weights_hash: String,
}

impl Outcome {
    pub fn new(
        model: &impl Module,
        optim: &CompressedOptimizer,
        progress: Progress,
    ) -> Result<Self, BoxError> {
        let time = progress.start.elapsed();
        let mut hasher = WeightHasher(Sha256::new());
        model.visit(&mut hasher);
        Ok(Self {
            accuracy: progress.accuracy,
            time,
            stats: optim.stats(),
            residual_norm: optim.residual_norm()?,
            weights_hash: hex::encode(hasher.0.finalize()),
        })
    }
}

struct WeightHasher(Sha256);

impl ModuleVisitor for WeightHasher {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0.update(param.val().into_data().as_bytes());
    }
}

pub fn announce(args: &Args, mnist: &Mnist) {
    let sizes = format!(
        "{} training and {} test digits",
        mnist.train.len(),
        mnist.test.len()
    );
    match &mnist.folder {
        Some(folder) => println!("MNIST from {}: {sizes}.", folder.display()),
        None => println!(
            "This is the bundled MNIST sample: {sizes}. For the full set, pass --download or --data DIR."
        ),
    }
    let (workers, device, compression) = (args.workers, args.device.name(), args.compression);
    let layers = format!("{:?}", args.linear).to_lowercase();
    println!("Workers: {workers}, on {device}. Compression: {compression}. Layers: {layers}.");
}

pub fn conclude(args: &Args, outcomes: &[Outcome]) -> Result<()> {
    let Outcome {
        accuracy,
        time,
        stats,
        residual_norm,
        weights_hash,
    } = &outcomes[0];
    let replicas_identical = outcomes
        .iter()
        .all(|other| other.weights_hash == *weights_hash);
    let sent: u64 = outcomes
        .iter()
        .map(|outcome| outcome.stats.bytes_sent)
        .sum();
    let dense: u64 = outcomes
        .iter()
        .map(|outcome| outcome.stats.dense_bytes)
        .sum();
    let ratio = if sent == 0 {
        1.0
    } else {
        dense as f64 / sent as f64
    };

    println!("\ntest accuracy  {accuracy:.2}%");
    println!(
        "traffic        {} sent, {} if dense: ratio {ratio:.1}",
        HumanBytes(sent),
        HumanBytes(dense)
    );
    println!(
        "time           {time:.1?}; worker 0 spent {:.1?} encoding, {:.1?} exchanging and waiting, {:.1?} decoding",
        stats.encode_time, stats.exchange_time, stats.decode_time
    );
    println!("residual norm  {residual_norm:.4} on worker 0");
    println!(
        "replicas       {}",
        if replicas_identical {
            "identical"
        } else {
            "DIFFERENT"
        }
    );

    if let Some(path) = &args.json {
        let results = serde_json::json!({
            "test_accuracy": accuracy,
            "compression_ratio": ratio,
            "replicas_identical": replicas_identical,
            "weights_hash": weights_hash,
            "train_seconds": time.as_secs_f64(),
        });
        fs::write(path, format!("{results:#}\n"))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    ensure!(
        replicas_identical,
        "the workers ended with different weights"
    );
    Ok(())
}
