//! Runs a pretrained language model in integers: it streams text, and measures perplexity.
//!
//! `cargo run --release --features tokenizers --example llm -- --model FOLDER`

#[path = "../common/backend.rs"]
mod backend;
mod models;
#[path = "../pretrained/mod.rs"]
mod pretrained;
mod text;
#[path = "../pretrained/tokens.rs"]
mod tokens;

use std::fs::{self, File};
use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use serde::Serialize;

use self::backend::Backend;
use self::models::{Model, Precision, Weights};

/// The tokens that are scored together.
const WINDOW: usize = 512;

/// Runs a Llama-style model or GPT-2 from a Hugging Face folder.
#[derive(Parser)]
struct Args {
    /// The folder with config.json, tokenizer.json and model.safetensors.
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    #[arg(long, value_enum, default_value = "int8")]
    precision: Precision,
    /// Save the frozen model in this new file, which ends in .bpk.
    #[arg(long, value_name = "FILE", conflicts_with = "errors")]
    save: Option<PathBuf>,
    /// Start from a file of --save, in place of the folder's weights.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["precision", "save", "errors"])]
    frozen: Option<PathBuf>,
    /// Write the likeliest tokens, even if generation_config.json asks for sampling or penalties.
    #[arg(long)]
    greedy: bool,
    /// The text to go on with.
    #[arg(long, default_value = "The history of the bicycle begins")]
    prompt: String,
    /// The most tokens to write.
    #[arg(long, default_value = "64")]
    tokens: NonZeroUsize,
    /// Write all of --tokens, even past the end of the text.
    #[arg(long)]
    no_stop: bool,
    /// Measure the perplexity of this text, in windows of 512 tokens.
    #[arg(long, value_name = "FILE")]
    perplexity: Option<PathBuf>,
    /// Only list each layer's error on the prompt, the worst first.
    #[arg(long, conflicts_with_all = ["perplexity", "json"])]
    errors: bool,
    /// Write the report here too.
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    #[arg(long, value_enum, default_value = "flex")]
    device: Backend,
}

#[derive(Serialize)]
struct Report {
    /// `None` for a frozen file.
    precision: Option<Precision>,
    perplexity: Option<f64>,
    weight_bytes: usize,
    prompt_tokens: usize,
    prompt_tokens_per_s: f64,
    tokens_per_s: f64,
}

fn main() -> Result<()> {
    run(&Args::parse())
}

fn run(args: &Args) -> Result<()> {
    let device = args.device.devices()?.remove(0);
    let scored = args
        .perplexity
        .as_deref()
        .map(pretrained::read_text)
        .transpose()?;
    args.json
        .iter()
        .try_for_each(|file| check_report_file(file, args))?;
    let tokenizer = tokens::read(&args.model)?;
    let stored = if args.errors {
        Precision::F32
    } else {
        args.precision
    };
    if let Some(file) = &args.save {
        ensure!(stored != Precision::F32, "--save is for int8 and int4");
        ensure!(
            file.extension() == Some("bpk".as_ref()),
            "the file of --save must end in .bpk"
        );
        ensure!(!file.exists(), "{} exists already", file.display());
    }
    let weights = args
        .frozen
        .as_deref()
        .map_or(Weights::Folder(stored), Weights::Frozen);
    let model = Model::load(&args.model, weights, &device)?;
    args.save.iter().try_for_each(|file| model.save(file))?;
    let encode = |text: &str| tokens::encode(&tokenizer, text, model.vocabulary);
    let prompt = encode(&args.prompt)?;
    if args.errors {
        let context = model.context;
        ensure!(
            (1..=context).contains(&prompt.len()),
            "the prompt must have 1 to {context} tokens"
        );
        for error in model.errors(args.precision, &prompt)? {
            writeln!(stdout(), "{error}")?;
        }
        return Ok(());
    }

    let unsupported = &model.generation.unsupported;
    ensure!(
        args.greedy || unsupported.is_empty(),
        "generation_config.json has {}, and this program writes only the likeliest tokens; pass --greedy for those",
        unsupported.join(", ")
    );
    let (mut stream, mut unwritten) = (
        tokenizer.decode_stream(prompt.clone(), Default::default()),
        args.prompt.clone(),
    );
    let speeds = text::generate(&model, &prompt, args.tokens.get(), |token| {
        unwritten.extend(stream.step(&[token]).map_err(|error| anyhow!(error))?);
        write!(stdout(), "{}", std::mem::take(&mut unwritten))?;
        stdout().flush()?;
        Ok(args.no_stop || !model.generation.stop_tokens.contains(&token))
    })?;
    writeln!(stdout(), "\n")?;

    let score = |text: String| text::perplexity(&model, &encode(&text)?, WINDOW.min(model.context));
    let report = Report {
        precision: args.frozen.is_none().then_some(args.precision),
        perplexity: scored.map(score).transpose()?,
        weight_bytes: model.weight_bytes(),
        prompt_tokens: prompt.len(),
        prompt_tokens_per_s: speeds.prompt_tokens_per_s,
        tokens_per_s: speeds.tokens_per_s,
    };
    let report = serde_json::to_string_pretty(&report)?;
    writeln!(stdout(), "{report}")?;
    if let Some(file) = &args.json {
        let written = fs::write(file, report + "\n");
        written.with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(())
}

/// Fails before the work is done, and not after it.
fn check_report_file(file: &Path, args: &Args) -> Result<()> {
    let opened = File::options().append(true).create(true).open(file);
    opened.with_context(|| format!("cannot write {}", file.display()))?;
    let text = args
        .perplexity
        .as_deref()
        .map(Path::canonicalize)
        .transpose()?;
    ensure!(
        text.is_none() || text != file.canonicalize().ok(),
        "--json would overwrite the text"
    );
    Ok(())
}
