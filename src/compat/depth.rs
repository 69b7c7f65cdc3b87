//! Burn's backward pass goes from the deepest node to the shallowest, and shows a node's depth only in print.
//! The test `gathers_come_back_in_one_order_whatever_their_depths` pins both.

use burn::backend::autodiff::ops::NodeGuard;

/// The length of the longest chain of ops that leads to the node.
pub(crate) fn depth_of(node: &NodeGuard) -> usize {
    let text = format!("{node:?}");
    let digits = text
        .split_once("order: ")
        .and_then(|(_, rest)| rest.split(',').next());
    digits
        .and_then(|digits| digits.parse().ok())
        .expect("Burn prints a node's order")
}
