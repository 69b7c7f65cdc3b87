use burn::optim::ModuleOptimizer;

use crate::comm::Description;
use crate::layout::{Columns, Precision};
use crate::reduce::Sizes;
use crate::{CompressedOptimizer, Compression, Error, Result, ValueFormat, Worker};

const MAX_BLOCK_SIZE: usize = 1 << 16;
const MAX_BUCKET_SIZE: usize = 1 << 28;

/// Settings for a [`CompressedOptimizer`]. They must be the same on every rank.
///
/// Only the [`Compression`] needs choosing. Sizes count values, not bytes.
#[derive(Clone, Debug)]
pub struct CompressedOptimizerConfig {
    pub(super) compression: Compression,
    pub(super) sizes: Sizes,
    top_k_values: ValueFormat,
    gather_quota: usize,
    density_warmup: u64,
    pub(super) momentum: f64,
    pub(super) delay: bool,
    pub(super) max_skipped_steps: usize,
    pub(super) replica_check: bool,
}

impl CompressedOptimizerConfig {
    /// The default settings for `compression`.
    pub fn new(compression: Compression) -> Self {
        Self {
            compression,
            sizes: Sizes {
                block: 512,
                dense_below: 1024,
                bucket: 1 << 20,
            },
            top_k_values: ValueFormat::Bf16,
            gather_quota: 4,
            density_warmup: 0,
            momentum: 0.0,
            delay: false,
            max_skipped_steps: 10,
            replica_check: true,
        }
    }

    /// Tensors with fewer values than this go uncompressed. The default, 1,024, spares most
    /// biases and normalisation weights, which cost little to send.
    #[must_use]
    pub fn with_dense_below(mut self, dense_below: usize) -> Self {
        self.sizes.dense_below = dense_below;
        self
    }

    /// How many values share one pair of bounds or one top-K selection, from 1 to 65,536. The
    /// default is 512.
    ///
    /// Smaller blocks follow the gradient more closely and send more: the bounds add 12.5% to
    /// 1-bit codes at 512, and 50% at 128.
    #[must_use]
    pub fn with_block_size(mut self, block_size: usize) -> Self {
        self.sizes.block = block_size;
        self
    }

    /// Small tensors travel together in buckets of up to this many values, from 1 to 2^28. A large
    /// one goes in parts that give each rank as many to sum. The default is 2^20.
    ///
    /// It changes speed and memory, and on a GPU the last bits of sums.
    #[must_use]
    pub fn with_bucket_size(mut self, bucket_size: usize) -> Self {
        self.sizes.bucket = bucket_size;
        self
    }

    /// How top-K sends its values. The default is bf16.
    #[must_use]
    pub fn with_top_k_values(self, top_k_values: ValueFormat) -> Self {
        Self {
            top_k_values,
            ..self
        }
    }

    /// How many times more values top-K keeps of the sums than each rank sends, at least 1. The
    /// default is 4, and no more than the worker count is used.
    ///
    /// Ranks pick different values, so a sum has more than any one of them. A lower quota sends
    /// less and delays more.
    #[must_use]
    pub fn with_gather_quota(self, gather_quota: usize) -> Self {
        Self {
            gather_quota,
            ..self
        }
    }

    /// Starts top-K at a density of up to a quarter, and halves that down to the set one over
    /// this many steps. The default is 0.
    #[must_use]
    pub fn with_density_warmup(self, density_warmup: u64) -> Self {
        Self {
            density_warmup,
            ..self
        }
    }

    /// Applies SGD's momentum on each rank before compression, as Deep Gradient Compression
    /// does, but without its masking of what was sent. It is from 0, the default, to below 1.
    ///
    /// Wrap an SGD that has no momentum of its own. It then gets, and clips, the mean velocity.
    #[must_use]
    pub fn with_local_momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Exchanges each step's gradients while the next step computes, as CNTK's buffered mode
    /// does. Off by default.
    ///
    /// A step then applies the mean of the step before, and the first applies nothing. End with
    /// [`flush`](CompressedOptimizer::flush). Stale gradients act like extra momentum, so a rate
    /// at the edge of stability must come down.
    ///
    /// Any other collective waits for the exchange, so call [`Worker::mean`] just before a step
    /// and not just after one.
    #[must_use]
    pub fn with_delay(self, delay: bool) -> Self {
        Self { delay, ..self }
    }

