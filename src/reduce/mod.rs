//! The striped, two-stage all-reduce. Knows nothing of modules, codecs' formats or transports.

mod all_reduce;
mod bucket;
mod round;
mod slot;
mod stage;

pub(crate) use all_reduce::AllReduce;
pub(crate) use round::Work;
pub(crate) use slot::{Residual, Slot};
