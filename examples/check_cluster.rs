//! Checks a cluster before a long job: what each host runs, the links between the hosts, and how long
//! a step would take under each codec.
//!
//! ```sh
//! cargo build --release --example check_cluster --features mpi
//! mpirun --host a,b target/release/examples/check_cluster --parameters 100 --compute-ms 400
//! ```

#[path = "common/backend.rs"]
mod backend;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use burn::module::Param;
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_compress::mpi::{self, Threading};
use burn_compress::{
    BoxError, BulkChannel, Communicator, CompressedOptimizerConfig, Compression, MpiCommunicator,
    Worker,
};
use bytes::Bytes;
use clap::Parser;
use serde::{Deserialize, Serialize};

use crate::backend::Backend;

/// The made-up model is matrices of this width, with about a million values each.
const WIDTH: usize = 1024;
const TIMED_STEPS: usize = 5;
/// A transfer that takes this long, and several delays, shows the rate.
const TELLING_SECONDS: f64 = 0.1;

#[derive(Parser)]
struct Args {
    /// The size of your model, in millions.
    #[arg(long, value_name = "MILLIONS", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    parameters: u32,
    /// How long your step takes on one worker.
    #[arg(long, value_name = "MS", default_value_t = 0)]
    compute_ms: u32,
    /// Also time real exchanges under these codecs.
    #[arg(long, value_name = "CODEC", num_args = 1..)]
    measure: Vec<Compression>,
    /// The backend. All but flex need the Cargo feature of the same name.
    #[arg(long, value_enum, default_value_t = Backend::Flex)]
    device: Backend,
    /// How long a rank waits for the others.
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = clap::value_parser!(u64).range(1..))]
    timeout: u64,
}

#[derive(Clone, Serialize, Deserialize)]
struct Card {
    name: String,
    host: usize,
    versions: String,
    devices: usize,
}

struct Network {
    communicator: MpiCommunicator,
    channel: Box<dyn BulkChannel>,
    timeout: Duration,
}

impl Network {
    fn gather<T: Serialize + serde::de::DeserializeOwned>(
        &mut self,
        own: &T,
    ) -> Result<Vec<T>, BoxError> {
        let (own, size) = (serde_json::to_vec(own)?, self.communicator.size());
        let mut all = vec![Vec::new(); size];
        (self.communicator).exchange(&vec![own.as_slice(); size], &mut all, self.timeout)?;
        all[self.communicator.rank()] = own;
        Ok(all
            .iter()
            .map(|one| serde_json::from_slice(one))
            .collect::<Result<_, _>>()?)
    }

    /// The seconds in which the two ranks send each other so many bytes, while all others wait.
    fn time(&mut self, pair: [usize; 2], bytes: usize) -> Result<f64, BoxError> {
        const SERIES: u32 = 4;
        let (rank, size) = (self.communicator.rank(), self.communicator.size());
        let mut outgoing = vec![None; size];
        if let Some(place) = pair.iter().position(|&one| one == rank) {
            outgoing[pair[1 - place]] = Some(Bytes::from(vec![0; bytes]));
        }
        let mut start = Instant::now();
        // The first brings the two into step, and uses up the burst that an idle link has saved.
        for exchange in 0..=SERIES {
            self.channel.send_to_some(outgoing.clone())?;
            self.channel.receive(self.timeout)?;
            if exchange == 0 {
                start = Instant::now();
            }
        }
        let all = self.gather(&(start.elapsed() / SERIES).as_secs_f64())?;
        Ok((all[pair[0]] + all[pair[1]]) / 2.0)
    }

    /// The delay one way in seconds, and the bytes per second each way.
    fn probe(&mut self, pair: [usize; 2]) -> Result<(f64, f64), BoxError> {
        let (delay, mut bytes) = (self.time(pair, 0)?, 1 << 16);
        loop {
            let time = self.time(pair, bytes)?;
            if time > TELLING_SECONDS + 3.0 * delay || bytes >= 1 << 26 {
                return Ok((delay, bytes as f64 / (time - delay)));
            }
            bytes *= 4;
        }
    }

