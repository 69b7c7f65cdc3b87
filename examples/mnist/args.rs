//! The command line.

use std::path::PathBuf;

use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamConfig, ModuleOptimizer, SgdConfig};
use burn_compress::{
    BackwardPrecision, CompressedOptimizerConfig, Compression, LinearPrecision, Method, Worker,
};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Parser, ValueEnum};

use crate::common::{Sampler, Shared, batch_size, positive};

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

    /// Stop once this many of the epochs are done, those of earlier runs included.
    #[arg(long, value_name = "EPOCHS")]
    pub stop_after: Option<usize>,

    /// Passes over the training set.
    #[arg(long, default_value_t = 10, value_parser = RangedU64ValueParser::<usize>::new().range(1..=100_000))]
    pub epochs: usize,

    /// The inner optimizer.
    #[arg(long, value_enum, default_value_t = Optimizer::Adam)]
    pub optimizer: Optimizer,

    /// The peak learning rate. [default: 0.002 for Adam, and 0.05 for SGD]
    #[arg(long, value_name = "RATE", value_parser = positive)]
    lr: Option<f64>,

    /// Samples per worker and step.
    #[arg(long, value_name = "SAMPLES", default_value_t = 32, value_parser = batch_size())]
    pub batch_size: usize,

    /// What is compressed: the gradients, or with outer the change over --local-steps.
    #[arg(long, default_value_t = Method::Gradients,
        value_parser = PossibleValuesParser::new(["gradients", "outer"]).try_map(|name| name.parse::<Method>()))]
    pub method: Method,

    /// The network. The conv one has float layers.
    #[arg(long, value_enum, default_value_t = Network::Mlp)]
    pub model: Network,

    /// What the linear layers multiply.
    #[arg(long, value_enum, default_value_t = Arithmetic::Float)]
    pub linear: Arithmetic,

    /// With integer layers, what their backward pass multiplies.
    #[arg(long, value_enum, default_value_t = Backward::Float)]
    pub backward: Backward,

    #[command(flatten)]
    pub shared: Shared,
}

impl Args {
    /// `None` for the sample.
    pub fn data_folder(&self) -> Option<PathBuf> {
        self.data
            .clone()
            .or_else(|| self.download.then(|| DOWNLOAD_FOLDER.into()))
    }

    pub fn config(&self, compression: Compression) -> CompressedOptimizerConfig {
        let config = self.shared.config(compression).with_method(self.method);
        match self.optimizer {
            Optimizer::SgdEarly => config.with_local_momentum(MOMENTUM),
            Optimizer::Adam | Optimizer::Sgd => config,
        }
    }

    pub fn peak_rate(&self) -> f64 {
        self.lr.unwrap_or(self.optimizer.peak_rate())
    }

    pub fn sampler<'a>(&'a self, worker: &'a Worker, samples: usize) -> Sampler<'a> {
        Sampler::new(&self.shared, worker, (samples, self.batch_size), true)
    }

    /// Whether the loop may leave each worker with its own weights. The report needs them equal.
    pub fn may_end_unflushed(&self) -> bool {
        self.method == Method::Outer && self.last_epoch() < self.epochs || self.shared.survives()
    }

    pub fn last_epoch(&self) -> usize {
        self.stop_after
            .map_or(self.epochs, |last| last.min(self.epochs))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Network {
    Mlp,
    Conv,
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
            Self::Int8 => Some(LinearPrecision::default()),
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

    fn peak_rate(self) -> f64 {
        match self {
            Self::Adam => 2e-3,
            Self::Sgd | Self::SgdEarly => 0.05,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Backward {
    Float,
    /// Only the gradients of the layers' inputs are in int8.
    Int8Input,
    Int8,
}

impl From<Backward> for BackwardPrecision {
    fn from(backward: Backward) -> Self {
        match backward {
            Backward::Float => Self::Float,
            Backward::Int8Input => Self::Int8InputGradient,
            Backward::Int8 => Self::Int8,
        }
    }
}
