//! Rounds lines of floats to int8 after a [`Rotation`](crate::layout::Rotation). The products are
//! those of `matmul`.

mod block;
mod decode;
mod encode;
mod matrix;
mod terms;

pub(crate) use decode::decode;
pub(crate) use encode::{Role, encode};
pub(crate) use terms::{mean_magnitudes, weight_terms};
