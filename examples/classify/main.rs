//! Fine-tunes a pretrained BERT on labelled texts: LoRA over a frozen int8 base, on several ranks that compress.
//!
//! `cargo run --release --features tokenizers --example classify -- --model FOLDER --data FILE --out FOLDER`

#[path = "../common/backend.rs"]
mod backend;
#[path = "../sentences/bert.rs"]
mod bert;
mod data;
#[path = "../common/internet.rs"]
mod internet;
mod model;
#[allow(dead_code, reason = "the other examples use the rest")]
#[path = "../pretrained/mod.rs"]
mod pretrained;
#[path = "../pretrained/tokens.rs"]
mod tokens;

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use burn::module::Lora;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn_compress::twins::{Plan, add_lora_with, load_frozen};
use burn_compress::{BoxError, CompressedOptimizerConfig, Compression, Worker, run_threads};
use clap::Parser;
use rand::{SeedableRng, rngs::ChaCha8Rng, seq::SliceRandom};

use self::backend::Backend;
use self::bert::Bert;
use self::model::Classifier;

/// One text in this many is held out.
const HELD_OUT: usize = 10;
const MERGED: &str = "merged.bpk";

/// Writes adapters that `peft` loads, the merged int8 model, and the labels.
#[derive(Parser)]
struct Args {
    /// The folder with config.json, tokenizer.json and model.safetensors.
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    #[command(flatten)]
    source: data::Source,
    /// A new or empty folder for the results.
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Worker threads. [default: 2, or with --lead and --join one for each device]
    #[arg(long)]
    workers: Option<NonZeroUsize>,
    #[command(flatten)]
    internet: internet::Internet,
    #[arg(long, default_value = "default")]
    compression: Compression,
    #[arg(long, default_value = "3")]
    epochs: NonZeroUsize,
    /// Texts in a step, over all workers.
    #[arg(long, default_value = "32")]
    batch_size: NonZeroUsize,
    /// The peak rate.
    #[arg(long, default_value_t = 2e-3)]
    lr: f64,
    #[arg(long, default_value_t = 8)]
    rank: usize,
    #[arg(long, default_value_t = 16.0)]
    alpha: f64,
    /// Longer texts are cut, as are those over the model's own limit.
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u32).range(3..))]
    max_tokens: u32,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[arg(long, value_enum, default_value = "flex")]
    device: Backend,
}

struct Text {
    ids: Vec<u32>,
    label: u32,
}

fn logits_and_labels(
    model: &Classifier,
    texts: &[&Text],
    device: &Device,
) -> (Tensor<2>, Tensor<1, Int>) {
    let (ids, labels): (Vec<&[u32]>, Vec<u32>) =
        texts.iter().map(|text| (&text.ids[..], text.label)).unzip();
    (
        model.logits(&ids, device),
        Tensor::from_data(&labels[..], device),
    )
}

/// In percent.
fn accuracy(model: &Classifier, texts: &[Text], device: &Device) -> f64 {
    let hits = |batch: &[Text]| {
        let (logits, labels) = logits_and_labels(model, &Vec::from_iter(batch), device);
        logits
            .argmax(1)
            .flatten::<1>(0, 1)
            .equal(labels)
            .int()
            .sum()
            .into_scalar::<f64>()
    };
    100.0 * texts.chunks(32).map(hits).sum::<f64>() / texts.len() as f64
}

