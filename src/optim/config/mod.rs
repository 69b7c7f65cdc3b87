mod optional;
mod settings;
mod stored;
mod versions;

use burn::module::ParamGroup;
use burn::optim::ModuleOptimizer;

pub(super) use self::settings::Settings;
use crate::collective::Group;
use crate::{CompressedOptimizer, Compression, Method, Result, ValueFormat, Worker};

/// Settings for a [`CompressedOptimizer`]. They must be the same on every rank.
///
/// Only the [`Compression`] and the [`Method`] need choosing. The default is 4-bit gradients, which
/// cost little or no accuracy in our runs. Sizes count values, not bytes.
///
/// It is a Burn `Config`. Each key in its JSON is the name of a `with_` method, or `groups`, and
/// may be left out.
///
/// ```
/// use burn::config::Config;
/// use burn_compress::CompressedOptimizerConfig;
///
/// let json = r#"{ "compression": "1bit", "method": "updates", "local_steps": 8 }"#;
/// assert!(CompressedOptimizerConfig::load_binary(json.as_bytes()).is_ok());
///
/// let error = CompressedOptimizerConfig::load_binary(br#"{ "local_step": 8 }"#).unwrap_err();
/// assert!(error.to_string().contains("unknown field `local_step`"));
/// ```
#[derive(Clone, Debug, Default)]
pub struct CompressedOptimizerConfig(pub(super) Settings);

impl CompressedOptimizerConfig {
    /// The default settings for `compression`.
    pub fn new(compression: Compression) -> Self {
        Self::default().with_compression(compression)
    }

    /// The compression of every parameter that is in no [group](Self::with_group).
    #[must_use]
    pub fn with_compression(mut self, compression: Compression) -> Self {
        self.0.compression = compression;
        self
    }

    /// What is compressed. The default is the gradients.
    #[must_use]
    pub fn with_method(mut self, method: Method) -> Self {
        self.0.method = method;
        self
    }

    /// Gives these parameters a compression of their own. Where groups overlap, the last counts.
    /// Neither a density warm-up nor `set_compression` touches it. A group that matches nothing is an
    /// error in the first step.
    #[must_use]
    pub fn with_group(mut self, parameters: ParamGroup, compression: Compression) -> Self {
        self.0.groups.push(Group {
            parameters,
            compression,
        });
        self
    }

    /// The first this many steps each have an exchange, with no compression and no outer momentum
    /// or rate. The default is 0.
    #[must_use]
    pub fn with_dense_warmup(mut self, steps: u64) -> Self {
        self.0.dense_warmup = steps;
        self
    }

    /// The share of the residuals that each exchange forgets, from 0, the default, to below 1.
    ///
    /// It keeps old errors from arriving long after their time, and what it forgets is lost.
    #[must_use]
    pub fn with_residual_decay(mut self, decay: f64) -> Self {
        self.0.residual_decay = decay;
        self
    }

    /// For [`Method::Updates`] and [`Method::Outer`]: ranks exchange each parameter once in this many
    /// steps. The default is 1.
    ///
    /// Replicas differ in between, so call [`flush`](CompressedOptimizer::flush) when training ends.
    #[must_use]
    pub fn with_local_steps(mut self, steps: u64) -> Self {
        self.0.local_steps = steps;
        self
    }

    /// For [`Method::Updates`] and [`Method::Outer`]: Nesterov momentum on the mean update, from 0
    /// to below 1. It is CNTK's block momentum, and DiLoCo's outer optimizer.
    ///
    /// A steady update grows by `1 / (1 - momentum)`. The default is 0 for `Updates`, and 0.5 for
    /// `Outer`. A lone worker under `Outer` uses neither it nor the outer rate.
    #[must_use]
    pub fn with_outer_momentum(mut self, momentum: f64) -> Self {
        self.0.outer_momentum = Some(momentum);
        self
    }

    /// For [`Method::Updates`] and [`Method::Outer`]: a factor on the mean update. The default is 1.
    #[must_use]
    pub fn with_outer_rate(mut self, rate: f64) -> Self {
        self.0.outer_rate = rate;
        self
    }

