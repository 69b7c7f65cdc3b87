//! The devices behind --device.

use anyhow::{Result, bail};
use burn::tensor::Device;
use clap::ValueEnum;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Backend {
    Flex,
    Ndarray,
    Wgpu,
    Cuda,
}

impl Backend {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// The devices for the workers to share out.
    pub fn devices(self) -> Result<Vec<Device>> {
        #[allow(unreachable_patterns, reason = "reachable unless every feature is on")]
        let devices: Option<Vec<Device>> = match self {
            #[cfg(feature = "flex")]
            Self::Flex => Some(vec![Device::flex()]),
            #[cfg(feature = "ndarray")]
            #[allow(deprecated)]
            Self::Ndarray => Some(vec![Device::ndarray()]),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => Some(wgpu_devices()),
            #[cfg(feature = "cuda")]
            Self::Cuda => Some(Device::enumerate(burn::tensor::DeviceType::Cuda).into_vec()),
            _ => None,
        };
        let name = self.name();
        match devices {
            None => bail!("--device {name} needs a build with `--features {name}`"),
            Some(devices) if devices.is_empty() => bail!("no {name} device was found"),
            Some(devices) => Ok(devices),
        }
    }
}

/// The discrete GPUs, or else the best adapter. A slower adapter would hold the others up.
#[cfg(feature = "wgpu")]
fn wgpu_devices() -> Vec<Device> {
    use burn::tensor::{DeviceKind, DeviceType};

    let all = Device::enumerate(DeviceType::Wgpu);
    let discrete = (0..).map(|index| Device::wgpu(DeviceKind::DiscreteGpu(index)));
    let discrete: Vec<_> = discrete.take_while(|device| all.contains(device)).collect();
    if discrete.is_empty() && !all.is_empty() {
        vec![Device::wgpu(DeviceKind::DefaultDevice)]
    } else {
        discrete
    }
}
