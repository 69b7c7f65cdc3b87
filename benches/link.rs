//! Times a whole training step under each codec, as one rank of an MPI job. `link.sh` runs it over
//! a slow link.

mod training;

use std::num::NonZeroUsize;
use std::time::Duration;

use burn::tensor::Device;
use burn_compress::{BoxError, run_mpi};
use clap::Parser;

#[derive(Parser)]
struct Args {
    /// `local` for no exchange, or a compression, which may end in `_delayed`.
    #[arg(default_values = ["local", "none", "bf16", "4bit", "1bit", "topk", "none_delayed", "1bit_delayed"])]
    cases: Vec<String>,
    /// The turns of each case.
    #[arg(long, default_value = "4")]
    rounds: NonZeroUsize,
    /// Cargo passes this.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

fn main() -> Result<(), BoxError> {
    let args = Args::parse();
    rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build_global()?;
    Ok(run_mpi(Duration::from_secs(120), |worker| {
        training::measure(&args.cases, (args.rounds.get(), 1), worker, &Device::flex())
    })?)
}
