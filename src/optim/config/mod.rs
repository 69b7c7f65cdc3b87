mod combinations;
mod names;
mod settings;
mod stored;
mod versions;

use burn::module::ParamGroup;
use burn::optim::ModuleOptimizer;

pub(super) use self::settings::Settings;
use crate::collective::Group;
use crate::{CompressedOptimizer, Compression, Method, Result, StateRule, ValueFormat, Worker};

/// Settings for a [`CompressedOptimizer`]. They must be the same on every rank.
///
/// Only the [`Compression`] and the [`Method`] need choosing. The default is [scaled](Compression::scaled)
/// 4-bit gradients, which cost under 1% of the loss in our runs. Sizes count values, not bytes.
///
/// It is a Burn `Config`. Each key in its JSON is the name of a `with_` method, or `groups`, and
/// may be left out. Names load in any letter case. A saved file has only the keys that you have set.
///
/// An unknown key, a value out of range, and a setting that the method would ignore each give an
/// error that names the key. A group's `parameters` are in Burn's own form. Use paths there,
/// because ids change with each process.
///
/// ```
/// use burn::config::Config;
/// use burn_compress::CompressedOptimizerConfig;
///
/// let json = r#"{ "compression": "signs", "method": "updates", "local_steps": 8 }"#;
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
        self.0.set("compression").compression = compression;
        self
    }

    /// What is compressed. The default is the gradients, and only that method allows delayed steps
    /// and local momentum.
    ///
    /// Between local steps you may load, rescale or prune weights. A tensor that you have changed goes
    /// uncompressed at its next exchange, with no outer momentum, and becomes the mean of the ranks
    /// that have replaced it. So a loop that changes a tensor after every step never compresses it.
    ///
    /// Under [`Method::Updates`]:
    ///
    /// - A flush ends the round early and applies a whole step of outer momentum, so call it at
    ///   multiples of the local steps where you can.
    /// - In a local step, a rank with a NaN gradient skips the step alone. In a step with an
    ///   exchange, all ranks skip, and the exchange moves to the next step.
    /// - If a rank's weights overflow, all ranks go back to the weights of the last exchange.
    /// - With bf16 or f16 parameters, the part of a mean update that the type cannot hold is lost.
    ///
    /// Under [`Method::Outer`]:
    ///
    /// - A rank with a NaN gradient skips that step alone. After too many in a row it gets
    ///   [`Error::Diverged`](crate::Error::Diverged), and the others hear that it has left.
    /// - Weights that have overflowed are never sent. At their turn, the rank goes back to the
    ///   shared ones.
    /// - A failed exchange, or a rank that differs, shows in the step where the fragment would
    ///   land. That step changes nothing, and the fragment's next turn sends what was not
    ///   delivered.
    /// - A parameter that no rank has stepped since its last turn is left alone.
    ///
    /// Under [`Method::OneBitAdam`]:
    ///
    /// - The momentum over the root of the variance is limited to about 1. So a weight that had no
    ///   gradient in the warm-up moves by the sign of its gradient, at about the learning rate.
    /// - If a whole tensor has its first gradient later, as in a layer that is added or thawed, the
    ///   method drops its residuals and warms up again.
    /// - An inner optimizer with state or with clipping is refused, so clip with
    ///   [`with_clip_norm`](Self::with_clip_norm).
    #[must_use]
    pub fn with_method(mut self, method: Method) -> Self {
        self.0.set("method").method = method;
        self
    }

    /// Gives these parameters a compression of their own. Where groups overlap, the last counts.
    /// Neither a density warm-up nor `set_compression` touches it. A group that matches nothing is an
    /// error in the first step.
    #[must_use]
    pub fn with_group(mut self, parameters: ParamGroup, compression: Compression) -> Self {
        self.0.set("groups").groups.push(Group {
            parameters,
            compression,
        });
        self
    }

    /// The first this many steps each have an exchange, with no compression and no outer momentum
    /// or rate. The default is 0.
    #[must_use]
    pub fn with_dense_warmup(mut self, steps: u64) -> Self {
        self.0.set("dense_warmup").dense_warmup = steps;
        self
    }

    /// The share of the residuals that each exchange forgets, from 0, the default, to below 1.
    ///
    /// It keeps old errors from arriving long after their time, and what it forgets is lost.
    #[must_use]
    pub fn with_residual_decay(mut self, decay: f64) -> Self {
        self.0.set("residual_decay").residual_decay = decay;
        self
    }

    /// For [`Method::Updates`] and [`Method::Outer`]: ranks exchange each parameter once in this many
    /// steps. The default is 1.
    ///
    /// Replicas differ in between, so call [`flush`](CompressedOptimizer::flush) when training ends.
    #[must_use]
    pub fn with_local_steps(mut self, steps: u64) -> Self {
        self.0.set("local_steps").local_steps = steps;
        self
    }

    /// For [`Method::Updates`] and [`Method::Outer`]: Nesterov momentum on the mean update, from 0
    /// to below 1. It is CNTK's block momentum, and DiLoCo's outer optimizer.
    ///
    /// A steady update grows by `1 / (1 - momentum)`. The default is 0 for `Updates`, and 0.5 for
    /// `Outer`. A lone worker under `Outer` uses neither it nor the outer rate.
    ///
    /// `Outer` needs momentum because Adam divides a gradient by its size, and one rank's gradient
    /// is larger than the mean by its noise. So a rank goes downhill more slowly than dense
    /// training does.
    #[must_use]
    pub fn with_outer_momentum(mut self, momentum: f64) -> Self {
        self.0.set("outer_momentum").outer_momentum = momentum;
        self
    }

    /// For [`Method::Updates`] and [`Method::Outer`]: a factor on the mean update. The default is 1.
    #[must_use]
    pub fn with_outer_rate(mut self, rate: f64) -> Self {
        self.0.set("outer_rate").outer_rate = rate;
        self
    }

    /// For [`Method::Outer`]: how many steps a fragment has for its exchange, before a step waits
    /// for it. The default, 0, stands for one in 25 of the local steps, rounded up.
    ///
    /// More steps hide a slower link, and cost some accuracy: in a PyTorch copy of `char_lm`,
    /// twelve ended with a 1.4% higher loss than two. A fragment always lands before the
    /// next one leaves, so more than a quarter of the local steps is of no use.
    ///
    /// A step does not wait if three latencies and a quarter of one exchange of the whole model fit
    /// into these steps. Raise them if [`Stats::exchange_time`](crate::Stats::exchange_time) shows
    /// that steps wait.
    #[must_use]
    pub fn with_overlap_steps(mut self, steps: u64) -> Self {
        self.0.set("overlap_steps").overlap_steps = steps;
        self
    }

    /// For [`Method::OneBitAdam`]: how slowly its two moments move. The default is 0.9 and 0.999.
    #[must_use]
    pub fn with_adam_betas(mut self, betas: [f64; 2]) -> Self {
        self.0.set("adam_betas").adam_betas = betas;
        self
    }

    /// For [`Method::OneBitAdam`]: what is added to the root of the variance. The default is
    /// Burn's, 1e-5.
    #[must_use]
    pub fn with_adam_epsilon(mut self, epsilon: f64) -> Self {
        self.0.set("adam_epsilon").adam_epsilon = epsilon;
        self
    }

    /// Tensors with fewer values than this go uncompressed. The default, 1,024, spares most biases
    /// and normalisation weights, which cost little to send.
    ///
    /// For [`Method::Outer`] the default is 0, because those tensors would take a fifth of the
    /// bytes beside signs. They then go at 4 bits.
    #[must_use]
    pub fn with_dense_below(mut self, dense_below: usize) -> Self {
        self.0.set("dense_below").dense_below = dense_below;
        self
    }

    /// How many values share one pair of bounds or one top-K selection, from 1 to 65,536. The
    /// default is 512.
    ///
    /// Smaller blocks follow the gradient more closely and send more: the bounds add 12.5% to
    /// 1-bit codes at 512, and 50% at 128. Signs and low rank follow a matrix's rows instead.
    #[must_use]
    pub fn with_block_size(mut self, block_size: usize) -> Self {
        self.0.set("block_size").block_size = block_size;
        self
    }

    /// Small tensors travel together in buckets of up to this many values, from 1 to 2^28. A large
    /// one goes in parts that give each rank as many to sum. The default is 2^20.
    ///
    /// It changes speed and memory, and on a GPU the last bits of sums.
    #[must_use]
    pub fn with_bucket_size(mut self, bucket_size: usize) -> Self {
        self.0.set("bucket_size").bucket_size = bucket_size;
        self
    }

    /// How top-K sends its values. The default is bf16.
    ///
    /// A tensor goes whole if that takes no more bytes: as bf16, or dense with f32 values, or at 4
    /// bits with 3-bit values.
    #[must_use]
    pub fn with_top_k_values(mut self, top_k_values: ValueFormat) -> Self {
        self.0.set("top_k_values").top_k_values = top_k_values;
        self
    }

    /// How many times more values top-K keeps of the sums than each rank sends, at least 1. The
    /// default is 4, and no more than the worker count is used.
    ///
    /// Ranks pick different values, so a sum has more than any one of them. A lower quota sends
    /// less and delays more.
    ///
    /// In one step, a rank sends at most `(1 + quota) * payload + (ranks - 1) * overhead`, where
    /// `payload` is the size of one rank's encoded gradients. The `overhead` is the agreement and
    /// one block of sums, because blocks do not divide evenly among the owners. If some parameters
    /// have no gradient, it can be one block for each parameter.
    #[must_use]
    pub fn with_gather_quota(mut self, gather_quota: usize) -> Self {
        self.0.set("gather_quota").gather_quota = gather_quota;
        self
    }

    /// Starts top-K at a density of up to a quarter, and halves that down to the set one over
    /// this many exchanges. The default is 0.
    #[must_use]
    pub fn with_density_warmup(mut self, density_warmup: u64) -> Self {
        self.0.set("density_warmup").density_warmup = density_warmup;
        self
    }

    /// Applies SGD's momentum on each rank before compression, as Deep Gradient Compression
    /// does, but without its masking of what was sent. It is from 0, the default, to below 1.
    ///
    /// Wrap an SGD that has no momentum of its own. It then gets, and clips, the mean velocity.
    ///
    /// Without compression the result equals ordinary momentum. Each rank keeps one more copy of
    /// the gradients, and encodes twice.
    #[must_use]
    pub fn with_local_momentum(mut self, momentum: f64) -> Self {
        self.0.set("local_momentum").local_momentum = momentum;
        self
    }

    /// Exchanges each step's gradients while the next step computes, as CNTK's buffered mode does.
    /// Off by default.
    ///
    /// A step then applies the mean of the step before at its own learning rate, and the first
    /// applies nothing. End with [`flush`](CompressedOptimizer::flush), or with
    /// [`reduce_flush`](CompressedOptimizer::reduce_flush) if you call `reduce`. Stale gradients
    /// act like extra momentum, so a rate at the edge of stability must come down.
    ///
    /// - A step still waits for the agreement, which pays the link's latency once, unless that is
    ///   [delayed too](Self::with_delayed_agreement).
    /// - A skipped step applies nothing, and the waiting mean stays.
    /// - The error of a failed exchange comes from the next step, flush or save.
    /// - [`Worker::mean`], [`Worker::barrier`] and the Learner's polls do not wait for the
    ///   exchange, but only for the bytes that the network has already queued.
    /// - The background thread runs its kernels on Rayon's global pool.
    #[must_use]
    pub fn with_delay(mut self, delay: bool) -> Self {
        self.0.set("delay").delay = delay;
        self
    }

    /// With [delayed steps](Self::with_delay): the agreement runs in the background too, so a step
    /// waits for no other rank once the last exchange has finished. Off by default.
    ///
    /// A skip or an error then shows one call late. The call that brings a NaN applies the mean
    /// before it as usual, and the next one applies nothing and reports the skip. Only a call with
    /// another model is refused at once, and on that rank alone.
    #[must_use]
    pub fn with_delayed_agreement(mut self, delayed_agreement: bool) -> Self {
        self.0.set("delayed_agreement").delayed_agreement = delayed_agreement;
        self
    }

    /// The ranks of each host first add their values exactly, and only the host's sum is compressed
    /// and crosses the network. Off by default.
    ///
    /// A host then sends as much as one rank would. It works with every method, with overlap and
    /// with delayed steps, but not with [`Compression::auto`]. A forecast is for one level.
    ///
    /// - Hosts are found from MPI, and may have different numbers of ranks. With a single host, as
    ///   on threads, nothing is compressed.
    /// - Each rank of a host carries some of the tensors, and has their residuals. A tensor is
    ///   never split among them, so one that is most of the model loads one rank.
    /// - A GPU's gradients go through host memory uncompressed.
    #[must_use]
    pub fn with_two_level(mut self, two_level: bool) -> Self {
        self.0.set("two_level").two_level = two_level;
        self
    }

    /// How many steps in a row may be skipped for NaN or infinite gradients. The next one is
    /// [`Error::Diverged`](crate::Error::Diverged). The default is 10.
    ///
    /// A finite value counts as infinite if it could overflow in its codec. In f32 the limit is
    /// 1.7e38 for bf16, 5e30 for every other compression, and 9e18 for any codec under the other
    /// methods than [`Method::Gradients`].
    #[must_use]
    pub fn with_max_skipped_steps(mut self, max_skipped_steps: u64) -> Self {
        self.0.set("max_skipped_steps").max_skipped_steps = max_skipped_steps;
        self
    }

    /// Whether the ranks compare their trained weights, and mend what rounding has parted with rank
    /// 0's weights. On by default. A real difference, as from a missing broadcast, is an
    /// [`Error::RankMismatch`](crate::Error::RankMismatch) that names the rank and the parameter.
    ///
    /// Turn it off if each rank trains a part of the model by itself.
    ///
    /// # When replicas are compared
    ///
    /// The ranks compare checksums at the start, after 1, 2, 4, ... 256 steps, and then after
    /// every 256. Under local steps, they count exchanges and compare the weights that they share.
    /// The checksum travels with the agreement, so equal replicas cost no exchange. If the checksums
    /// differ, the next call acts before it changes anything.
    ///
    /// A step mends or refuses the first difference. It does so again once 1,024 more steps have
    /// passed, and whenever a sample shows a gap of over 1/4,096 of the norm. It looks only at the
    /// weights that its optimizer has updated.
    ///
    /// Every flush and save compares all weights that need a gradient, in one exchange. Once any
    /// optimizer of the job takes local steps, each compares only its own. A flush mends them, and
    /// averages those that are frozen by then. A save stores those of rank 0. A rescue meets no other rank, and compares
    /// nothing. `reduce` and `reduce_flush` only borrow the model, so they refuse a real difference
    /// and mend nothing.
    ///
    /// # What counts as rounding
    ///
    /// A gap in a tensor counts as rounding, whatever its cause, if all of these hold:
    ///
    /// - Its norm is at most 1/32 of the tensor's, or 1/8 in f16 and bf16. That leaves room for a
    ///   device whose products are in TF32 beside one that has f32.
    /// - No value differs by more than 1/4 of the tensor's largest.
    /// - In a run's first 64 steps, a sample of the gap is at most 1/8 of how far that sample has
    ///   moved, beside 512 units in the last place. So Adam beside SGD shows at any learning rate
    ///   in f32. The first two limits then grow with that movement too.
    ///
    /// So a mend can hide another weight decay, or another optimizer at a low rate in half precision
    /// or after a resume. Rank 0 logs the first mend.
    ///
    /// The inner optimizer's state is not compared or mended. Its drift stays in the last bits,
    /// since it follows the same gradients on all ranks.
    ///
    /// # What mending costs
    ///
    /// A mend sends one copy of each tensor that differs, at 4 bytes for a value or 8 in f64, and
    /// no rank sends more than that. Once in 1,024 steps, that is 0.7% of the default codec's
    /// payload, and 3% of that of signs. Drift that grows fast, as between TF32 and f32, is mended
    /// at every comparison. A comparison that finds a difference also sends under 300 bytes for
    /// each tensor to each other rank.
    #[must_use]
    pub fn with_replica_check(mut self, replica_check: bool) -> Self {
        self.0.set("replica_check").replica_check = replica_check;
        self
    }

    /// Scales the mean gradient down to this L2 norm, taken over all parameters together. Off by
    /// default. [`Stats::gradient_norm`](crate::Stats::gradient_norm) has the norm before that.
    ///
    /// A limit that the mean does not reach changes nothing. Under [`Method::Updates`] and
    /// [`Method::Outer`] there is no mean gradient, and each rank clips its own.
    ///
    /// A codec's error must not count as gradient, so the ranks find the norm from a sketch of 1 kB
    /// that travels with the agreement. It is exact if their gradients point the same way, and else
    /// has a standard error of up to 4.5%. Over the limit, the norm of the decoded mean counts if it
    /// is within 15% of that.
    ///
    /// A huge gradient would leave a huge error in the residuals, which would arrive in later
    /// steps. So a mean that is far over the limit is encoded at about the limit's size. That also
    /// holds for clipping in any group of the inner optimizer. Clipped steps
    /// [overlap](CompressedOptimizer::backward), unless the norm has just jumped by a factor of about four,
    /// or there is local momentum.
    ///
    /// No sketch shows single values. So under the inner optimizer's clipping by value, a tensor goes
    /// uncompressed in each step in which the mean of the ranks' largest values is over the limit.
    #[must_use]
    pub fn with_clip_norm(mut self, norm: f64) -> Self {
        self.0.set("clip_norm").clip_norm = Some(norm);
        self
    }

    /// Values that have never had a gradient on any rank, such as pruned weights, get none of a
    /// codec's error, and so stay where they are. Off by default.
    ///
    /// It takes one more exchange in each step and one more copy of the gradients, and steps do not
    /// [overlap](CompressedOptimizer::backward).
    ///
    /// In that exchange the ranks tell each other which values have their first gradient. The first
    /// one takes about half a byte for each value of a random mask.
    ///
    /// Weights that you prune in mid-run count as having had no gradient, since they are zero.
    /// The inner optimizer's momentum still moves such weights, as it does on one
    /// device.
    #[must_use]
    pub fn with_keep_zeros(mut self, keep_zeros: bool) -> Self {
        self.0.set("keep_zeros").keep_zeros = keep_zeros;
        self
    }

    /// Says what the tensors at `path` mean, which your loop changes without a gradient. A step refuses
    /// any such tensor that differs among the ranks and has no rule. Batch norm needs none.
    ///
    /// The path is that of a tensor or of a module, such as `quantizer.counts`, and `*` stands for
    /// any one name in it. Where paths overlap, the longest counts, and then the one with fewest `*`.
    /// A path that matches nothing is an error in the first step.
    ///
    /// ```
    /// use burn_compress::{CompressedOptimizerConfig, StateRule};
    ///
    /// let config = CompressedOptimizerConfig::default()
    ///     .with_state("codebook", StateRule::Mean)
    ///     .with_state("layers.*.memory", StateRule::Own);
    /// ```
    ///
    /// Each step merges these tensors, which takes one more exchange, and two to four more if they
    /// differ. They go uncompressed. Under local steps that happens once in a round. `reduce` cannot
    /// merge, and is refused unless you leave that to [`flush`](CompressedOptimizer::flush) with the next setting.
    #[must_use]
    pub fn with_state(mut self, path: impl Into<String>, rule: StateRule) -> Self {
        self.0.set("state").state.insert(path.into(), rule);
        self
    }

    /// Whether steps merge and compare the [tensors without a gradient](Self::with_state). On by
    /// default. Without it, only a [`flush`](CompressedOptimizer::flush) does.
    #[must_use]
    pub fn with_state_merging(mut self, state_merging: bool) -> Self {
        self.0.set("state_merging").state_merging = state_merging;
        self
    }

    /// Whether ranks in separate processes get random numbers of their own, for dropout. They follow
    /// from your seed, and a checkpoint resumes them. On by default.
    ///
    /// The broadcast and each step then seed the model's device. Turn it off if you do that yourself.
    ///
    /// A save changes the later bits of a process that has drawn random numbers since its last
    /// step, because it draws those again. A single rank draws what plain Burn draws, and its
    /// checkpoint does not hold the generator.
    #[must_use]
    pub fn with_rank_seeds(mut self, rank_seeds: bool) -> Self {
        self.0.set("rank_seeds").rank_seeds = rank_seeds;
        self
    }

    /// Whether checkpoints hold the frozen tensors that the run has never changed, such as the base
    /// under LoRA. On by default.
    ///
    /// Without them a checkpoint has their checksums, and loads only into a model with the same values.
    ///
    /// A tensor is left out only if it is still as it was at the broadcast, so batch-norm
    /// statistics and layers that you froze after training them are saved. Build the model with its
    /// base, broadcast it, and then load. A run that loads a whole checkpoint with no broadcast
    /// before it goes on saving everything.
    #[must_use]
    pub fn with_save_frozen(mut self, save_frozen: bool) -> Self {
        self.0.set("save_frozen").save_frozen = save_frozen;
        self
    }

    /// Whether each rank keeps the exact weights and the inner optimizer's state for its own share only.
    /// Off by default. It halves the traffic, and saves memory and the optimizer's time.
    ///
    /// An owner steps its share on the sum of the gradients, and sends back as signs how far the replicas are
    /// from it. The gradients go as `scaled3` unless you name a compression. The replicas are bit-identical
    /// on any mix of devices, but only near the exact weights, so [`flush`](CompressedOptimizer::flush) before you
    /// evaluate or export. A flush sends the model uncompressed.
    ///
    /// A tensor is cut among the ranks if the inner optimizer steps each of its values alone, as Adam does.
    /// Under Muon, LAMB, Adafactor or Burn's limit on a tensor's norm, it has one owner.
    ///
    /// It is for [`Method::Gradients`] and one model. It refuses `reduce`, a delay, local momentum, `keep_zeros`, low
    /// rank, `auto`, a `TrainStep::optimize` of your own, and Burn's checkpointers.
    ///
    /// Checkpoints load with and without sharding, on any number of ranks. So a load on one worker gives a
    /// plain model and optimizer:
    ///
    /// ```
    /// use burn::{nn::LinearConfig, optim::{AdamConfig, GradientsParams}, prelude::*};
    /// use burn_compress::{CompressedOptimizerConfig, run_threads};
    ///
    /// let (config, folder) = (CompressedOptimizerConfig::default().with_sharding(true), tempfile::tempdir()?);
    /// let build = || LinearConfig::new(512, 64).init(&Device::flex().autodiff());
    /// run_threads(4, |worker| {
    ///     let mut optim = config.init(AdamConfig::new().init(), &worker)?;
    ///     let model = optim.broadcast(build())?;
    ///     let loss = model.forward(Tensor::<2>::ones([8, 512], &model.devices()[0])).square().mean();
    ///     let grads = GradientsParams::from_grads(loss.backward(), &model);
    ///     let model = optim.step(0.01, model, grads)?;
    ///     Ok(optim.save_checkpoint(&folder, &model, &())?)
    /// })?;
    /// let (model, adam) = run_threads(1, |worker| {
    ///     let mut optim = config.init(AdamConfig::new().init(), &worker)?;
    ///     let (model, _) = optim.load_checkpoint::<_, ()>(&folder, build())?;
    ///     Ok((model, optim.inner().clone()))
    /// })?.remove(0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn with_sharding(mut self, sharding: bool) -> Self {
        self.0.set("sharding").sharding = sharding;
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
