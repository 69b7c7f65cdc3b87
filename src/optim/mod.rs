//! What users hold: the optimizer wrapper, the all-reduce of plain tensors, and their settings.

mod all_reduce;
mod checkpoints;
mod config;
mod optimizer;
mod overlap;
mod recovery;
mod signals;
mod state;
mod step_error;

pub use all_reduce::{AllReduce, PendingAllReduce};
pub use checkpoints::Checkpoints;
pub use config::CompressedOptimizerConfig;
pub use optimizer::CompressedOptimizer;
pub use step_error::StepError;
