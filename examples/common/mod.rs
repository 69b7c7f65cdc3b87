//! What the training examples share: their flags, their start on threads or under MPI, and reports.

mod args;
mod backend;
mod compare;
mod keeper;
mod report;

use std::process::ExitCode;

use anyhow::{Context, Result};
use burn::tensor::Device;
use burn_compress::{BoxError, Compression, Worker, run_mpi, run_threads};

pub use args::{Shared, batch_size, positive};
pub use keeper::Keeper;
pub use report::{Outcome, Progress, Score};

pub trait Example: Sync {
    type Data: Sync;

    fn shared(&self) -> &Shared;

    /// Once on each machine, before `load`.
    fn download(&self) -> Result<()> {
        Ok(())
    }

    fn load(&self) -> Result<Self::Data>;

    fn describe(&self, data: &Self::Data) -> String;

    /// What each worker runs. `device` has autodiff.
    fn train(
        &self,
        worker: &Worker,
        device: &Device,
        data: &Self::Data,
        compression: Compression,
    ) -> burn_compress::Result<Outcome>;
}

pub fn run(example: &impl Example) -> ExitCode {
    burn_compress::keep_freed_memory();
    let launch = if example.shared().mpi {
        run_as_rank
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
    report::conclude(args, &run_threads(args.workers, work)?[0])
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
        Ok((worker.rank() == 0).then_some(runs))
    })?;
    runs.map_or(Ok(()), |runs| report::conclude(args, &runs))
}

fn train_each<E: Example>(
    example: &E,
    worker: &Worker,
    devices: &[Device],
    data: &E::Data,
    compressions: &[Compression],
) -> Result<Vec<(Compression, Outcome)>, BoxError> {
    let (args, is_first) = (example.shared(), worker.rank() == 0);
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
        Ok((
            compression,
            example.train(worker, &device, data, compression)?,
        ))
    };
    compressions.iter().map(train).collect()
}
