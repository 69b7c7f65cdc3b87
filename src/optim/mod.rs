//! What users hold: the optimizer wrapper, the all-reduce of plain tensors, and their settings.

mod all_reduce;
mod checkpoints;
mod config;
mod extras;
mod flush;
mod intake;
mod mending;
mod optimizer;
mod pacer;
mod pause;
mod recovery;
mod signals;
mod state;
mod step;
mod step_error;
mod store;
mod training_loop;

pub use all_reduce::{AllReduce, PendingAllReduce};
pub use checkpoints::Checkpoints;
pub use config::CompressedOptimizerConfig;
pub use extras::Extras;
pub use optimizer::CompressedOptimizer;
#[cfg(feature = "train")]
pub(crate) use pacer::Pacer;
#[cfg(feature = "train")]
pub(crate) use pause::SIGNALLED;
pub use step_error::StepError;
#[cfg(feature = "train")]
pub(crate) use store::Store;
pub use training_loop::{TrainingLoop, TrainingRun};
