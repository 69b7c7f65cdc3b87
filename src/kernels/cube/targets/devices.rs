//! A typical device of each target, with its compiler.

use cubecl::features::{Features, MmaConfig, Plane};
use cubecl::ir::{
    ContiguousElements, DeviceIdentity, DeviceProperties, FloatKind, HardwareProperties, IntKind,
    MemoryDeviceProperties, TargetProperties,
};
use cubecl::prelude::*;
use cubecl::profile::TimingMethod;
use cubecl::wgpu::WgslCompiler;
use cubecl::{CompilationError, Compiler, VulkanCompilationOptions, WgpuCompilationOptions};
use cubecl_cpp::cuda::mma::manual::contiguous_elements_cuda;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler, CppSupportedFeatures};
use cubecl_cpp::target::{Cuda, Hip, Metal};
use cubecl_spirv::SpirvCompiler;

/// The source, and the bytes of shared memory.
type Compiled = Result<(Vec<u8>, usize), CompilationError>;

pub(super) struct Target {
    pub name: &'static str,
    pub extension: &'static str,
    pub device: DeviceProperties,
    pub properties: TargetProperties,
    pub compile: fn(KernelDefinition) -> Compiled,
}

impl Target {
    /// An H100.
    pub fn cuda() -> Self {
        let mut device = with_plane_barrier(device(32, 227));
        device.features.matmul.mma.insert(int8_form(16, 8, 32));
        let mut properties = TargetProperties::default();
        properties.mma.contiguous_elements = ContiguousElements::new(contiguous_elements_cuda);
        Self {
            name: "cuda",
            extension: "cu",
            device,
            properties,
            compile: |kernel| {
                let supports_features = CppSupportedFeatures {
                    grid_constants: true,
                    fast_math: true,
                    dp4a: true,
                    ..Default::default()
                };
                let options = CompilationOptions {
                    supports_features,
                    ..Default::default()
                };
                from_cpp(CppCompiler::<Cuda>::default().compile(kernel, &options)?)
            },
        }
    }

    /// The same card, under CubeCL's default compiler.
    #[cfg(feature = "cuda")]
    pub fn ptx() -> Self {
        use cubecl::cuda::compiler::CudaBackend;
        use cubecl::cuda::{CudaCompilationOptions, CudaCompiler, CudaRepresentation};

        Self {
            name: "ptx",
            extension: "ptx",
            compile: |kernel| {
                let mut options = CudaCompilationOptions::default();
                options.cpp.supports_features.grid_constants = true;
                options.arch = Some(cubecl::ir::nvidia::SmArch::new(80, true));
                let compiled = CudaCompiler::new(CudaBackend::Llvm).compile(kernel, &options)?;
                let CudaRepresentation::Llvm(module) = compiled else {
                    unreachable!("LLVM was asked for")
                };
                let text = module.ptx.iter().take_while(|&&byte| byte != 0);
                let text = text.map(|&byte| byte as u8).collect();
                Ok((text, module.shared_memory_size))
            },
            ..Self::cuda()
        }
    }

    /// An Instinct card, whose planes have 64 units.
    pub fn hip() -> Self {
        Self::plain("hip", "hip", device(64, 64), |kernel| {
            let options = CompilationOptions {
                warp_size: 64,
                ..Default::default()
            };
            from_cpp(CppCompiler::<Hip>::default().compile(kernel, &options)?)
        })
    }

    pub fn msl() -> Self {
        let device = with_plane_barrier(without_f64(device(32, 32)));
        Self::plain("msl", "metal", device, |kernel| {
            from_cpp(CppCompiler::<Metal>::default().compile(kernel, &Default::default())?)
        })
    }

    pub fn spirv() -> Self {
        let device = with_plane_barrier(device(32, 48));
        Self::plain("spirv", "spv", device, |kernel| {
            let options = WgpuCompilationOptions {
                supports_u64: true,
                supports_vulkan_compiler: true,
                vulkan: VulkanCompilationOptions {
                    supports_dp4a: true,
                    // Without it, CubeCL 0.11.4 writes invalid SPIR-V for any shared memory.
                    supports_explicit_smem: true,
                    supports_uniform_standard_layout: true,
                    max_spirv_version: (1, 6),
                    max_vector_size: 4,
                    push_constant_size: 128,
                    ..Default::default()
                },
                ..Default::default()
            };
            let kernel = SpirvCompiler.compile(kernel, &options)?;
            let bytes = bytemuck::cast_slice(&kernel.assembled_module).to_vec();
            Ok((bytes, kernel.shared_size))
        })
    }

    /// A browser, with the least shared memory that WebGPU allows.
    pub fn wgsl() -> Self {
        Self::plain("wgsl", "wgsl", without_f64(device(8, 16)), |kernel| {
            let shader = WgslCompiler.compile(kernel, &Default::default())?;
            Ok((shader.to_string().into_bytes(), shader.shared_memory_size))
        })
    }

    pub fn wgsl_without_planes() -> Self {
        let mut target = Self::wgsl();
        target.name = "wgsl-without-planes";
        target.device.features.plane.clear();
        target
    }

    fn plain(
        name: &'static str,
        extension: &'static str,
        device: DeviceProperties,
        compile: fn(KernelDefinition) -> Compiled,
    ) -> Self {
        Self {
            name,
            extension,
            device,
            properties: TargetProperties::default(),
            compile,
        }
    }
}

fn from_cpp(kernel: cubecl_cpp::ComputeKernel) -> Compiled {
    Ok((kernel.to_string().into_bytes(), kernel.shared_memory_size))
}

fn int8_form(m: u32, n: u32, k: u32) -> MmaConfig {
    MmaConfig {
        a_type: ElemType::Int(IntKind::I8),
        b_type: ElemType::Int(IntKind::I8),
        cd_type: ElemType::Int(IntKind::I32),
        m,
        n,
        k,
    }
}

fn without_f64(mut device: DeviceProperties) -> DeviceProperties {
    let f64 = ElemType::Float(FloatKind::F64);
    device.features.types.elem.remove(&f64);
    device
}

fn with_plane_barrier(mut device: DeviceProperties) -> DeviceProperties {
    device.features.plane.insert(Plane::Sync);
    device
}

fn device(plane: u32, shared_kib: usize) -> DeviceProperties {
    let hardware = HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: plane,
        plane_size_max: plane,
        max_bindings: 32,
        max_shared_memory_size: shared_kib * 1024,
        max_cube_count: (65_535, 65_535, 65_535),
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1024, 64),
        num_streaming_multiprocessors: None,
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        last_level_cache_size: None,
        max_vector_size: 4,
        cube_mma_reserved_shared_memory: 0,
    };
    let identity = DeviceIdentity {
        name: "recorder".into(),
        fingerprint: "recorder".into(),
        physical: None,
    };
    let memory = MemoryDeviceProperties::new(u64::MAX, 256);
    let timing = TimingMethod::System;
    let mut device = DeviceProperties::new(Features::default(), memory, hardware, timing, identity);
    cubecl_cpp::register_supported_types(&mut device);
    device.features.plane.insert(Plane::Ops);
    device
}