    /// How many steps in a row may be skipped for NaN or infinite gradients. The next one is
    /// [`Error::Diverged`]. The default is 10.
    #[must_use]
    pub fn with_max_skipped_steps(self, max_skipped_steps: usize) -> Self {
        Self {
            max_skipped_steps,
            ..self
        }
    }

    /// Whether ranks compare checksums of their weights after 1, 2, 4, ... 256 steps and after
    /// every 256 more. On by default.
    ///
    /// It catches a missing broadcast or different inner optimizers. Turn it off if you mix
    /// devices that round differently, and accept that replicas drift.
    #[must_use]
    pub fn with_replica_check(self, replica_check: bool) -> Self {
        Self {
            replica_check,
            ..self
        }
    }

    /// Wraps `optimizer`, such as `AdamConfig::new().init()`. Every rank must call it.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or the ranks' settings differ.
    pub fn init(
        &self,
        optimizer: impl Into<ModuleOptimizer>,
        worker: &Worker,
    ) -> Result<CompressedOptimizer> {
        CompressedOptimizer::new(optimizer.into(), self, worker)
    }

    /// The compression after `steps` steps.
    pub(super) fn compression_at(&self, steps: u64) -> Compression {
        match self.density_warmup {
            0 => self.compression,
            warmup => self.compression.warming_up(steps as f64 / warmup as f64),
        }
    }

    /// A tensor's codecs for its stripes and for their sums.
    pub(super) fn stages(
        &self,
        compression: Compression,
        len: usize,
        precision: Precision,
        ranks: usize,
    ) -> [Compression; 2] {
        if len < self.sizes.dense_below || ranks == 1 {
            return [Compression::none(); 2];
        }
        let columns = Columns::blocks(len, self.sizes.block);
        [1, self.gather_quota.min(ranks)]
            .map(|times| compression.fitted(&columns, precision, self.top_k_values, times))
    }

    pub(super) fn validate(&self) -> Result<()> {
        if !(0.0..1.0).contains(&self.momentum) {
            return Err(Error::setting(
                "momentum",
                format!("{} is not in [0, 1)", self.momentum),
            ));
        }
        for (name, size, limit) in [
            ("block size", self.sizes.block, MAX_BLOCK_SIZE),
            ("bucket size", self.sizes.bucket, MAX_BUCKET_SIZE),
            ("gather quota", self.gather_quota, MAX_BLOCK_SIZE),
        ] {
            if !(1..=limit).contains(&size) {
                return Err(Error::setting(
                    name,
                    format!("{size} is not from 1 to {limit}"),
                ));
            }
        }
        Ok(())
    }

    pub(super) fn describe(&self, purpose: &str) -> Description {
        // Destructured, so that a new setting cannot be left out.
        let Self {
            compression,
            sizes:
                Sizes {
                    block: block_size,
                    dense_below,
                    bucket: bucket_size,
                },
            top_k_values,
            gather_quota,
            density_warmup,
            momentum,
            delay,
            max_skipped_steps,
            replica_check,
        } = self;
        Description(vec![
            format!("burn-compress {}", env!("CARGO_PKG_VERSION")),
            purpose.into(),
            format!("compression {compression}"),
            format!("dense_below {dense_below}"),
            format!("top_k_values {top_k_values:?}"),
            format!("gather_quota {gather_quota}"),
            format!("density_warmup {density_warmup}"),
            format!("momentum {momentum}"),
            format!("delay {delay}"),
            format!("block_size {block_size}"),
            format!("bucket_size {bucket_size}"),
            format!("max_skipped_steps {max_skipped_steps}"),
            format!("replica_check {replica_check}"),
        ])
    }
}

impl From<Compression> for CompressedOptimizerConfig {
    fn from(compression: Compression) -> Self {
        Self::new(compression)
    }
}
