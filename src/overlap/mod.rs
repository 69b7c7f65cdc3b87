//! Sends gradients while the backward pass is still making the others.

mod ready;
mod sender;

pub(crate) use sender::Overlap;
