//! Times a whole training step under each codec, as one rank of an MPI job. `link.sh` runs it over
//! a slow link.

mod pacing;
mod training;

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use burn::optim::AdamConfig;
use burn::tensor::{Device, Tensor};
use burn_compress::{
    BoxError, Checkpoints, CompressedOptimizerConfig, Compression, Worker, run_mpi,
};
use clap::{Parser, ValueEnum};
use training::models::{Mlp, Model, Transformer};

#[derive(Parser)]
struct Args {
    /// `local` for no exchange, or a compression, which may end in `_overlap`, `_two_level`, `_sharded`,
    /// `_delayed` or `_all_delayed`. With `iroh_` in front, it goes over iroh.
    #[arg(default_values = ["local", "none", "bf16", "default", "1bit", "topk", "none_delayed", "1bit_delayed"])]
    cases: Vec<String>,
    #[arg(long, default_value = "mlp")]
    model: ModelName,
    /// The transformer's layers.
    #[arg(long, default_value_t = 6)]
    layers: usize,
    #[arg(long, default_value = "sgd")]
    optimizer: training::Inner,
    /// The turns of each case.
    #[arg(long, default_value = "4")]
    rounds: NonZeroUsize,
    /// Time a broadcast, saves and loads under Adam, in place of the steps.
    #[arg(long)]
    checkpoint: bool,
    /// Give the ranks' peak memory in the first case under Adam, in place of any times.
    #[arg(long, conflicts_with = "checkpoint")]
    memory: bool,
    /// Give the time that the others compute beside a slow rank, under the outer method with or without pacing.
    #[arg(long, conflicts_with_all = ["checkpoint", "memory"])]
    pacing: Option<bool>,
    /// Cargo passes this.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum ModelName {
    Mlp,
    Transformer,
}

fn time_checkpoint<M: Model>(
    build: impl FnOnce(&Device) -> M,
    worker: Worker,
) -> Result<(), BoxError> {
    let (device, folder) = (Device::flex().autodiff(), tempfile::tempdir()?);
    let mut optimizer = CompressedOptimizerConfig::new(Compression::one_bit())
        .init(AdamConfig::new().init(), &worker)?;
    let start = || worker.barrier().map(|()| Instant::now());
    let report = |name: &str, start: Instant| {
        if worker.rank() == 0 {
            println!("s {name} {:.2}", start.elapsed().as_secs_f64());
        }
    };
    let (model, started) = (build(&device), start()?);
    let model = optimizer.broadcast(model)?;
    report("broadcast", started);

    let (inputs, labels) = M::batch(&device);
    let gradients = model.gradients(inputs, labels);
    let (model, started) = (optimizer.step(1e-3, model, gradients)?, start()?);
    optimizer.save_checkpoint(&folder, &model, &())?;
    report("save", started);

    let started = start()?;
    let (model, _) = optimizer.load_checkpoint::<_, ()>(&folder, model)?;
    report("load", started);

    // Each rank has a folder of its own, as on hosts with no shared disk.
    let mut parts = Checkpoints::new(folder.path().join("parts")).with_background(true);
    let started = start()?;
    parts.save(&mut optimizer, &model, &())?;
    worker.barrier()?;
    report("pause_for_parts", started);
    parts.wait(&optimizer)?;
    report("save_in_parts", started);

    let started = start()?;
    parts.load::<_, ()>(&mut optimizer, model)?;
    report("load_in_parts", started);
    Ok(())
}

/// Prints the highest peak of any rank so far, in MB.
fn report_peak(name: &str, worker: &Worker) -> Result<(), BoxError> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kibibytes: f32 = line
        .and_then(|line| line.trim().strip_suffix(" kB"))
        .ok_or("no peak")?
        .parse()?;
    let all = worker.gather(Tensor::<1>::from_floats([kibibytes], &Device::flex()))?;
    if worker.rank() == 0 {
        println!(
            "mb peak_{name} {:.0}",
            all.max().into_scalar::<f32>() * 1.024e-3
        );
    }
    Ok(())
}

