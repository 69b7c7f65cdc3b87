//! Data-parallel training for [Burn](https://burn.dev) with compressed gradients, and linear layers
//! that multiply integers.
//!
//! # Training
//!
//! [`run_threads`] starts one [`Worker`] per rank. Each wraps its optimizer in a
//! [`CompressedOptimizer`], which averages gradients over all ranks under a [`Compression`], and
//! carries what the codec drops into later steps. Start at [`CompressedOptimizer`].
//! [`Compression::auto`] picks the codec from the link, and [`Method::Outer`] is for very slow links.
//!
//! ```
//! use burn::nn::LinearConfig;
//! use burn::optim::{AdamConfig, GradientsParams};
//! use burn::prelude::*;
//! use burn_compress::{CompressedOptimizerConfig, run_threads};
//!
//! let weights = run_threads(2, |worker| {
//!     let device = Device::flex().autodiff();
//!     let mut optim = CompressedOptimizerConfig::default().init(AdamConfig::new().init(), &worker)?;
//!     let model = optim.broadcast(LinearConfig::new(64, 64).init(&device))?;
//!
//!     let input = Tensor::<2>::full([8, 64], worker.rank() as f32, &device);
//!     let grads = model.forward(input).square().mean().backward();
//!     let grads = GradientsParams::from_grads(grads, &model);
//!     Ok(optim.step(0.01, model, grads)?.weight.to_data())
//! })?;
//! assert_eq!(weights[0], weights[1]);
//! # Ok::<(), burn_compress::Error>(())
//! ```
//!
//! `run_iroh` runs the same closure on machines anywhere, which meet by a ticket, and [`run_mpi`] as
//! one rank of an MPI job. For any other transport, implement
//! [`Communicator`]. [`AllReduce`] is the compressed exchange alone, on plain tensors.
//!
//! [`SyncBatchNorm`] and [`Worker::gather`] are for layers and losses that need the batches of all ranks.
//!
//! For long runs, [`TrainingLoop`] resumes from checkpoints, goes on after a rank is lost, and
//! stops on signals. [`Checkpoints`] saves each rank's part on its own disk.
//!
//! # Integer layers
//!
//! [`QuantizedLinear`] takes the place of Burn's `Linear`, and [`FrozenLinear`] is its form without
//! float weights. [`QuantizedMultiplier`] is CNTK's 16-bit product of two matrices.
//! For a whole pretrained model, [`twins`] has Burn's modules with integer layers inside.
//!
//! # Tensor ops
//!
//! [`quantize`] turns a tensor and a residual into a [`QuantizedMatrix`] in CNTK's format, and
//! [`unquantize`] decodes it. A [`Quantizer`] keeps the residual for you. [`top_k`], [`scatter`]
//! and [`Sparsifier`] do the same with a [`SparseTensor`] of the largest magnitudes.
//!
//! - On CPUs, results depend on neither the instruction set nor the thread count. A GPU sums in
//!   another order and may fuse or flush, so its bounds can differ in their last bits.
//! - The GPU ops take fewer than 2^30 values in a tensor, and f64 needs an adapter with f64 and u64.
//!   NdArray has no f16 or bf16 tensors, but the `bf16` codec works on every backend.
//! - Sums must fit the float type. Under [`RangeRule::Cntk`] in f32, squares overflow above 1.8e19.
//! - A small level beside a huge one rounds away, and top-K clips a value that is too large for its
//!   code. The residual keeps both differences.
//! - Each column has two bounds, so short columns are slow and large: one f32 takes 12 bytes.
//!
//! # Features
//!
//! Enable the feature of each backend that you use, under the name that Burn gives it.
//!
//! | Features | Kernels |
//! |---|---|
//! | `flex` (default), `ndarray` | SIMD, chosen at run time, on Rayon's current pool |
//! | `wgpu`, `webgpu`, `vulkan`, `metal`, `cuda`, `rocm`, `cpu` | CubeCL; these turn on Burn's fusion |
//!
//! A tensor on a backend whose feature is off gives [`Error::FeatureDisabled`].
//!
//! The feature `iroh` adds `run_iroh` and `Rendezvous`. The feature `mpi` links the system's MPI, for [`run_mpi`] and `MpiCommunicator`. The feature
//! `train` adds `CompressedLearner`, for Burn's `SupervisedTraining`, and `tui` Burn's dashboard for it.
//! `dataset` adds only `Worker::share`, which `train` has too. `tokenizers` is only for two examples.

#![deny(unsafe_code)]
#![warn(missing_docs)]
// With no backend, nothing calls what only the kernels need.
#![cfg_attr(
    not(any(feature = "flex", feature = "ndarray", feature = "_cube")),
    allow(unused)
)]

#[cfg(target_endian = "big")]
compile_error!("burn-compress stores little-endian words and needs a little-endian target");

mod auto;
mod backends;
mod batch;
mod checkpoint;
mod codec;
mod collective;
mod comm;
mod compat;
mod error;
mod features;
mod heap;
mod kernels;
mod layout;
mod method;
mod model;
mod nn;
mod ops;
mod optim;
mod overlap;
mod reduce;
mod replicas;
#[cfg(feature = "train")]
mod train;
pub mod twins;

pub use auto::{CodecForecast, Forecast};
#[cfg(feature = "dataset")]
pub use batch::DatasetShare;
pub use batch::SyncBatchNorm;
pub use codec::Compression;
pub use collective::{Residuals, Skip, Stats};
#[cfg(feature = "mpi")]
pub use comm::MpiCommunicator;
pub use comm::{
    Batches, BulkChannel, Communicator, ThreadCommunicator, Worker, run_mpi, run_threads,
};
#[cfg(feature = "iroh")]
pub use comm::{Rendezvous, run_iroh};
pub use error::{BoxError, CommError, Error, Result};
pub use heap::keep_freed_memory;
pub use layout::{Quantization, RangeRule, Threshold, TopK, ValueFormat};
pub use method::Method;
pub use model::ties::retie;
/// The release of the `mpi` crate whose communicators [`MpiCommunicator`] takes.
#[cfg(feature = "mpi")]
pub use mpi;
pub use nn::{
    BackwardPrecision, FrozenLinear, LinearPrecision, QuantizedLinear, QuantizedLinearConfig,
    QuantizedMultiplier,
};
pub use ops::{
    QuantizedMatrix, Quantizer, SparseTensor, Sparsifier, SymmetricQuantizer, SymmetricTensor,
    quantize, scatter, scatter_add, scatter_into, top_k, unquantize, unquantize_add,
    unquantize_into,
};
pub use optim::{
    AllReduce, Checkpoints, CompressedOptimizer, CompressedOptimizerConfig, Extras,
    PendingAllReduce, StepError, TrainingLoop, TrainingRun,
};
pub use replicas::StateRule;

#[cfg(feature = "train")]
pub use train::{CompressedLearner, DistributedLoader, DistributedLoaderBuilder};

/// Compiles and runs the manual's code with the doctests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/loops.md")]
#[doc = include_str!("../docs/internet.md")]
#[doc = include_str!("../docs/outer.md")]
#[doc = include_str!("../docs/sharding.md")]
#[doc = include_str!("../docs/checkpoints.md")]
#[doc = include_str!("../docs/linear.md")]
#[doc = include_str!("../docs/models.md")]
struct Manual;
