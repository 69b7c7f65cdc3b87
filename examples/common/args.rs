//! The flags that every example has.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::Tensor;
use burn_compress::{
    Checkpoints, CompressedOptimizer, CompressedOptimizerConfig, Compression, TrainingLoop,
    TrainingRun, Worker,
};
use clap::builder::RangedU64ValueParser;

use super::Position;
use super::backend::Backend;
use super::internet::Internet;

const COMPARED: [&str; 8] = [
    "none", "bf16", "default", "scaled3", "signs", "1bit", "lowrank", "topk",
];

#[derive(Debug, clap::Args)]
pub struct Shared {
    /// Worker threads. [default: 4, or with --lead and --join one for each device]
    #[arg(long, value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    pub workers: Option<usize>,

    /// Run as one rank under mpirun, in place of threads. Needs the Cargo feature `mpi`.
    #[arg(long, conflicts_with_all = ["workers", "role"])]
    pub mpi: bool,

    #[command(flatten)]
    pub internet: Internet,

    /// How long a worker waits for the others before it ends the job.
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u64).range(1..))]
    pub timeout: u64,

    /// Fixes the initial weights and the order of the samples.
    #[arg(long, default_value_t = 1)]
    pub seed: u64,

    /// The backend. All but flex need the Cargo feature of the same name.
    #[arg(long, value_enum, default_value_t = Backend::Flex)]
    pub device: Backend,

    /// default, scaled2, scaled3, signs, none, bf16, 1bit, 2bit, 4bit, 8bit, lowrank:RANK, topk, sparse:DENSITY or auto.
    #[arg(long, default_value = "default")]
    compression: String,

    /// Each worker steps only its share of the model. The default compression is then scaled3.
    #[arg(long)]
    sharded: bool,

    /// With the methods updates and outer: steps between two exchanges.
    #[arg(long, value_name = "STEPS", default_value_t = 1)]
    pub local_steps: u64,

    /// With the method outer: steps that an exchange has. [default: a 25th of --local-steps]
    #[arg(long, value_name = "STEPS")]
    overlap_steps: Option<u64>,

    /// First print what each codec would add to a step on this link.
    #[arg(long)]
    forecast: bool,

    /// The share of values that topk sends, in (0, 1]. [default: 0.01]
    #[arg(long, allow_negative_numbers = true)]
    density: Option<f64>,

    /// How many times more values topk keeps of the sums. [default: 4]
    #[arg(long, value_name = "TIMES")]
    gather_quota: Option<usize>,

    /// Steps over which topk's density falls from up to a quarter.
    #[arg(long, value_name = "STEPS", default_value_t = 0)]
    density_warmup: u64,

    /// Tensors with fewer values go uncompressed. [default: 1024, or 0 with the method outer]
    #[arg(long, value_name = "VALUES")]
    dense_below: Option<usize>,

    /// Values that share two bounds or one top-K selection.
    #[arg(long, value_name = "VALUES", default_value_t = 512)]
    block_size: usize,

    /// Exchange each step's gradients during the next step.
    #[arg(long)]
    pub delay: bool,

    /// With --delay, agree on each step in the background too.
    #[arg(long, requires = "delay")]
    delayed_agreement: bool,

    /// Send each group of gradients during the backward pass.
    #[arg(long, conflicts_with = "delay")]
    overlap: bool,

    /// Add up each host's gradients exactly, and compress only what goes between hosts.
    #[arg(long)]
    two_level: bool,

    /// Go on when a worker is lost. With --checkpoint, also save when the job breaks or gets
    /// SIGTERM or SIGUSR1, and resume without the disks that are gone. It is always on over the internet.
    #[arg(long)]
    survive: bool,

    /// Each worker saves its own part in the background, and this many checkpoints stay.
    /// [default with --survive: 2]
    #[arg(long, value_name = "COUNT", requires = "checkpoint", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    pub keep: Option<usize>,

    /// Save into this folder at each evaluation, and resume from it if it has a checkpoint.
    #[arg(long, value_name = "DIR")]
    pub checkpoint: Option<PathBuf>,

    /// Train with each codec in turn, print a table, and draw loss against bytes into this file.
    #[arg(long, value_name = "SVG", num_args = 0..=1, default_missing_value = "compare.svg",
        conflicts_with_all = ["compression", "checkpoint", "sharded"])]
    pub compare: Option<PathBuf>,

    /// Also write the results to this file.
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
}

