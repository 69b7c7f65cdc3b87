//! Turns each rank's tensors into their mean over all ranks: agree, then sum or skip.

mod agreement;
mod background;
mod contribution;
mod early;
mod excess;
mod forecast;
mod merger;
mod policy;
mod reducer;
mod rehearsal;
mod relay;
mod report;
mod residuals;
pub(crate) mod statistics;
mod summation;
mod zeros;

pub(crate) use agreement::{Outcome, Proposal};
pub(crate) use background::Flight;
pub(crate) use contribution::{Contribution, Share};
pub(crate) use early::Delivery;
pub(crate) use excess::Excess;
pub(crate) use forecast::Costs;
pub use forecast::{CodecForecast, Forecast};
pub(crate) use merger::Merger;
pub(crate) use policy::{Group, Policy, share_out};
pub(crate) use reducer::{Counts, Reducer};
pub use report::{Skip, Stats};
pub use residuals::Residuals;
pub(crate) use summation::Summation;
pub(crate) use zeros::LIVE;