fn train(
    args: &Args,
    (texts, labels): (&[Text], usize),
    worker: &Worker,
    device: &Device,
) -> Result<Classifier, BoxError> {
    let mut model = Some(Classifier::new(
        Bert::load(&args.model, &Plan::default(), device)?,
        labels,
        device,
    ));
    let mut optim =
        CompressedOptimizerConfig::new(args.compression).init(AdamWConfig::new().init(), worker)?;
    let (lora, mut added) = (Lora::new(args.rank, args.alpha), Ok(()));
    device.seed(args.seed);
    // The adapters draw random numbers, so the ranks take turns.
    let mut model = optim.broadcast_with(|| {
        let mut model = model.take().expect("it is called once");
        added = add_lora_with(&mut model, &lora, Classifier::head());
        model
    })?;
    added?;

    let (mut order, mut rng) = (Vec::from_iter(texts), ChaCha8Rng::seed_from_u64(args.seed));
    let steps = args.epochs.get() * texts.len().div_ceil(args.batch_size.get());
    for epoch in 1..=args.epochs.get() {
        order.shuffle(&mut rng);
        let (mut total, mut seen) = (0.0, 0);
        for indices in worker.shared_batches(texts.len(), args.batch_size.get())? {
            let (batch, mut grads) = (
                Vec::from_iter(indices.iter().map(|&index| order[index])),
                GradientsParams::new(),
            );
            if !batch.is_empty() {
                let (logits, labels) = logits_and_labels(&model, &batch, device);
                let loss = CrossEntropyLossConfig::new()
                    .init(device)
                    .forward(logits, labels);
                grads = GradientsParams::from_grads(loss.backward(), &model);
                (total, seen) = (
                    total + loss.into_scalar::<f64>() * batch.len() as f64,
                    seen + batch.len(),
                );
            }
            let done = (optim.stats().steps as f64 + 0.5) / steps as f64;
            model = optim.step_weighted(
                args.lr * (done / 0.1).min((1.0 - done) / 0.9),
                model,
                grads,
                batch.len(),
            )?;
        }
        let [loss] = worker.mean([total / seen as f64], seen)?;
        if worker.rank() == 0 {
            println!("Epoch {epoch}: loss {loss:.4}");
        }
    }
    Ok(optim.flush(0.0, model)?.valid())
}

fn main() -> Result<()> {
    burn_compress::keep_freed_memory();
    let args = Args::parse();
    ensure!(
        args.lr > 0.0 && args.lr.is_finite(),
        "--lr must be above zero"
    );
    let (data, devices) = (args.source.read()?, args.device.devices()?);
    let (blank, tokenizer) = (
        Bert::new(&args.model, &devices[0])?,
        tokens::read(&args.model)?,
    );
    ensure!(
        data.texts.len() >= HELD_OUT,
        "it takes at least {HELD_OUT} texts"
    );
    fs::create_dir_all(&args.out).with_context(|| format!("cannot make {}", args.out.display()))?;
    ensure!(
        args.out.read_dir()?.next().is_none(),
        "{} is not empty; give --out a new folder",
        args.out.display()
    );

    let (most, mut texts, mut cut) = (blank.context.min(args.max_tokens as usize), Vec::new(), 0);
    for (text, label) in &data.texts {
        let mut ids = tokens::encode(&tokenizer, text, blank.vocabulary)?;
        cut += usize::from(bert::cut_to(&mut ids, most));
        texts.push(Text {
            ids,
            label: *label as u32,
        });
    }
    texts.shuffle(&mut ChaCha8Rng::seed_from_u64(0));
    let ((held_out, rest), labels) = (texts.split_at(texts.len() / HELD_OUT), data.labels.len());
    println!(
        "{} texts to train on and {} held out, with {labels} labels. {cut} are cut to {most} tokens.",
        rest.len(),
        held_out.len()
    );

    let work = |worker: Worker| {
        let device = worker.pick_device(&devices)?.autodiff();
        train(&args, (rest, labels), &worker, &device)
    };
    let workers = |usual| args.workers.map_or(usual, NonZeroUsize::get);
    let mut all = match args.internet.is_on() {
        true => args
            .internet
            .run((workers(devices.len()), Duration::from_secs(600)), work)?,
        false => run_threads(workers(2), work)?,
    };
    let tuned = all.remove(0);
    model::peft().save(&tuned, &args.out)?;
    fs::write(
        args.out.join("labels.json"),
        serde_json::to_string(&data.labels)?,
    )?;
    tuned
        .clone()
        .materialize()
        .save_file(args.out.join(MERGED))?;

    // A program that serves the model loads it like this.
    let mut served = Classifier::new(blank, labels, &devices[0]);
    load_frozen(&mut served, args.out.join(MERGED))?;
    let [tuned, served] = [&tuned, &served].map(|model| accuracy(model, held_out, &devices[0]));
    println!("Held-out accuracy: {tuned:.1}% with the adapters, and {served:.1}% merged.");
    Ok(())
}
