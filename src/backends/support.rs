//! Turns what would panic inside Burn's dispatch into an error that names the remedy.

use burn::backend::DispatchDevice;
use burn::tensor::{Device, Tensor};

#[cfg(feature = "_cube")]
use crate::Error;
use crate::Result;
use crate::compat::missing_backend;
use crate::layout::Precision;

/// CubeCL kernels index with 32 bits, and their scratch can have four entries per value.
#[cfg(feature = "_cube")]
const CUBE_LEN_LIMIT: usize = 1 << 30;

/// The kernels of `device` take fewer values than this.
pub(crate) fn len_limit(device: &Device) -> usize {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "_cube")]
        DispatchDevice::Cube(_) => CUBE_LEN_LIMIT,
        _ => usize::MAX,
    }
}

/// Whether `device` runs CubeCL's kernels, where each launch and each wait has a price.
pub(crate) fn is_gpu(device: &Device) -> bool {
    len_limit(device) < usize::MAX
}

/// Whether both tensors are known to view the same memory. It reads no values.
#[cfg_attr(not(feature = "flex"), allow(unused_variables))]
pub(crate) fn share_memory(tensors: [&Tensor<1>; 2]) -> bool {
    #[cfg(feature = "flex")]
    {
        use burn::backend::{BackendTensor, DispatchTensorKind::Flex};
        let kinds = tensors.map(|tensor| tensor.clone().into_dispatch().kind);
        if let [Flex(BackendTensor::Float(a)), Flex(BackendTensor::Float(b))] = kinds {
            return std::ptr::eq(a.bytes(), b.bytes()) && a.layout() == b.layout();
        }
    }
    false
}

/// Checks that this build has kernels for `len` values on `device`.
#[cfg_attr(not(feature = "_cube"), allow(unused_variables))]
pub(crate) fn check_support(device: &Device, precision: Precision, len: usize) -> Result<()> {
    let device = device.clone().without_autodiff();
    match device.as_dispatch() {
        #[cfg(feature = "flex")]
        DispatchDevice::Flex(_) => Ok(()),
        #[cfg(feature = "ndarray")]
        DispatchDevice::NdArray(_) => Ok(()),
        #[cfg(feature = "_cube")]
        DispatchDevice::Cube(_) => check_cube(&device, precision, len),
        other => Err(missing_backend(other)),
    }
}

#[cfg(feature = "_cube")]
fn check_cube(device: &Device, precision: Precision, len: usize) -> Result<()> {
    if len >= CUBE_LEN_LIMIT {
        let reason = format!("it has {len} values, and the GPU kernels take fewer than 2^30");
        return Err(Error::unsupported(reason));
    }
    let needed = [precision.float(), precision.word()];
    match needed.iter().find(|&&dtype| !device.supports_dtype(dtype)) {
        Some(dtype) => Err(Error::unsupported(format!(
            "{device:?} has no {}",
            dtype.name()
        ))),
        None => Ok(()),
    }
}
