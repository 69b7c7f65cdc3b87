//! Trains a convolutional digit classifier through Burn's `SupervisedTraining`, on several workers.
//!
//! ```sh
//! cargo run --release --example learner --features train
//! cargo build --release --example learner --features train,mpi
//! mpirun -np 2 target/release/examples/learner --mpi
//! ```
//!
//! `train` is an ordinary Burn program but for the three numbered lines. Add the feature `tui`
//! for Burn's dashboard.

#[allow(dead_code, reason = "shared with the mnist example")]
#[path = "mnist/data.rs"]
mod data;
#[path = "mnist/idx.rs"]
mod idx;
#[path = "common/internet.rs"]
mod internet;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use burn::config::Config;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::optim::AdamConfig;
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn::train::metric::store::{Aggregate, Direction, Split};
use burn::train::metric::{AccuracyMetric, LossMetric};
use burn::train::{
    ClassificationOutput, InferenceStep, MetricEarlyStoppingStrategy, StoppingCondition,
    SupervisedTraining, TrainOutput, TrainStep,
};
use burn_compress::{
    BoxError, Checkpoints, CompressedLearner, CompressedOptimizerConfig, Compression,
    DistributedLoaderBuilder, Worker, run_mpi, run_threads,
};
use clap::Parser;

use crate::data::{Batch, CLASSES, Digits, Mnist};

/// Trains a convolutional net on MNIST through Burn's SupervisedTraining.
#[derive(Parser)]
struct Args {
    /// A folder with the four IDX files. Without it, a small sample is used.
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// The optimizer's settings, as JSON. Without it, gradients go as signs.
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// For logs and checkpoints. A run that is there is resumed.
    #[arg(long, value_name = "DIR", default_value = "data/learner")]
    artifacts: PathBuf,
    /// Passes over the training set, unless it stops early.
    #[arg(long, default_value_t = 4)]
    epochs: usize,
    /// Digits in each worker's batch.
    #[arg(long, default_value = "32")]
    batch_size: NonZeroUsize,
    /// Worker threads. [default: 2, or 1 with --lead and --join]
    #[arg(long)]
    workers: Option<usize>,
    /// Run as one rank under mpirun. Needs the Cargo feature `mpi`.
    #[arg(long, conflicts_with_all = ["workers", "role"])]
    mpi: bool,
    #[command(flatten)]
    internet: internet::Internet,
    /// Add up each host's gradients exactly, and compress only what goes between hosts.
    #[arg(long)]
    two_level: bool,
    /// Go on when a worker is lost, and save when the job breaks or gets SIGTERM or SIGUSR1.
    #[arg(long)]
    survive: bool,
}

#[derive(Module, Debug)]
struct ConvNet {
    blocks: Vec<(Conv2d, BatchNorm)>,
    output: Linear,
}

impl ConvNet {
    fn new(device: &Device) -> Self {
        let block = |channels: [usize; 2]| {
            let conv = Conv2dConfig::new(channels, [3, 3])
                .with_stride([2, 2])
                .with_bias(false);
            (
                conv.init(device),
                BatchNormConfig::new(channels[1]).init(device),
            )
        };
        // The sides shrink from 28 to 13 and 6.
        Self {
            blocks: vec![block([1, 16]), block([16, 32])],
            output: LinearConfig::new(32 * 6 * 6, CLASSES).init(device),
        }
    }

    fn classify(&self, Batch { images, labels }: Batch) -> ClassificationOutput {
        let mut features = images.reshape([-1, 1, 28, 28]);
        for (conv, norm) in &self.blocks {
            features = relu(norm.forward(conv.forward(features)));
        }
        let logits = self.output.forward(features.flatten::<2>(1, 3));
        let loss = CrossEntropyLossConfig::new().init(&logits.device());
        ClassificationOutput::new(loss.forward(logits.clone(), labels.clone()), logits, labels)
    }
}

impl TrainStep for ConvNet {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> TrainOutput<ClassificationOutput> {
        let output = self.classify(batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for ConvNet {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> ClassificationOutput {
        self.classify(batch)
    }
}

/// The items of the data set are indices into the digits.
struct ByIndex(Arc<Digits>);

impl Batcher<usize, Batch> for ByIndex {
    fn batch(&self, indices: Vec<usize>, device: &Device) -> Batch {
        self.0.batch(&indices, device)
    }
}

fn train(
    worker: Worker,
    args: &Args,
    config: &CompressedOptimizerConfig,
    digits: &[Arc<Digits>; 2],
) -> Result<(), BoxError> {
    let device = Device::flex().autodiff();
    device.seed(1);
    let [train, valid] = digits.clone().map(|digits| {
        let indices = InMemDataset::new((0..digits.len()).collect());
        // 1. In place of `DataLoaderBuilder`.
        DistributedLoaderBuilder::new(ByIndex(digits))
            .batch_size(args.batch_size.get())
            .shuffle(1)
            .num_workers(1)
            .build(indices)
    });
    let patience = StoppingCondition::NoImprovementSince { n_epochs: 2 };
    let stopping = MetricEarlyStoppingStrategy::new(
        &LossMetric::new(),
        Aggregate::Mean,
        Direction::Lowest,
        Split::Valid,
        patience,
    );
    let training = |train, valid| {
        SupervisedTraining::new(&args.artifacts, train, valid)
            .metrics((AccuracyMetric::new(), LossMetric::new()))
            .early_stopping(stopping)
            .num_epochs(args.epochs)
            .summary()
    };

    // 2. Wrap the optimizer.
    let mut optim = config.init(AdamConfig::new().init(), &worker)?;
    if args.survive {
        optim.stop_on_signals()?;
    }
    // 3. In place of `training.launch(Learner::new(..))`.
    let learner = CompressedLearner::new(ConvNet::new(&device), optim, 2e-3);
    let folder = args.artifacts.join("resume");
    let learner = match args.survive {
        true => learner.with_checkpoint_parts(Checkpoints::new(folder).with_lost_parts(true)),
        false => learner.with_checkpoints(folder),
    };
    let result = learner
        .with_recovery(args.survive)
        .launch_on(train, valid, training)?;

    if worker.rank() == 0 {
        result.model.save_file(args.artifacts.join("model"))?;
    }
    Ok(())
}

fn main() -> anyhow::Result<()> {
    burn_compress::keep_freed_memory();
    let mut args = Args::parse();
    args.survive |= args.internet.is_on();
    let mut config = args
        .config
        .as_ref()
        .map(CompressedOptimizerConfig::load)
        .transpose()?
        .unwrap_or_else(|| CompressedOptimizerConfig::new(Compression::signs()));
    if args.two_level {
        config = config.with_two_level(true);
    }
    let Mnist {
        train: first, test, ..
    } = Mnist::load(args.data.clone())?;
    let digits = [first, test].map(Arc::new);
    let work = |worker| train(worker, &args, &config, &digits);
    let timeout = Duration::from_secs(600);
    if args.mpi {
        run_mpi(timeout, work)?
    } else if args.internet.is_on() {
        drop(
            args.internet
                .run((args.workers.unwrap_or(1), timeout), work)?,
        )
    } else {
        drop(run_threads(args.workers.unwrap_or(2), work)?)
    }
    Ok(())
}
