//! Our side of `training.py`. Each line of standard input asks for a number of steps, and is answered
//! with their seconds.

#[path = "../mlp/mod.rs"]
mod mlp;

use std::io::stdin;
use std::time::Instant;

use burn::prelude::*;
use burn::tensor::DType;
use burn_compress::{BackwardPrecision, QuantizedLinear};
use clap::Parser;

#[derive(Parser)]
struct Args {
    rows: usize,
    width: usize,
    threads: usize,
}

fn main() -> anyhow::Result<()> {
    burn_compress::keep_freed_memory();
    let args = Args::parse();
    rayon::ThreadPoolBuilder::new()
        .num_threads(args.threads)
        .build_global()?;
    let convert = |layer| QuantizedLinear::from(layer).with_backward(BackwardPrecision::Int8);
    let on = (DType::F32, &Device::flex());
    let mut step = mlp::step(
        [args.rows, args.width],
        on,
        convert,
        QuantizedLinear::forward,
    );
    for line in stdin().lines() {
        let time_a_step = |_| {
            let start = Instant::now();
            step();
            start.elapsed().as_secs_f64()
        };
        let seconds: Vec<f64> = (0..line?.parse()?).map(time_a_step).collect();
        println!("{}", serde_json::to_string(&seconds)?);
    }
    Ok(())
}
