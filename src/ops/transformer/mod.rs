//! What a transformer does between its linear layers: in our kernels for inference on Flex, and else in
//! Burn's ops.

mod attention;
mod groups;
mod rows;

pub(crate) use attention::{Attention, Masks};
pub(crate) use groups::in_groups_of_sequences;
pub(crate) use rows::{activate, activate_and_multiply, normalise_rms, rotate_halves};

#[cfg(feature = "flex")]
fn has_kernels<const D: usize>(tensor: &burn::tensor::Tensor<D>) -> bool {
    matches!(
        tensor.device().as_dispatch(),
        burn::backend::DispatchDevice::Flex(_)
    ) && !tensor.is_autodiff()
        && tensor.dtype() == burn::tensor::DType::F32
        && !tensor.dims().contains(&0)
}
