//! Progress while training, and the results after it.

use std::fs;
use std::ops::Range;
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
}

impl Progress {
    /// `epochs` starts after those that a checkpoint has.
    pub fn new(worker: &Worker, epochs: Range<usize>, steps_per_epoch: usize) -> Self {
        let (steps_done, steps) = (epochs.start * steps_per_epoch, epochs.end * steps_per_epoch);
        let bar = (worker.rank() == 0).then(|| {
            if epochs.start > 0 {
                println!("Resuming after epoch {}.", epochs.start);
            }
            ProgressBar::new(steps as u64).with_position(steps_done as u64)
        });
        Self {
            bar,
            epochs: epochs.end,
            steps,
            steps_done,
            start: Instant::now(),
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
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

    pub fn epoch_done(&self, epoch: usize, accuracy: f64) {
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
    // Of all workers:
    replicas_identical: bool,
    sent: u64,
    dense: u64,
}

impl Outcome {
    /// Every worker calls it.
    pub fn new(
        worker: &Worker,
        (model, optim): (&impl Module, &CompressedOptimizer),
        accuracy: f64,
        time: Duration,
    ) -> Result<Self, BoxError> {
        let mut hasher = WeightHasher(Sha256::new());
        model.visit(&mut hasher);
        let (hash, stats): ([u8; 32], _) = (hasher.0.finalize().into(), optim.stats());

        // Means of whole numbers are exact, and all equal their mean only if all are equal.
        let own = hash.map(f64::from);
        let differs = f64::from(worker.mean(own, 1)? != own);
        let means = worker.mean(
            [differs, stats.bytes_sent as f64, stats.dense_bytes as f64],
            1,
        )?;
        let [differing, sent, dense] =
            means.map(|mean| (mean * worker.size() as f64).round() as u64);
        Ok(Self {
            accuracy,
            time,
            stats,
            residual_norm: optim.residual_norm()?,
            weights_hash: hex::encode(hash),
            replicas_identical: differing == 0,
            sent,
            dense,
        })
    }
}

struct WeightHasher(Sha256);

impl ModuleVisitor for WeightHasher {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0.update(param.val().into_data().as_bytes());
    }
}

pub fn announce(worker: &Worker, args: &Args, mnist: &Mnist) {
    if worker.rank() > 0 {
        return;
    }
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
    let (workers, device, compression) = (worker.size(), args.device.name(), args.compression);
    let layers = format!("{:?}", args.linear).to_lowercase();
    println!("Workers: {workers}, on {device}. Compression: {compression}. Layers: {layers}.");
}

pub fn conclude(args: &Args, outcome: &Outcome) -> Result<()> {
    let &Outcome {
        accuracy,
        time,
        ref stats,
        residual_norm,
        ref weights_hash,
        replicas_identical,
        sent,
        dense,
    } = outcome;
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
    println!("weights hash   {weights_hash}");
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
