//! The striped, two-stage all-reduce, as a machine that turns messages into messages. It does no
//! I/O, and knows nothing of modules or of any codec's format.

mod batch;
mod bucket;
mod factoring;
mod host_sum;
mod joined;
mod plan;
mod reduction;
mod slot;
mod stripes;
#[cfg(all(test, feature = "flex"))]
mod tests;
mod weighting;

pub(crate) use factoring::Factoring;
pub(crate) use plan::{Schedule, SumPlan};
pub(crate) use reduction::{Reduction, Uncommitted, Work};
pub(crate) use slot::{Residual, Seat, Sizes, Slot, TensorSpec};
pub(crate) use weighting::Weighting;
