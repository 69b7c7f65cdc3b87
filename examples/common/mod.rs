//! What the training examples share: their flags, their start on threads, under MPI or by a ticket, and reports.

mod args;
mod backend;
mod compare;
mod internet;
mod report;
mod sampler;

use std::process::ExitCode;

use anyhow::{Context, Result};
use burn::tensor::Device;
use burn_compress::{BoxError, Compression, Worker, run_mpi, run_threads};

pub use args::{Shared, batch_size, positive};
pub use report::{Outcome, Progress, Score};
pub use sampler::{Position, Sampler};

/// What one worker has for one run.
pub struct Job<'a, D> {
    pub worker: &'a Worker,
    /// The device has autodiff, and is seeded.
    pub device: &'a Device,
    pub data: &'a D,
    pub compression: Compression,
}

/// The outcome is `None` if a signal has stopped the run.
pub type Trained = Result<Option<Outcome>, BoxError>;

pub trait Example: Sync {
    type Data: Sync;

    fn shared(&self) -> &Shared;

    /// It is called once on each machine, before `load`.
    fn download(&self) -> Result<()> {
        Ok(())
    }

    fn load(&self) -> Result<Self::Data>;

    fn describe(&self, data: &Self::Data) -> String;

    /// What each worker runs.
    fn train(&self, job: &Job<Self::Data>) -> Trained;
}

pub fn run(example: &impl Example) -> ExitCode {
    burn_compress::keep_freed_memory();
    report::show_warnings();
    let launch = if example.shared().mpi {
        run_as_rank
    } else if example.shared().internet.is_on() {
        run_by_ticket
    } else {
        run_on_threads
    };
    match example
        .shared()
        .compressions()
        .and_then(|compressions| launch(example, &compressions))
    {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run_on_threads<E: Example>(example: &E, compressions: &[Compression]) -> Result<()> {
    let args = example.shared();
    // It fails under a launcher, which is better found before every process downloads.
    run_threads(1, |_| Ok(())).context("under a launcher, pass --mpi")?;
    let devices = args.device.devices()?;
    args.check_outputs()?;
    example.download()?;
    let data = example.load()?;

    let work = |worker| train_each(example, &worker, &devices, &data, compressions);
    let runs = run_threads(args.workers.unwrap_or(4), work)?.swap_remove(0);
    runs.map_or(Ok(()), |runs| report::conclude(args, &runs))
}

fn run_by_ticket<E: Example>(example: &E, compressions: &[Compression]) -> Result<()> {
    let args = example.shared();
    let devices = args.device.devices()?;
    args.check_outputs()?;
    example.download()?;
    let data = example.load()?;

    let work = |worker| train_each(example, &worker, &devices, &data, compressions);
    let workers = args.workers.unwrap_or(devices.len());
    // Each machine reports, since their users see no other's terminal.
    let runs = args
        .internet
        .run((workers, args.timeout()), work)?
        .swap_remove(0);
    runs.map_or(Ok(()), |runs| report::conclude(args, &runs))
}

fn run_as_rank<E: Example>(example: &E, compressions: &[Compression]) -> Result<()> {
    let args = example.shared();
    let runs = run_mpi(args.timeout(), |worker| {
        let is_first = worker.rank() == 0;
        let prepare = || {
            if is_first {
                args.check_outputs()?;
            }
            // Rank 0 goes first, so that on a shared disk the other machines find the files there.
            for is_turn in [is_first, !is_first && worker.local_rank() == 0] {
                if is_turn {
                    example.download()?;
                }
                worker.barrier()?;
            }
            anyhow::Ok((args.device.devices()?, example.load()?))
        };
        let (devices, data) = prepare().map_err(|error| format!("{error:#}"))?;
        let runs = train_each(example, &worker, &devices, &data, compressions)?;
        // The first worker may have been lost meanwhile.
        Ok(runs.filter(|_| worker.rank() == 0))
    })?;
    runs.map_or(Ok(()), |runs| report::conclude(args, &runs))
}

/// Returns `None` if a signal has stopped a run.
fn train_each<E: Example>(
    example: &E,
    worker: &Worker,
    devices: &[Device],
    data: &E::Data,
    compressions: &[Compression],
) -> Result<Option<Vec<(Compression, Outcome)>>, BoxError> {
    let (args, is_first) = (example.shared(), worker.rank() == 0 && !worker.is_joining());
    worker.set_timeout(args.timeout());
    let device = worker.pick_device(devices)?.autodiff();
    if is_first {
        println!("{}", example.describe(data));
    }
    let train = |&compression: &Compression| {
        if is_first {
            println!(
                "Workers: {}, on {}. Compression: {compression}.",
                worker.size(),
                args.device.name()
            );
        }
        device.seed(args.seed);
        let outcome = example.train(&Job {
            worker,
            device: &device,
            data,
            compression,
        })?;
        if outcome.is_none() && (worker.rank() == 0 || args.internet.is_on()) {
            let saved = args
                .checkpoint
                .as_ref()
                .map_or("", |_| " The last step is saved.");
            println!("Stopping on a signal.{saved}");
        }
        Ok(outcome.map(|outcome| (compression, outcome)))
    };
    compressions.iter().map(train).collect()
}
