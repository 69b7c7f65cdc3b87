//! A sentence encoder built from the twins, such as all-MiniLM-L6-v2, in floats and in integers.
//!
//! `cargo run --release --features tokenizers --example sentences -- --model FOLDER`

#[path = "../common/backend.rs"]
mod backend;
mod bert;
mod pooling;
#[path = "../pretrained/mod.rs"]
mod pretrained;
#[path = "../pretrained/tokens.rs"]
mod tokens;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use burn::prelude::*;
use burn_compress::LinearPrecision::{Int4Blocks, Int8Rotated};
use burn_compress::twins::Plan;
use clap::Parser;

use self::backend::Backend;
use self::bert::Bert;
use self::pooling::{Limits, Pooling};

const SENTENCES: &str = "How do I mend a flat tyre?
The soup needs another pinch of salt.
Patch the inner tube, and pump it up again.
Interest rates rose for the third month in a row.
A heron stood still at the edge of the pond.";

/// Finds the sentence that is nearest to the first, and compares integer embeddings with float ones.
#[derive(Parser)]
struct Args {
    /// The folder with config.json, tokenizer.json and model.safetensors.
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// A file with a sentence on each line.
    #[arg(long, value_name = "FILE")]
    sentences: Option<PathBuf>,
    #[arg(long, value_enum, default_value = "flex")]
    device: Backend,
}

fn main() -> Result<()> {
    run(&Args::parse())
}

fn run(args: &Args) -> Result<()> {
    let device = args.device.devices()?.remove(0);
    let text = args
        .sentences
        .as_deref()
        .map_or(Ok(SENTENCES.into()), pretrained::read_text)?;
    let sentences: Vec<_> = text
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty())
        .collect();
    ensure!(sentences.len() > 1, "it takes at least two sentences");
    let (context, pooling) = (
        Bert::new(&args.model, &device)?.context,
        Pooling::read(&args.model)?,
    );
    let limits = Limits::read(&args.model, context)?;
    let (tokenizer, mut floats) = (tokens::read(&args.model)?, None);

    for (name, precision) in [
        ("f32", None),
        ("int8", Some(Int8Rotated)),
        ("int4", Some(Int4Blocks)),
    ] {
        let model = Bert::load(&args.model, &Plan::new(precision), &device)?;
        let mut all_ids = Vec::new();
        for (number, sentence) in (1..).zip(&sentences) {
            let sentence = if limits.do_lower_case {
                &sentence.to_lowercase()
            } else {
                *sentence
            };
            let (mut ids, most) = (
                tokens::encode(&tokenizer, sentence, model.vocabulary)?,
                model.context,
            );
            if bert::cut_to(&mut ids, limits.max_seq_length.unwrap_or(usize::MAX))
                && precision.is_none()
            {
                println!("Sentence {number} is cut to the folder's longest.");
            }
            let len = ids.len();
            ensure!(
                (1..=most).contains(&len),
                "sentence {number} has {len} tokens, and the model takes 1 to {most}"
            );
            all_ids.push(ids);
        }
        let start = Instant::now();
        let embeddings = all_ids
            .iter()
            .map(|ids| pooling.embed(model.states(pretrained::ids_on(ids, &device), None)));
        let embeddings: Tensor<2> = Tensor::stack(embeddings.collect(), 0);
        device.sync()?;
        let speed = sentences.len() as f64 / start.elapsed().as_secs_f64();

        let cosines = (floats.get_or_insert_with(|| embeddings.clone()).clone()
            * embeddings.clone())
        .sum_dim(1);
        let (first, others) = (embeddings.clone().slice(..1), embeddings.slice(1..));
        let nearest = 1 + (others * first).sum_dim(1).argmax(0).into_scalar::<u32>() as usize;
        println!(
            "{name}: {:.1} MB, {speed:.0} sentences/s, lowest cosine to f32 {:.5}",
            pretrained::weight_bytes(&model) as f64 / 1e6,
            cosines.min().into_scalar::<f32>(),
        );
        println!("  nearest to the first: {}", sentences[nearest]);
    }
    Ok(())
}