pub fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text
        .parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number > 0.0);
    number.ok_or("it is not a positive number")
}

pub fn batch_size() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=4096)
}

impl Shared {
    /// One for each run, with --density folded in.
    pub fn compressions(&self) -> Result<Vec<Compression>> {
        let mut compressions = match self.compare {
            Some(_) => COMPARED
                .iter()
                .map(|name| name.parse())
                .collect::<Result<_, _>>()?,
            None if self.sharded && self.compression.trim().eq_ignore_ascii_case("default") => {
                vec![Compression::scaled(3)?]
            }
            None => vec![self.compression.parse()?],
        };
        if let Some(density) = self.density {
            let top_k = compressions
                .last_mut()
                .filter(|last| last.to_string().starts_with("topk"));
            *top_k.context("--density needs --compression topk")? = Compression::top_k(density)?;
        }
        Ok(compressions)
    }

    pub fn config(&self, compression: Compression) -> CompressedOptimizerConfig {
        let mut config = CompressedOptimizerConfig::new(compression)
            .with_local_steps(self.local_steps)
            .with_overlap_steps(self.overlap_steps.unwrap_or(0))
            .with_density_warmup(self.density_warmup)
            .with_block_size(self.block_size)
            .with_sharding(self.sharded)
            .with_two_level(self.two_level)
            .with_delay(self.delay)
            .with_delayed_agreement(self.delayed_agreement);
        if let Some(quota) = self.gather_quota {
            config = config.with_gather_quota(quota);
        }
        if let Some(values) = self.dense_below {
            config = config.with_dense_below(values);
        }
        config
    }

    pub fn survives(&self) -> bool {
        self.survive || self.internet.is_on()
    }

    /// Whether each worker saves its own part of a checkpoint.
    pub fn has_parts(&self) -> bool {
        self.survives() || self.keep.is_some()
    }

    pub fn training_loop(&self) -> TrainingLoop {
        let training = TrainingLoop::new().with_fault_tolerance(self.survives());
        match &self.checkpoint {
            None => training,
            Some(folder) if !self.has_parts() => training.with_checkpoints(folder),
            Some(folder) => training.with_checkpoint_parts(
                Checkpoints::new(folder)
                    .with_keep(self.keep.unwrap_or(2))
                    .with_background(self.keep.is_some())
                    .with_lost_parts(self.survives()),
            ),
        }
    }

    /// The gradients of a loss that is the mean over so many samples.
    pub fn backward(
        &self,
        run: &mut TrainingRun<impl Module, Position>,
        loss: Tensor<1>,
        samples: usize,
    ) -> burn_compress::Result<GradientsParams> {
        let (optim, model) = run.optim_and_model();
        match self.overlap {
            true => optim.backward_onto(GradientsParams::new(), loss, model, Some(samples)),
            false => Ok(GradientsParams::from_grads(loss.backward(), model)),
        }
    }

    /// Every worker calls it.
    pub fn show_forecast(
        &self,
        worker: &Worker,
        optim: &CompressedOptimizer,
        model: &impl Module,
    ) -> burn_compress::Result<()> {
        if self.forecast {
            let forecast = optim.forecast(model)?;
            if worker.rank() == 0 {
                println!("{forecast}\n");
            }
        }
        Ok(())
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout)
    }

    /// A mistyped path should fail now, not after the training.
    pub fn check_outputs(&self) -> Result<()> {
        for path in self.json.iter().chain(&self.compare) {
            let folder = path.parent().filter(|folder| *folder != Path::new(""));
            ensure!(
                folder.is_none_or(Path::is_dir),
                "cannot write {}: its folder does not exist",
                path.display()
            );
            ensure!(
                !path.is_dir(),
                "cannot write {}: it is a folder",
                path.display()
            );
        }
        Ok(())
    }
}
