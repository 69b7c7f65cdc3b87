//! What makes the ranks' batches act as one.

mod gather;
mod meeting;
mod norm;
#[cfg(feature = "dataset")]
mod share;

pub use norm::SyncBatchNorm;
#[cfg(feature = "dataset")]
pub use share::DatasetShare;
