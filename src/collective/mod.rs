//! Turns each rank's tensors into their mean over all ranks: agree, then sum or skip.

mod agreement;
mod background;
mod contribution;
mod mask;
mod norm_ratio;
mod policy;
mod reducer;
mod relay;
mod report;
mod residuals;
mod speculation;
mod summation;

pub(crate) use agreement::{Outcome, Proposal};
pub(crate) use background::Flight;
pub(crate) use contribution::{Contribution, Share};
pub(crate) use mask::LIVE;
pub(crate) use norm_ratio::NormRatio;
pub(crate) use policy::{Group, Policy, share_out};
pub(crate) use reducer::{Counts, Reducer};
pub use report::{Skip, Stats};
pub use residuals::Residuals;
pub(crate) use speculation::Delivery;
pub(crate) use summation::{Store, Summation, plans_for_gpu};
