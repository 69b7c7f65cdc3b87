//! The striped, two-stage all-reduce, as a machine that turns messages into messages. It does no
//! I/O, and knows nothing of modules or of any codec's format.

mod all_gather;
mod batch;
mod bucket;
mod factoring;
mod host_sum;
mod joined;
mod messages;
mod plan;
mod reduce_scatter;
mod reduction;
mod slot;
mod stored;
mod stripes;
#[cfg(all(test, feature = "flex"))]
mod tests;
mod weighting;
mod work;

pub(crate) use factoring::Factoring;
pub(crate) use plan::{Halves, Schedule, SumPlan};
pub(crate) use reduce_scatter::ReduceScatter;
pub(crate) use reduction::{Reduction, Taker};
pub(crate) use slot::{Cut, Residual, Seat, Sizes, Slot, TensorSpec};
pub(crate) use stored::Packed;
pub(crate) use weighting::Weighting;
pub(crate) use work::Work;
