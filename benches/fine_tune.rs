//! The fine-tuning task of the results. A pretrained BERT and a new head learn to tell a noun's class from
//! its definition in WordNet. `accuracy.sh` runs it.

#![allow(dead_code, reason = "the examples use more of their modules")]

#[path = "../examples/sentences/bert.rs"]
mod bert;
#[path = "../examples/pretrained/mod.rs"]
mod pretrained;
#[path = "../examples/pretrained/tokens.rs"]
mod tokens;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bert::Bert;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn_compress::twins::Plan;
use burn_compress::{BoxError, CompressedOptimizerConfig, Compression, Worker, run_threads};
use clap::Parser;
use rand::{SeedableRng, rngs::ChaCha8Rng, seq::SliceRandom};

/// WordNet's nouns are in the classes from 3 to 28.
const CLASSES: usize = 29;
/// Every text is cut to this length, so that none needs padding.
const TOKENS: usize = 12;
const BATCH_SIZE: usize = 32;
const STEPS: usize = 50;
const HELD_OUT: usize = 1024;

#[derive(Parser)]
struct Args {
    /// The folder of the model, as Hugging Face has it.
    #[arg(long)]
    model: PathBuf,
    /// WordNet's data.noun.
    #[arg(long)]
    nouns: PathBuf,
    #[arg(long, default_value = "default")]
    compression: Compression,
    #[arg(long)]
    sharded: bool,
    #[arg(long, default_value_t = 4)]
    workers: usize,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The peak rate.
    #[arg(long, default_value_t = 6e-4)]
    lr: f64,
    /// Where the result goes.
    #[arg(long)]
    json: PathBuf,
    /// Cargo passes this.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

struct Noun {
    ids: Vec<u32>,
    class: u32,
}

/// The held-out nouns, which are the same for every seed, and then those of the steps.
fn read_nouns(args: &Args) -> Result<Vec<Noun>> {
    let (text, tokenizer) = (
        pretrained::read_text(&args.nouns)?,
        tokens::read(&args.model)?,
    );
    let mut nouns = Vec::new();
    for (head, gloss) in text.lines().filter_map(|line| line.split_once(" | ")) {
        let class = head.split(' ').nth(1).context("a line has no class")?;
        let mut ids = tokens::encode(&tokenizer, gloss, usize::MAX)?;
        if ids.len() >= TOKENS {
            bert::cut_to(&mut ids, TOKENS);
            nouns.push(Noun {
                ids,
                class: class.parse()?,
            });
        }
    }
    let wanted = HELD_OUT + STEPS * BATCH_SIZE;
    ensure!(nouns.len() >= wanted, "it takes {wanted} nouns");
    nouns.shuffle(&mut ChaCha8Rng::seed_from_u64(0));
    nouns[HELD_OUT..].shuffle(&mut ChaCha8Rng::seed_from_u64(args.seed));
    nouns.truncate(wanted);
    Ok(nouns)
}

#[derive(Module, Debug)]
struct Classifier {
    encoder: Bert,
    head: Linear,
}

impl Classifier {
    fn loss(&self, nouns: &[Noun], indices: &[usize], device: &Device) -> Tensor<1> {
        let ids = Vec::from_iter(indices.iter().flat_map(|&index| nouns[index].ids.clone()));
        let classes = Vec::from_iter(indices.iter().map(|&index| nouns[index].class));
        let ids = Tensor::from_data(TensorData::new(ids, [indices.len(), TOKENS]), device);
        let logits = self
            .head
            .forward(self.encoder.states(ids, None).mean_dim(1).flatten(1, 2));
        let loss = CrossEntropyLossConfig::new().init(device);
        loss.forward(logits, Tensor::from_data(classes.as_slice(), device))
    }
}

/// Returns the held-out loss and the ratio.
fn train(args: &Args, nouns: &[Noun], worker: &Worker) -> Result<[f64; 2], BoxError> {
    let (device, (held_out, train)) = (Device::flex().autodiff(), nouns.split_at(HELD_OUT));
    let encoder = Bert::load(&args.model, &Plan::new(None), &device)?;
    let head = LinearConfig::new(encoder.width, CLASSES).init(&device);
    let mut optim = CompressedOptimizerConfig::new(args.compression)
        .with_sharding(args.sharded)
        .init(AdamWConfig::new().init(), worker)?;
    device.seed(args.seed);
    let mut model = optim.broadcast(Classifier { encoder, head })?;
    for (step, indices) in worker.shared_batches(train.len(), BATCH_SIZE)?.enumerate() {
        let gradients = model.loss(train, &indices, &device).backward();
        let gradients = GradientsParams::from_grads(gradients, &model);
        let done = (step as f64 + 0.5) / STEPS as f64;
        let rate = args.lr * (done / 0.1).min((1.0 - done) / 0.9);
        model = optim.step_weighted(rate, model, gradients, indices.len())?;
    }
    let model = optim.flush(0.0, model)?.valid();
    let own = Vec::from_iter((worker.rank()..HELD_OUT).step_by(worker.size()));
    let loss = model.loss(held_out, &own, &Device::flex()).into_scalar();
    Ok([
        worker.mean([loss], own.len())?[0],
        optim.stats().compression_ratio(),
    ])
}

fn main() -> Result<()> {
    burn_compress::keep_freed_memory();
    let args = Args::parse();
    let nouns = read_nouns(&args)?;
    let [loss, ratio] = run_threads(args.workers, |worker| train(&args, &nouns, &worker))?[0];
    let result = serde_json::json!({ "held_out_loss": loss, "compression_ratio": ratio });
    Ok(std::fs::write(&args.json, format!("{result:#}\n"))?)
}