    /// Returns whether all ranks have the same versions.
    fn report(&mut self, devices: usize) -> Result<bool, BoxError> {
        let library = mpi::environment::library_version()?;
        let library = library.split([',', '\n']).next().unwrap_or_default();
        let library = Vec::from_iter(library.split_whitespace()).join(" ");
        let cards = self.gather(&Card {
            name: mpi::environment::processor_name()?,
            host: self.communicator.host(),
            versions: format!("burn-compress {}, {library}", env!("CARGO_PKG_VERSION")),
            devices,
        })?;
        let is_first = self.communicator.rank() == 0;
        let ranks_with = |rank: usize| {
            (0..cards.len())
                .filter(|&other| cards[other].host == cards[rank].host)
                .collect::<Vec<_>>()
        };
        let firsts: Vec<usize> = (0..cards.len())
            .filter(|&rank| ranks_with(rank)[0] == rank)
            .collect();
        for &rank in firsts.iter().filter(|_| is_first) {
            let Card {
                name,
                versions,
                devices,
                ..
            } = &cards[rank];
            println!(
                "{name}: ranks {:?}, devices {devices}, {versions}",
                ranks_with(rank)
            );
        }
        // In a ring, a host with a bad link shows twice.
        let ring = firsts.iter().zip(firsts.iter().cycle().skip(1));
        for (&from, &to) in ring.take(if firsts.len() > 2 {
            firsts.len()
        } else {
            firsts.len() - 1
        }) {
            let (delay, rate) = self.probe([from, to])?;
            if is_first {
                let (from, to) = (&cards[from].name, &cards[to].name);
                println!(
                    "{from} to {to}: {:.1} Mbit/s, delay {:.2} ms",
                    rate * 8e-6,
                    delay * 1e3
                );
            }
        }
        Ok(cards.iter().all(|card| card.versions == cards[0].versions))
    }
}

/// The median milliseconds of an exchange.
fn measure(
    compression: Compression,
    model: &Vec<Param<Tensor<2>>>,
    worker: &Worker,
) -> Result<f64, BoxError> {
    let mut optim =
        CompressedOptimizerConfig::new(compression).init(SgdConfig::new().init(), worker)?;
    let device = model[0].device().without_autodiff();
    let values = Tensor::<2>::random([WIDTH; 2], Distribution::Normal(0.0, 1.0), &device);
    let mut times = Vec::new();
    for _ in 0..=TIMED_STEPS {
        let mut gradients = GradientsParams::new();
        for param in model {
            gradients.register(param.id, -values.clone());
        }
        worker.barrier()?;
        let start = Instant::now();
        optim.reduce(model, gradients)?;
        device.sync()?;
        times.push(worker.mean([start.elapsed().as_secs_f64() * 1e3], 1)?[0]);
    }
    // The first makes the residuals.
    times[1..].sort_by(f64::total_cmp);
    Ok(times[1 + TIMED_STEPS / 2])
}

fn forecast(args: &Args, devices: &[Device], worker: &Worker) -> Result<(), BoxError> {
    let device = worker.pick_device(devices)?.autodiff();
    let zeros = Tensor::<2>::zeros([WIDTH; 2], &device);
    let matrices = (args.parameters as usize * 1_000_000).div_ceil(WIDTH * WIDTH);
    let model: Vec<_> = (0..matrices)
        .map(|_| Param::from_tensor(zeros.clone()))
        .collect();
    let optim = CompressedOptimizerConfig::default().init(SgdConfig::new().init(), worker)?;
    let forecast = optim.forecast(&model)?;
    let say = |line: String| (worker.rank() == 0).then(|| println!("{line}"));
    let compute = f64::from(args.compute_ms);
    say(format!(
        "\n{} million values on {}. {forecast}\n",
        args.parameters,
        args.device.name()
    ));
    for codec in &forecast.codecs {
        let step = compute + codec.time().as_secs_f64() * 1e3;
        say(format!(
            "forecast step {:<14} {step:>10.1} ms",
            codec.compression
        ));
    }
    for &compression in &args.measure {
        let step = compute + measure(compression, &model, worker)?;
        say(format!("measured step {compression:<14} {step:>10.1} ms"));
    }
    Ok(())
}

fn check(args: &Args, world: &impl mpi::traits::Communicator) -> Result<(), BoxError> {
    let (timeout, devices) = (Duration::from_secs(args.timeout), args.device.devices()?);
    let mut communicator = MpiCommunicator::new(world, timeout)?;
    let mut network = Network {
        channel: communicator
            .bulk_channel()
            .ok_or("MPI has no bulk channel")?,
        communicator,
        timeout,
    };
    if !network.report(devices.len())? {
        return Err("the ranks have different versions; install the same on every host".into());
    }
    Ok(network
        .communicator
        .run(|worker| forecast(args, &devices, &worker))?)
}

fn main() -> ExitCode {
    burn_compress::keep_freed_memory();
    let args = Args::parse();
    let (universe, _) =
        mpi::initialize_with_threading(Threading::Serialized).expect("MPI starts once");
    if let Err(error) = check(&args, &universe.world()) {
        eprintln!("error: {error}");
        // Ending MPI would wait for a rank that is lost.
        std::mem::forget(universe);
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