    /// For [`Method::Outer`]: how many steps a fragment has for its exchange, before a step waits
    /// for it. The default, 0, stands for one in 25 of the local steps, rounded up.
    ///
    /// More steps hide a slower link, and cost some accuracy. A fragment always lands before the
    /// next one leaves, so more than a quarter of the local steps is of no use.
    #[must_use]
    pub fn with_overlap_steps(mut self, steps: u64) -> Self {
        self.0.overlap_steps = steps;
        self
    }

    /// For [`Method::OneBitAdam`]: how slowly its two moments move. The default is 0.9 and 0.999.
    #[must_use]
    pub fn with_adam_betas(mut self, betas: [f64; 2]) -> Self {
        self.0.adam_betas = betas;
        self
    }

    /// For [`Method::OneBitAdam`]: what is added to the root of the variance. The default is
    /// Burn's, 1e-5.
    #[must_use]
    pub fn with_adam_epsilon(mut self, epsilon: f64) -> Self {
        self.0.adam_epsilon = epsilon;
        self
    }

    /// Tensors with fewer values than this go uncompressed. The default, 1,024, spares most
    /// biases and normalisation weights, which cost little to send. For [`Method::Outer`] it is 0.
    #[must_use]
    pub fn with_dense_below(mut self, dense_below: usize) -> Self {
        self.0.dense_below = Some(dense_below);
        self
    }

    /// How many values share one pair of bounds or one top-K selection, from 1 to 65,536. The
    /// default is 512.
    ///
    /// Smaller blocks follow the gradient more closely and send more: the bounds add 12.5% to
    /// 1-bit codes at 512, and 50% at 128. Signs and low rank follow a matrix's rows instead.
    #[must_use]
    pub fn with_block_size(mut self, block_size: usize) -> Self {
        self.0.block_size = block_size;
        self
    }

    /// Small tensors travel together in buckets of up to this many values, from 1 to 2^28. A large
    /// one goes in parts that give each rank as many to sum. The default is 2^20.
    ///
    /// It changes speed and memory, and on a GPU the last bits of sums.
    #[must_use]
    pub fn with_bucket_size(mut self, bucket_size: usize) -> Self {
        self.0.bucket_size = bucket_size;
        self
    }

    /// How top-K sends its values. The default is bf16.
    #[must_use]
    pub fn with_top_k_values(mut self, top_k_values: ValueFormat) -> Self {
        self.0.top_k_values = top_k_values;
        self
    }

    /// How many times more values top-K keeps of the sums than each rank sends, at least 1. The
    /// default is 4, and no more than the worker count is used.
    ///
    /// Ranks pick different values, so a sum has more than any one of them. A lower quota sends
    /// less and delays more.
    #[must_use]
    pub fn with_gather_quota(mut self, gather_quota: usize) -> Self {
        self.0.gather_quota = gather_quota;
        self
    }

    /// Starts top-K at a density of up to a quarter, and halves that down to the set one over
    /// this many exchanges. The default is 0.
    #[must_use]
    pub fn with_density_warmup(mut self, density_warmup: u64) -> Self {
        self.0.density_warmup = density_warmup;
        self
    }

    /// Applies SGD's momentum on each rank before compression, as Deep Gradient Compression
    /// does, but without its masking of what was sent. It is from 0, the default, to below 1.
    ///
    /// Wrap an SGD that has no momentum of its own. It then gets, and clips, the mean velocity.
    #[must_use]
    pub fn with_local_momentum(mut self, momentum: f64) -> Self {
        self.0.local_momentum = momentum;
        self
    }

    /// Exchanges each step's gradients while the next step computes, as CNTK's buffered mode
    /// does. Off by default.
    ///
    /// A step then applies the mean of the step before, and the first applies nothing. End with
    /// [`flush`](CompressedOptimizer::flush). Stale gradients act like extra momentum, so a rate
    /// at the edge of stability must come down.
    ///
    /// The step still waits for the agreement, which takes one delay of the link, unless that is
    /// [delayed too](Self::with_delayed_agreement).
    #[must_use]
    pub fn with_delay(mut self, delay: bool) -> Self {
        self.0.delay = delay;
        self
    }

