//! Tells a device's backend from its `Debug` text, since a variant that our build lacks has no name.

use burn::backend::DispatchDevice;

use crate::Error;

/// The error for a device that this build has no kernels for. It names the feature to turn on.
pub(crate) fn missing_backend(device: &DispatchDevice) -> Error {
    const FEATURES: [(&str, &str); 7] = [
        ("Flex", "flex"),
        ("NdArray", "ndarray"),
        ("Cube(Wgpu", "wgpu"),
        ("Cube(Metal", "metal"),
        ("Cube(Cuda", "cuda"),
        ("Cube(Hip", "rocm"),
        ("Cube(Cpu", "cpu"),
    ];
    let device = format!("{device:?}");
    match FEATURES.iter().find(|(name, _)| device.starts_with(name)) {
        Some(&(_, feature)) => Error::FeatureDisabled { feature, device },
        None => Error::unsupported(format!("burn-compress has no kernels for {device}")),
    }
}

#[cfg(all(test, any(feature = "flex", feature = "ndarray", feature = "_cube")))]
mod tests {
    use burn::tensor::Device;

    use super::*;

    #[test]
    #[allow(deprecated)]
    fn each_backend_is_recognised_by_its_printed_name() {
        let devices = [
            #[cfg(feature = "flex")]
            (Device::flex(), "flex"),
            #[cfg(feature = "ndarray")]
            (Device::ndarray(), "ndarray"),
            #[cfg(feature = "wgpu")]
            (Device::wgpu(Default::default()), "wgpu"),
            #[cfg(feature = "cuda")]
            (Device::cuda(0), "cuda"),
            #[cfg(feature = "rocm")]
            (Device::rocm(0), "rocm"),
            #[cfg(feature = "cpu")]
            (Device::cpu(), "cpu"),
        ];
        for (device, expected) in devices {
            let error = missing_backend(device.as_dispatch());
            assert!(
                matches!(error, Error::FeatureDisabled { feature, .. } if feature == expected),
                "{error}"
            );
        }
    }
}
