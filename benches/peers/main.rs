//! Our side of `linear.py`, which starts this program and lets it take turns with the peers.
//!
//! Reads a layer and its input from a folder of raw f32 files, and writes the output there. Then
//! each line of standard input has a number of calls, a number of rows and the bits of their floats. It is
//! answered with the calls' seconds.

use std::fs;
use std::hint::black_box;
use std::io::stdin;
use std::path::PathBuf;
use std::time::Instant;

use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;
use burn::tensor::DType;
use burn_compress::QuantizedLinear;
use clap::Parser;

#[derive(Parser)]
struct Args {
    folder: PathBuf,
    rows: usize,
    threads: usize,
}

fn main() -> anyhow::Result<()> {
    burn_compress::keep_freed_memory();
    let (args, device) = (Args::parse(), Device::flex());
    rayon::ThreadPoolBuilder::new()
        .num_threads(args.threads)
        .build_global()?;
    let read = |name: &str| -> anyhow::Result<Tensor<1>> {
        let values: Vec<f32> = bytemuck::pod_collect_to_vec(&fs::read(args.folder.join(name))?);
        Ok(Tensor::from_floats(values.as_slice(), &device))
    };
    let (input, bias) = (read("input")?, read("bias")?);
    let d_input = input.dims()[0] / args.rows;
    let input = input.reshape([args.rows, d_input]);
    let layer = QuantizedLinear::from(Linear {
        weight: Param::from_tensor(read("weight")?.reshape([d_input, bias.dims()[0]])),
        bias: Some(Param::from_tensor(bias)),
    });
    let output = layer.forward(input.clone()).into_data();
    fs::write(args.folder.join("output"), output.as_bytes())?;

    for line in stdin().lines() {
        let (calls, rows, bits): (usize, usize, u32) = serde_json::from_str(&line?)?;
        let input =
            input
                .clone()
                .narrow(0, 0, rows)
                .cast(if bits == 16 { DType::F16 } else { DType::F32 });
        let time_a_call = |_| {
            let start = Instant::now();
            black_box(layer.forward(input.clone()));
            start.elapsed().as_secs_f64()
        };
        let seconds: Vec<f64> = (0..calls).map(time_a_call).collect();
        println!("{}", serde_json::to_string(&seconds)?);
    }
    Ok(())
}
