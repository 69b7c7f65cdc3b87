//! Compiles every variant of every kernel for every target, with no GPU.
//!
//! If `KERNEL_SOURCES` names a folder, the results go there, for `.ci/kernels` to assemble and
//! validate with each target's own tools.

mod devices;
mod recorder;
mod variants;

use std::collections::HashSet;
use std::path::PathBuf;
use std::{env, fs};

use self::devices::Target;
use self::recorder::Recording;

fn compile_all(target: Target) {
    let folder = env::var_os("KERNEL_SOURCES").map(|root| PathBuf::from(root).join(target.name));
    if let Some(folder) = &folder {
        fs::create_dir_all(folder).unwrap();
    }
    let recording = Recording::start(target.device.clone(), target.properties.clone());
    let mut seen = HashSet::new();
    variants::launch_all(&recording.client, |variant| {
        for (number, kernel) in recording.take().into_iter().enumerate() {
            // The others are Burn's.
            if !kernel.name().starts_with("burn_compress") || !seen.insert(kernel.id()) {
                continue;
            }
            let path = kernel.name().split('<').next().unwrap();
            let name = format!("{}-{variant}-{number}", path.rsplit("::").nth(1).unwrap());
            let (source, shared_bytes) = (target.compile)(kernel.define())
                .unwrap_or_else(|error| panic!("{name} for {}: {error}", target.name));
            assert!(
                shared_bytes <= target.device.hardware.max_shared_memory_size,
                "{name} takes {shared_bytes} bytes of shared memory on {}",
                target.name
            );
            if let Some(folder) = &folder {
                let file = format!("{name}.{shared_bytes}.{}", target.extension);
                fs::write(folder.join(file), source).unwrap();
            }
        }
    });
    assert!(!seen.is_empty());
}

#[test]
fn cuda() {
    compile_all(Target::cuda());
}

#[test]
#[cfg(feature = "cuda")]
fn cuda_through_llvm() {
    compile_all(Target::ptx());
}

#[test]
fn hip() {
    compile_all(Target::hip());
}

#[test]
fn msl() {
    compile_all(Target::msl());
}

#[test]
fn spirv() {
    compile_all(Target::spirv());
}

#[test]
fn wgsl() {
    compile_all(Target::wgsl());
}

#[test]
fn wgsl_without_planes() {
    compile_all(Target::wgsl_without_planes());
}
