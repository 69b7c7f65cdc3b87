use burn::optim::ModuleOptimizer;

use super::reducer::Reducer;
use crate::comm::{Call, Description, odd_one_out};
use crate::{CompressedOptimizer, Compression, Error, Result, Worker};

const MAX_BLOCK_SIZE: usize = 1 << 16;
const MAX_BUCKET_SIZE: usize = 1 << 28;

/// Settings for a [`CompressedOptimizer`]. They must be the same on every rank.
///
/// Only the [`Compression`] needs choosing. Sizes count values, not bytes.
#[derive(Clone, Debug)]
pub struct CompressedOptimizerConfig {
    compression: Compression,
    dense_below: usize,
    pub(super) block_size: usize,
    pub(super) bucket_size: usize,
    pub(super) max_skipped_steps: usize,
    pub(super) replica_check: bool,
}

impl CompressedOptimizerConfig {
    /// The default settings for `compression`.
    pub fn new(compression: Compression) -> Self {
        Self {
            compression,
            dense_below: 1024,
            block_size: 512,
            bucket_size: 1 << 20,
            max_skipped_steps: 10,
            replica_check: true,
        }
    }

    /// Tensors with fewer values than this go uncompressed. The default, 1,024, spares most
    /// biases and normalisation weights, which cost little to send.
    #[must_use]
    pub fn with_dense_below(self, dense_below: usize) -> Self {
        Self {
            dense_below,
            ..self
        }
    }

    /// How many values share one pair of bounds, from 1 to 65,536. The default is 512.
    ///
    /// Smaller blocks follow the gradient more closely and send more: the bounds add 12.5% to
    /// 1-bit codes at 512, and 50% at 128.
    #[must_use]
    pub fn with_block_size(self, block_size: usize) -> Self {
        Self { block_size, ..self }
    }

    /// Small tensors travel together in buckets of up to this many values, from 1 to 2^28. The
    /// default is 2^20. It changes speed and memory, and on a GPU the last bits of sums.
    #[must_use]
    pub fn with_bucket_size(self, bucket_size: usize) -> Self {
        Self {
            bucket_size,
            ..self
        }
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
        let all = worker.all_gather(Call::Init, self.validate().map(|()| self.describe()))?;
        odd_one_out(
            &all,
            |settings| settings,
            |odd, usual| odd.difference(usual),
        )?;
        let reducer = Reducer::new(self.clone(), worker.clone());
        Ok(CompressedOptimizer::new(optimizer.into(), reducer))
    }

    pub(super) fn compression_for(&self, len: usize) -> Compression {
        match len < self.dense_below {
            true => Compression::none(),
            false => self.compression,
        }
    }

    fn validate(&self) -> Result<()> {
        for (name, size, limit) in [
            ("block size", self.block_size, MAX_BLOCK_SIZE),
            ("bucket size", self.bucket_size, MAX_BUCKET_SIZE),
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

    fn describe(&self) -> Description {
        // Destructured, so that a new setting cannot be left out.
        let Self {
            compression,
            dense_below,
            block_size,
            bucket_size,
            max_skipped_steps,
            replica_check,
        } = self;
        Description(vec![
            format!("burn-compress {}", env!("CARGO_PKG_VERSION")),
            format!("compression {compression}"),
            format!("dense_below {dense_below}"),
            format!("block_size {block_size}"),
            format!("bucket_size {bucket_size}"),
            format!("max_skipped_steps {max_skipped_steps}"),
            format!("replica_check {replica_check}"),
        ])
    }
}
