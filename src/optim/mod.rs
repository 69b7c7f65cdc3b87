//! The optimizer wrapper: walks the model, agrees with the other ranks, keeps state and reports.

mod agreement;
mod all_reduce;
mod broadcast;
mod checkpoint;
mod config;
mod feedback;
mod gradients;
mod heap;
mod method;
mod moments;
mod one_bit_adam;
mod optimizer;
mod outline;
mod parameters;
mod reducer;
mod replica_check;
mod report;
mod residuals;
mod statistics;
mod step_error;
mod updates;
mod upload;
mod walk;

pub use all_reduce::{AllReduce, PendingAllReduce};
pub use config::CompressedOptimizerConfig;
pub use method::Method;
pub use optimizer::CompressedOptimizer;
pub use report::{Skip, Stats};
pub use residuals::Residuals;
pub use step_error::StepError;
