//! The optimizer wrapper: walks the model, agrees with the other ranks, keeps state and reports.

mod agreement;
mod broadcast;
mod config;
mod feedback;
mod optimizer;
mod outline;
mod parameters;
mod reducer;
mod report;
mod residuals;
mod step_error;

pub use config::CompressedOptimizerConfig;
pub use optimizer::CompressedOptimizer;
pub use report::{Skip, Stats};
pub use residuals::Residuals;
pub use step_error::StepError;
