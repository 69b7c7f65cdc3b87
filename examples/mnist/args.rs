//! The command line.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamConfig, ModuleOptimizer, SgdConfig};
use burn::tensor::Device;
use burn_compress::{CompressedOptimizerConfig, Compression, LinearPrecision};
use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};

use crate::download;

const MOMENTUM: f64 = 0.9;
const DOWNLOAD_FOLDER: &str = "data/mnist";

/// Trains an MNIST classifier on several workers that exchange compressed gradients.
#[derive(Debug, Parser)]
pub struct Args {
    /// A folder with the four IDX files, gzipped or not. Without it, a small sample is used.
    #[arg(long, value_name = "DIR")]
    pub data: Option<PathBuf>,

    /// Fetch and verify the full data set, into --data or else into data/mnist.
    #[arg(long)]
    pub download: bool,

    /// Download from this base URL, in place of the public mirrors.
    #[arg(long, value_name = "URL", requires = "download")]
    pub mirror: Option<String>,

    /// Worker threads.
    #[arg(long, default_value_t = 4, value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    pub workers: usize,

    /// Run as one rank under mpirun, in place of threads. Needs the Cargo feature `mpi`.
    #[arg(long, conflicts_with = "workers")]
    pub mpi: bool,

    /// How long a worker waits for the others before it ends the job.
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u64).range(1..))]
    pub timeout: u64,

    /// Save into this folder after each epoch, and resume from it if it has a checkpoint.
    #[arg(long, value_name = "DIR")]
    pub checkpoint: Option<PathBuf>,

    /// Stop once this many of the epochs are done, those of earlier runs included.
    #[arg(long, value_name = "EPOCHS")]
    pub stop_after: Option<usize>,

    /// Exchange each step's gradients during the next step.
    #[arg(long)]
    pub delay: bool,

    /// Passes over the training set.
    #[arg(long, default_value_t = 10, value_parser = RangedU64ValueParser::<usize>::new().range(1..=100_000))]
    pub epochs: usize,

    /// Fixes the initial weights and the order of the samples.
    #[arg(long, default_value_t = 1)]
    pub seed: u64,

    /// The backend. All but flex need the Cargo feature of the same name.
    #[arg(long, value_enum, default_value_t = Backend::Flex)]
    pub device: Backend,

    /// none, bf16, 1bit, 2bit, 4bit, 8bit or topk.
    #[arg(long, default_value_t = Compression::one_bit())]
    pub compression: Compression,

    /// The share of values that topk sends, in (0, 1]. [default: 0.01]
    #[arg(long, allow_negative_numbers = true)]
    pub density: Option<f64>,

    /// How many times more values topk keeps of the sums. [default: 4]
    #[arg(long, value_name = "TIMES")]
    pub gather_quota: Option<usize>,

    /// Steps over which topk's density falls from up to a quarter.
    #[arg(long, value_name = "STEPS", default_value_t = 0)]
    pub density_warmup: u64,

    /// The inner optimizer.
    #[arg(long, value_enum, default_value_t = Optimizer::Adam)]
    pub optimizer: Optimizer,

    /// What the linear layers multiply.
    #[arg(long, value_enum, default_value_t = Arithmetic::Float)]
    pub linear: Arithmetic,

    /// Also write the results to this file.
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
}

impl Args {
    /// Parses the command line, and folds --density into the compression.
    pub fn read() -> Result<Self> {
        let mut args = Self::parse();
        if let Some(density) = args.density {
            ensure!(
                args.compression.to_string().starts_with("topk"),
                "--density needs --compression topk"
            );
            args.compression = Compression::top_k(density)?;
        }
        Ok(args)
    }

    /// `None` for the sample.
    pub fn data_folder(&self) -> Option<PathBuf> {
        self.data
            .clone()
            .or_else(|| self.download.then(|| DOWNLOAD_FOLDER.into()))
    }

