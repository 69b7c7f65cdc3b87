//! What a transformer does between its linear layers: in our kernels for inference on Flex, and else in
//! Burn's ops.

mod activation;
mod attention;
mod groups;
mod rows;

#[cfg(feature = "flex")]
use burn::{backend::DispatchDevice, tensor::DType, tensor::Tensor};

pub(crate) use activation::Activation;
pub(crate) use attention::{Attention, Masks};
pub(crate) use groups::in_groups_of_sequences;
pub(crate) use rows::{normalise_rms, rotate_halves};

#[cfg(feature = "flex")]
fn has_kernels<const D: usize>(tensor: &Tensor<D>) -> bool {
    tensor.dtype() == DType::F32 && is_plain_flex(tensor)
}

#[cfg(feature = "flex")]
fn is_plain_flex<const D: usize>(tensor: &Tensor<D>) -> bool {
    matches!(tensor.device().as_dispatch(), DispatchDevice::Flex(_))
        && !tensor.is_autodiff()
        && !tensor.dims().contains(&0)
}
