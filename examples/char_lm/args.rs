//! The command line.

use std::path::PathBuf;

use burn::module::ParamGroup;
use burn::optim::decay::WeightDecayConfig;
use burn::optim::{AdamWConfig, AdjustLrFn, ModuleOptimizer, MuonConfig, SgdConfig};
use burn_compress::{CompressedOptimizerConfig, Compression, Method};
use clap::Parser;
use clap::builder::RangedU64ValueParser;

use crate::common::{Shared, batch_size, positive};

const STEPS_PER_EVALUATION: usize = 100;
const WEIGHT_DECAY: f32 = 0.01;
/// The rate rises over this share of the steps, and then falls to zero.
const RISE: f64 = 0.1;
/// 1-bit Adam is dense for one step in this many.
const DENSE_DIVISOR: u64 = 6;
/// The codecs that take the settings of dense training under every method.
const UNTUNED: [&str; 4] = ["scaled", "signs", "lowrank", "sparse"];

/// Trains a small transformer to predict the next character, on workers that compress what they exchange.
///
/// Defaults are tuned only for the method updates, with a codec other than signs, lowrank and sparse.
#[derive(Debug, Parser)]
pub struct Args {
    /// The text to learn. Its last tenth is held out.
    #[arg(long, value_name = "FILE")]
    pub text: PathBuf,

    /// Predict words from a vocabulary of this size, with the embedding as the output layer.
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(2..))]
    pub words: Option<u16>,

    /// What is compressed: gradients, outer, updates or onebit-adam.
    #[arg(long, default_value_t = Method::Gradients)]
    pub method: Method,

    /// Step the transformer's matrices with Muon, and only the rest with AdamW.
    #[arg(long)]
    muon: bool,

    /// Windows per worker and step.
    #[arg(long, value_name = "WINDOWS", default_value_t = 8, value_parser = batch_size())]
    pub batch_size: usize,

    /// Adam's first beta. [default: 0.8, or tuned]
    #[arg(long, value_name = "MOMENTUM", value_parser = fraction)]
    inner_momentum: Option<f64>,

    /// Adam's second beta.
    #[arg(long, value_name = "BETA", default_value_t = 0.99, value_parser = fraction)]
    second_beta: f64,

    /// With updates or outer: Nesterov momentum on the mean update. [default: the method's, or tuned]
    #[arg(long, value_name = "MOMENTUM", value_parser = fraction)]
    outer_momentum: Option<f64>,

    /// With updates or outer: a factor on the mean update. [default: 1, or tuned]
    #[arg(long, value_name = "FACTOR", value_parser = positive)]
    outer_rate: Option<f64>,

    /// Steps before compression starts. [default: 0, or a sixth of --steps for onebit-adam]
    #[arg(long, value_name = "STEPS")]
    dense_warmup: Option<u64>,

    /// The share of the residuals that each exchange forgets.
    #[arg(long, value_name = "SHARE", default_value_t = 0.0)]
    residual_decay: f64,

    /// The peak learning rate. [default: 0.012, or tuned]
    #[arg(long, value_name = "RATE", value_parser = positive)]
    lr: Option<f64>,

    /// Optimizer steps.
    #[arg(long, default_value_t = 600, value_parser = RangedU64ValueParser::<usize>::new().range(1..=100_000_000))]
    pub steps: usize,

    /// Stop at the first evaluation once this many steps are done, those of earlier runs included.
    #[arg(long, value_name = "STEPS")]
    pub stop_after: Option<usize>,

    #[command(flatten)]
    pub shared: Shared,
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    let number = text
        .parse()
        .ok()
        .filter(|number| (0.0..1.0).contains(number));
    number.ok_or("it is not a number from 0 to below 1")
}

struct Tuning {
    peak_rate: f64,
    inner_momentum: f64,
    outer_momentum: Option<f64>,
    outer_rate: f64,
}

impl Args {
    /// The flags, or else the settings of dense training, or else those that `docs/optimizer.md`
    /// gives for updates.
    fn tuning(&self, compression: Compression) -> Tuning {
        let name = compression.to_string();
        let is_tuned = self.method == Method::Updates
            && !UNTUNED.iter().any(|untuned| name.starts_with(untuned));
        let (peak_rate, inner_momentum, outer_momentum, outer_rate) = match self.shared.local_steps
        {
            // The same momentum as the others have, but after the exchange.
            1 if is_tuned => (0.012, 0.0, Some(0.8), 0.2),
            _ if is_tuned => (0.009, 0.6, Some(0.4), 1.0),
            _ => (0.012, 0.8, None, 1.0),
        };
        Tuning {
            peak_rate: self.lr.unwrap_or(peak_rate),
            inner_momentum: self.inner_momentum.unwrap_or(inner_momentum),
            outer_momentum: self.outer_momentum.or(outer_momentum),
            outer_rate: self.outer_rate.unwrap_or(outer_rate),
        }
    }

    pub fn config(&self, compression: Compression) -> CompressedOptimizerConfig {
        let tuning = self.tuning(compression);
        let mut config = self
            .shared
            .config(compression)
            .with_method(self.method)
            .with_outer_rate(tuning.outer_rate)
            .with_residual_decay(self.residual_decay);
        if let Some(momentum) = tuning.outer_momentum {
            config = config.with_outer_momentum(momentum);
        }
        if self.method != Method::OneBitAdam {
            return config.with_dense_warmup(self.dense_warmup.unwrap_or(0));
        }
        let warmup = self
            .dense_warmup
            .unwrap_or((self.steps as u64).div_ceil(DENSE_DIVISOR));
        config
            .with_dense_warmup(warmup)
            .with_adam_betas([tuning.inner_momentum, self.second_beta])
    }

    pub fn optimizer(&self, compression: Compression) -> ModuleOptimizer {
        let adam = self.adam(compression);
        if !self.muon {
            return adam;
        }
        let muon = MuonConfig::new()
            .with_adjust_lr_fn(AdjustLrFn::MatchRmsAdamW)
            .with_weight_decay(Some(WeightDecayConfig::new(WEIGHT_DECAY)));
        let matrices = ParamGroup::from_regex(r"^blocks\..*\.weight$").expect("it is valid");
        adam.with_group(matrices, muon.build(), None)
    }

    /// AdamW, or what is left of it where the method keeps the moments.
    fn adam(&self, compression: Compression) -> ModuleOptimizer {
        if self.method == Method::OneBitAdam {
            return SgdConfig::new()
                .with_weight_decay(Some(WeightDecayConfig::new(WEIGHT_DECAY)))
                .init();
        }
        AdamWConfig::new()
            .with_beta_1(self.tuning(compression).inner_momentum as f32)
            .with_beta_2(self.second_beta as f32)
            .with_weight_decay(WEIGHT_DECAY)
            .init()
    }

    pub fn peak_rate(&self, compression: Compression) -> f64 {
        self.tuning(compression).peak_rate
    }

    /// Under updates it is whole rounds of local steps, since evaluating ends one.
    pub fn steps_per_evaluation(&self) -> usize {
        match self.method {
            Method::Updates => {
                STEPS_PER_EVALUATION.next_multiple_of((self.shared.local_steps as usize).max(1))
            }
            _ => STEPS_PER_EVALUATION,
        }
    }

    /// The share of the peak rate when this share of the steps is left.
    pub fn schedule(&self, left: f64) -> f64 {
        let done = 1.0 - left + 1.0 / self.steps as f64;
        (done / RISE).min(left / (1.0 - RISE)).min(1.0)
    }
}