fn weigh<M: Model>(
    case: &str,
    build: impl FnOnce(&Device) -> M,
    worker: Worker,
) -> Result<(), BoxError> {
    const STEPS: usize = 5;
    let (device, folder) = (Device::flex().autodiff(), tempfile::tempdir()?);
    let (mut model, mut adam) = (build(&device), AdamConfig::new().init());
    let gradients = |model: &M| {
        let (inputs, labels) = M::batch(&device);
        model.gradients(inputs, labels)
    };
    if case == "local" {
        for _ in 0..STEPS {
            let gradients = gradients(&model);
            model = adam.step(1e-4, model, gradients);
        }
        return report_peak("steps", &worker);
    }
    let mut optimizer = training::config_of(case)?.init(adam, &worker)?;
    model = optimizer.broadcast(model)?;
    for _ in 0..STEPS {
        let gradients = gradients(&model);
        model = optimizer.step(1e-4, model, gradients)?;
    }
    report_peak("steps", &worker)?;
    Checkpoints::new(folder.path().join("parts")).save(&mut optimizer, &model, &())?;
    report_peak("save_in_parts", &worker)?;
    optimizer.save_checkpoint(&folder, &model, &())?;
    report_peak("save", &worker)?;
    optimizer.flush(1e-4, model)?;
    report_peak("flush", &worker)
}

fn time<M: Model>(
    args: &Args,
    build: impl FnOnce(&Device) -> M,
    (worker, iroh): (Worker, Option<Worker>),
) -> Result<(), BoxError> {
    if let Some(is_paced) = args.pacing {
        let config = training::config_of(args.cases[0].trim_start_matches("iroh_"))?;
        return pacing::measure(config, is_paced, &iroh.unwrap_or(worker));
    }
    if args.memory {
        return weigh(&args.cases[0], build, worker);
    }
    if args.checkpoint {
        return time_checkpoint(build, worker);
    }
    training::measure(
        &args.cases,
        (args.optimizer, args.rounds.get()),
        build,
        (worker, iroh),
        &Device::flex(),
    )
}

fn main() -> Result<(), BoxError> {
    burn_compress::keep_freed_memory();
    let args = Args::parse();
    rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build_global()?;
    let run = |workers| match args.model {
        ModelName::Mlp => time(&args, |device| Mlp::new(1, device), workers),
        ModelName::Transformer => time(
            &args,
            |device| Transformer::new(args.layers, device),
            workers,
        ),
    };
    Ok(run_mpi(Duration::from_secs(120), |worker| {
        #[cfg(feature = "iroh")]
        if args.cases.iter().any(|case| case.starts_with("iroh_")) {
            return beside_iroh(&worker, |iroh| run((worker.clone(), Some(iroh))));
        }
        run((worker, None))
    })?)
}

/// Joins the same ranks by a ticket too, each at the address that `relay.py` has given it.
#[cfg(feature = "iroh")]
fn beside_iroh(
    worker: &Worker,
    work: impl Fn(Worker) -> Result<(), BoxError> + Sync,
) -> Result<(), BoxError> {
    use burn_compress::{Rendezvous, run_iroh};

    let first = if worker.rank() == 0 {
        std::process::id()
    } else {
        0
    };
    let [name] = worker.mean([first.into()], 1)?;
    let file = std::env::temp_dir().join(format!("link-ticket-{name}"));
    let addresses = std::env::var("ADDRESSES")?;
    let address = addresses
        .split(' ')
        .nth(worker.rank())
        .ok_or("no address")?
        .parse()?;
    while worker.rank() > 0 && !file.exists() {
        std::thread::sleep(Duration::from_millis(10));
    }
    let rendezvous = match worker.rank() {
        0 => Rendezvous::lead(worker.size()),
        _ => Rendezvous::join(),
    };
    let result = run_iroh(
        &rendezvous.with_ticket_file(&file).with_interface(address),
        work,
    );
    drop(std::fs::remove_file(file));
    Ok(result.map(drop)?)
}
