//! Turns each rank's tensors into their mean over all ranks: agree, then sum or skip.

mod agreement;
mod background;
mod contribution;
mod policy;
mod reducer;
mod report;
mod residuals;
pub(crate) mod statistics;
mod summation;

pub(crate) use agreement::Outcome;
pub(crate) use background::Flight;
pub(crate) use contribution::{Contribution, Share};
pub(crate) use policy::{Group, Policy};
pub(crate) use reducer::{Counts, Reducer};
pub use report::{Skip, Stats};
pub use residuals::Residuals;
pub(crate) use summation::Summation;
