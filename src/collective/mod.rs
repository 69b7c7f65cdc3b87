//! Turns each rank's tensors into their mean over all ranks.
//!
//! A `Contribution` becomes a `Proposal`, the ranks agree on a `Summation`, and the `Reducer` starts
//! and finishes that. The `Relay` carries its messages.

mod agreement;
mod clipper;
mod contribution;
mod limits;
mod mask;
mod packed;
mod pending;
mod policy;
mod reducer;
mod relay;
mod report;
mod residuals;
mod shares;
mod speculation;
mod store;
mod summation;

pub(crate) use agreement::{Outcome, Proposal, refuse_undeclared};
pub(crate) use clipper::{Clipper, Unit};
pub(crate) use contribution::{Contribution, Replacement, Share};
pub(crate) use mask::NonzeroMask;
pub(crate) use packed::PackedResiduals;
pub(crate) use pending::{PendingSum, Start};
pub(crate) use policy::{Group, Policy, share_out};
pub(crate) use reducer::{Counts, Reducer, ReducerState};
pub use report::{Skip, Stats};
pub use residuals::Residuals;
pub(crate) use shares::Shares;
pub(crate) use speculation::{Delivery, Speculation};
pub(crate) use store::ResidualStore;
pub(crate) use summation::{Summation, plans_for_gpu, sum_exactly};
