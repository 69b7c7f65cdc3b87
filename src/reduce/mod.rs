//! The striped, two-stage all-reduce. Knows nothing of modules, codecs' formats or transports.

mod bucket;
mod buckets;
mod pipeline;
mod slot;
mod stage;

pub(crate) use buckets::Buckets;
pub(crate) use pipeline::{Weighting, Work};
pub(crate) use slot::{Residual, Sizes, Slot};