    /// Fills the data folder, if --download says so.
    pub fn download(&self) -> Result<()> {
        match self.data_folder().filter(|_| self.download) {
            Some(folder) => download::fetch_all(&folder, self.mirror.as_deref()),
            None => Ok(()),
        }
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout)
    }

    pub fn last_epoch(&self) -> usize {
        self.stop_after
            .map_or(self.epochs, |last| last.min(self.epochs))
    }

    /// Applies the optional settings.
    pub fn tune(&self, mut config: CompressedOptimizerConfig) -> CompressedOptimizerConfig {
        if let Some(quota) = self.gather_quota {
            config = config.with_gather_quota(quota);
        }
        if self.optimizer == Optimizer::SgdEarly {
            config = config.with_local_momentum(MOMENTUM);
        }
        config
            .with_density_warmup(self.density_warmup)
            .with_delay(self.delay)
    }

    /// A mistyped path should fail now, not after the training.
    pub fn check_json_path(&self) -> Result<()> {
        let Some(path) = &self.json else {
            return Ok(());
        };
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
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Arithmetic {
    Float,
    Int8,
    Int16,
}

impl Arithmetic {
    /// `None` for Burn's own `Linear`.
    pub fn precision(self) -> Option<LinearPrecision> {
        match self {
            Self::Float => None,
            Self::Int8 => Some(LinearPrecision::Int8),
            Self::Int16 => Some(LinearPrecision::Int16),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Optimizer {
    Adam,
    /// SGD with momentum on the mean gradient.
    Sgd,
    /// SGD with momentum on each worker, before compression.
    SgdEarly,
}

impl Optimizer {
    pub fn init(self) -> ModuleOptimizer {
        let momentum = MomentumConfig::new()
            .with_momentum(MOMENTUM)
            .with_dampening(0.0);
        match self {
            Self::Adam => AdamConfig::new().init(),
            Self::Sgd => SgdConfig::new().with_momentum(Some(momentum)).init(),
            Self::SgdEarly => SgdConfig::new().init(),
        }
    }

    pub fn peak_rate(self) -> f64 {
        match self {
            Self::Adam => 2e-3,
            Self::Sgd | Self::SgdEarly => 0.05,
        }
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Backend {
    Flex,
    Ndarray,
    Wgpu,
    Cuda,
}

impl Backend {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// The devices for the workers to share out.
    pub fn devices(self) -> Result<Vec<Device>> {
        #[allow(unreachable_patterns, reason = "reachable unless every feature is on")]
        let devices: Option<Vec<Device>> = match self {
            #[cfg(feature = "flex")]
            Self::Flex => Some(vec![Device::flex()]),
            #[cfg(feature = "ndarray")]
            #[allow(deprecated)]
            Self::Ndarray => Some(vec![Device::ndarray()]),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => Some(wgpu_devices()),
            #[cfg(feature = "cuda")]
            Self::Cuda => Some(Device::enumerate(burn::tensor::DeviceType::Cuda).into_vec()),
            _ => None,
        };
        let name = self.name();
        match devices {
            None => bail!("--device {name} needs a build with `--features {name}`"),
            Some(devices) if devices.is_empty() => bail!("no {name} device was found"),
            Some(devices) => Ok(devices),
        }
    }
}

/// The discrete GPUs, or else the best adapter. Unlike adapters would round differently.
#[cfg(feature = "wgpu")]
fn wgpu_devices() -> Vec<Device> {
    use burn::tensor::{DeviceKind, DeviceType};

    let all = Device::enumerate(DeviceType::Wgpu);
    let discrete = (0..).map(|index| Device::wgpu(DeviceKind::DiscreteGpu(index)));
    let discrete: Vec<_> = discrete.take_while(|device| all.contains(device)).collect();
    match discrete.is_empty() && !all.is_empty() {
        true => vec![Device::wgpu(DeviceKind::DefaultDevice)],
        false => discrete,
    }
}