    /// With a [delay](Self::with_delay): the agreement runs in the background too, so a step waits
    /// for no other rank. Off by default.
    ///
    /// A skip or an error then shows one call late. The call that brings a NaN applies the mean
    /// before it as usual, and the next one applies nothing and reports the skip.
    #[must_use]
    pub fn with_delayed_agreement(mut self, delayed_agreement: bool) -> Self {
        self.0.delayed_agreement = delayed_agreement;
        self
    }

    /// The ranks of each host first add their values exactly, and only the host's sum is compressed
    /// and crosses the network. Off by default.
    ///
    /// A host then sends as much as one rank would. Each of its ranks carries some of the tensors,
    /// and has their residuals. With a single host, nothing is compressed.
    #[must_use]
    pub fn with_two_level(mut self, two_level: bool) -> Self {
        self.0.two_level = two_level;
        self
    }

    /// How many steps in a row may be skipped for NaN or infinite gradients. The next one is
    /// [`Error::Diverged`](crate::Error::Diverged). The default is 10.
    #[must_use]
    pub fn with_max_skipped_steps(mut self, max_skipped_steps: u64) -> Self {
        self.0.max_skipped_steps = max_skipped_steps;
        self
    }

    /// Whether ranks compare their trained weights after 1, 2, 4, ... 256 steps, after every 256
    /// more, and in each flush and save. On by default.
    ///
    /// What rounding has parted, as on GPUs, is mended with rank 0's weights. That sends one copy of
    /// them at first, one in 1,024 steps, and one in each flush or save. A real difference, as from a missing
    /// broadcast, is an [`Error::RankMismatch`](crate::Error::RankMismatch) that names the parameter.
    #[must_use]
    pub fn with_replica_check(mut self, replica_check: bool) -> Self {
        self.0.replica_check = replica_check;
        self
    }

    /// Scales the mean gradient down to this L2 norm, taken over all parameters together. Off by
    /// default. [`Stats::gradient_norm`](crate::Stats::gradient_norm) has the norm before that.
    ///
    /// With local momentum, and under the other methods than [`Method::Gradients`], there is no mean
    /// gradient, and each rank clips its own.
    #[must_use]
    pub fn with_clip_norm(mut self, norm: f64) -> Self {
        self.0.clip_norm = Some(norm);
        self
    }

    /// Values that have never had a gradient on any rank, such as pruned weights, get none of a
    /// codec's error, and so stay where they are. Off by default.
    ///
    /// It takes one more exchange in each step and one more copy of the gradients, and steps do not
    /// [overlap](CompressedOptimizer::backward).
    #[must_use]
    pub fn with_keep_zeros(mut self, keep_zeros: bool) -> Self {
        self.0.keep_zeros = keep_zeros;
        self
    }

    /// Whether a step makes equal the tensors that ranks have changed without a gradient, such as a
    /// codebook. Floats become their mean, and integers those of rank 0. On by default.
    ///
    /// Turn it off if each rank is to keep its own until a [`flush`](CompressedOptimizer::flush).
    #[must_use]
    pub fn with_state_merging(mut self, state_merging: bool) -> Self {
        self.0.state_merging = state_merging;
        self
    }

    /// Whether ranks in separate processes get random numbers of their own, for dropout. They follow
    /// from your seed, and a checkpoint resumes them. On by default.
    ///
    /// The broadcast and each step then seed the model's device. Turn it off if you do that yourself.
    #[must_use]
    pub fn with_rank_seeds(mut self, rank_seeds: bool) -> Self {
        self.0.rank_seeds = rank_seeds;
        self
    }

    /// Whether checkpoints hold the frozen tensors that the run has never changed, such as the base
    /// under LoRA. On by default.
    ///
    /// Without them a checkpoint has their checksums, and loads only into a model with the same values.
    #[must_use]
    pub fn with_save_frozen(mut self, save_frozen: bool) -> Self {
        self.0.save_frozen = save_frozen;
        self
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
        CompressedOptimizer::new(optimizer.into(), &self.0, worker)
    }
}

impl From<Compression> for CompressedOptimizerConfig {
    fn from(compression: Compression) -> Self {
        Self::new(compression)
    }
}
