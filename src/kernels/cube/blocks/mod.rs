//! Products of rows with weights in blocks, which lie one row of codes and of scales per channel.

mod multiply;
mod rotated;
mod weights;

pub(crate) use multiply::multiply;
pub(crate) use weights::{decode, encode};
