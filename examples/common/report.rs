//! Progress while training, and the results after it.

use std::fs;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use burn::module::{ModuleVisitor, Param};
use burn::prelude::*;
use burn_compress::{CompressedOptimizer, Compression, Stats, Worker};
use indicatif::{HumanBytes, ProgressBar};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{Shared, compare};

/// Prints the library's notes and warnings, such as those of a skipped step, a lost worker or a damaged checkpoint.
pub fn show_warnings() {
    struct Warnings;
    impl log::Log for Warnings {
        fn enabled(&self, metadata: &log::Metadata) -> bool {
            metadata.target().starts_with("burn_compress")
        }

        fn log(&self, record: &log::Record) {
            if self.enabled(record.metadata()) {
                let kind = if record.level() == log::Level::Info {
                    "note"
                } else {
                    "warning"
                };
                eprintln!("{kind}: {}", record.args());
            }
        }

        fn flush(&self) {}
    }
    if log::set_logger(&Warnings).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
}

/// Shows the steps on the first worker.
pub struct Progress {
    bar: Option<ProgressBar>,
    has_begun: bool,
    start: Instant,
    curve: Vec<(f64, f64)>,
}

impl Progress {
    pub fn start() -> Self {
        Self {
            bar: None,
            has_begun: false,
            start: Instant::now(),
            curve: Vec::new(),
        }
    }

    /// `steps` are those that are left.
    pub fn show(&mut self, worker: &Worker, steps: Range<usize>) {
        let is_first_call = !std::mem::replace(&mut self.has_begun, true);
        if is_first_call && steps.start > 0 && worker.rank() == 0 {
            println!("Resuming after step {}.", steps.start);
        }
        let bar = || ProgressBar::new(steps.end as u64).with_position(steps.start as u64);
        self.bar = (worker.rank() == 0).then(bar);
    }

    pub fn step_done(&self) {
        if let Some(bar) = &self.bar {
            bar.inc(1);
        }
    }

    /// Every worker calls it.
    pub fn evaluated(
        &mut self,
        worker: &Worker,
        optim: &CompressedOptimizer,
        loss: f64,
        text: String,
    ) -> burn_compress::Result<()> {
        let [bytes] = worker.mean([optim.stats().bytes_sent as f64], 1)?;
        self.curve.push((bytes, loss));
        if let Some(bar) = &self.bar {
            bar.suspend(|| println!("{text} after {:.1?}", self.start.elapsed()));
        }
        Ok(())
    }
}

/// What a run is judged by.
pub struct Score {
    /// Its key in the JSON.
    pub key: &'static str,
    pub value: f64,
    /// On the held-out data.
    pub loss: f64,
    pub text: String,
}

/// What one worker ends with.
pub struct Outcome {
    pub score: Score,
    pub time: Duration,
    /// Bytes sent by each worker, and the held-out loss, at each evaluation.
    pub curve: Vec<(f64, f64)>,
    stats: Stats,
    /// What a warm-up or `auto` has come to.
    last_codec: Compression,
    residual_norm: f64,
    weights_hash: String,
    // Of all workers:
    workers: usize,
    replicas_identical: bool,
    pub sent: u64,
    dense: u64,
}

impl Outcome {
    /// Every worker calls it.
    pub fn new(
        worker: &Worker,
        model: &impl Module,
        optim: &CompressedOptimizer,
        progress: &Progress,
        score: Score,
    ) -> burn_compress::Result<Self> {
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
            score,
            time: progress.start.elapsed(),
            curve: progress.curve.clone(),
            stats,
            last_codec: optim.compression(),
            residual_norm: optim.residual_norm()?,
            weights_hash: hex::encode(hash),
            workers: worker.size(),
            replicas_identical: differing == 0,
            sent,
            dense,
        })
    }

    pub fn ratio(&self) -> f64 {
        match self.sent {
            0 => 1.0,
            sent => self.dense as f64 / sent as f64,
        }
    }

    fn print(&self) {
        let Self {
            score, time, stats, ..
        } = self;
        println!("\n{:<16} {}", score.key.replace('_', " "), score.text);
        let (sent, dense) = (HumanBytes(self.sent), HumanBytes(self.dense));
        println!(
            "traffic          {sent} sent, {dense} if dense: ratio {:.1}",
            self.ratio()
        );
        println!(
            "time             {time:.1?}; worker 0 spent {:.1?} encoding, {:.1?} exchanging and waiting, {:.1?} decoding",
            stats.encode_time, stats.exchange_time, stats.decode_time
        );
        println!("last codec       {}", self.last_codec);
        println!("weights hash     {}", self.weights_hash);
        println!("residual norm    {:.4} on worker 0", self.residual_norm);
        let replicas = if self.replicas_identical {
            "identical"
        } else {
            "DIFFERENT"
        };
        println!("replicas         {replicas}");
    }

    fn to_json(&self, compression: Compression) -> Value {
        serde_json::json!({
            self.score.key: self.score.value,
            "held_out_loss": self.score.loss,
            "compression": compression,
            "last_codec": self.last_codec,
            "compression_ratio": self.ratio(),
            "workers": self.workers,
            "overlapped_steps": self.stats.overlapped_steps,
            "replicas_identical": self.replicas_identical,
            "weights_hash": self.weights_hash,
            "train_seconds": self.time.as_secs_f64(),
        })
    }
}

struct WeightHasher(Sha256);

impl ModuleVisitor for WeightHasher {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0.update(param.val().into_data().as_bytes());
    }
}

pub fn conclude(args: &Shared, runs: &[(Compression, Outcome)]) -> Result<()> {
    let mut results = runs
        .iter()
        .map(|(compression, outcome)| outcome.to_json(*compression));
    let results = match &args.compare {
        Some(_) => results.collect(),
        None => results.next().unwrap_or_default(),
    };
    match &args.compare {
        Some(_) => compare::print_table(runs),
        None => runs[0].1.print(),
    }
    let cannot_write = |path: &std::path::Path| format!("cannot write {}", path.display());
    if let Some(path) = &args.json {
        fs::write(path, format!("{results:#}\n")).with_context(|| cannot_write(path))?;
    }
    if let Some(path) = &args.compare {
        fs::write(path, compare::draw(runs)?).with_context(|| cannot_write(path))?;
        println!("\nLoss against bytes sent is in {}.", path.display());
    }
    let are_identical = runs.iter().all(|(_, outcome)| outcome.replicas_identical);
    ensure!(are_identical, "the workers ended with different weights");
    Ok(())
}
