//! Our side of `layers.py`: all linear layers of a model, one after another.
//!
//! Each line of standard input is a number of rows, and is answered with the seconds of one pass.

use std::collections::HashMap;
use std::hint::black_box;
use std::io::stdin;
use std::time::Instant;

use burn::nn::LinearConfig;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_compress::{FrozenLinear, LinearPrecision, QuantizedLinear};
use clap::Parser;

#[derive(Parser)]
struct Args {
    /// Calls the layers from one of Rayon's threads, and not from the main thread.
    #[arg(long)]
    in_pool: bool,
    bits: u32,
    threads: usize,
    /// Each layer's inputs and outputs.
    sizes: Vec<usize>,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(args.threads);
    pool.build_global()?;
    match args.in_pool {
        true => rayon::scope(|_| serve(&args)),
        false => serve(&args),
    }
}

fn serve(args: &Args) -> anyhow::Result<()> {
    let (device, shapes) = (Device::flex(), args.sizes.as_chunks().0);
    let precision = match args.bits {
        4 => LinearPrecision::Int4Blocks,
        _ => LinearPrecision::Int8Rotated,
    };
    let frozen = |&[inputs, outputs]: &[usize; 2]| {
        let float = LinearConfig::new(inputs, outputs)
            .with_bias(false)
            .init(&device);
        QuantizedLinear::from(float)
            .with_precision(precision)
            .into_frozen()
    };
    let (layers, mut inputs): (Vec<FrozenLinear>, _) =
        (shapes.iter().map(frozen).collect(), HashMap::new());
    for line in stdin().lines() {
        let rows: usize = line?.parse()?;
        for &[len, _] in shapes {
            let normal =
                || Tensor::<2>::random([rows, len], Distribution::Normal(0.0, 1.0), &device);
            inputs.entry([rows, len]).or_insert_with(normal);
        }
        let start = Instant::now();
        for (layer, &[len, _]) in layers.iter().zip(shapes) {
            black_box(layer.forward(inputs[&[rows, len]].clone()));
        }
        println!("{}", start.elapsed().as_secs_f64());
    }
    Ok(())
}
