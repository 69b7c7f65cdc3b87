//! The instructions that multiply bytes, which portable SIMD lacks.
//!
//! A value of one of these types exists only on a CPU that has its instructions.

#![allow(unsafe_code)]

#[cfg(target_arch = "aarch64")]
mod arm;
#[cfg(target_arch = "x86_64")]
mod x86;

use fearless_simd::Level;

#[cfg(target_arch = "aarch64")]
pub(super) use self::arm::{ByteKernel, DotProd, I8mm, Lanes, PairSums};
#[cfg(target_arch = "x86_64")]
pub(super) use self::x86::{Avx2, Avx512, Avx512Vnni, AvxVnni, ByteKernel, Quads, Registers};

/// The instruction sets to use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cpu {
    pub level: Level,
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    pub(super) bytes: Option<ByteKernel>,
}

impl Cpu {
    pub fn detect() -> Self {
        Self {
            level: Level::new(),
            #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
            bytes: ByteKernel::supported().next(),
        }
    }

    /// Every kernel that this CPU can run.
    #[cfg(test)]
    pub(super) fn supported() -> Vec<Self> {
        let portable = |level| Self {
            level,
            #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
            bytes: None,
        };
        let cpus = super::tests::supported_levels().into_iter().map(portable);
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        let cpus = cpus.chain(ByteKernel::supported().map(|kernel| Self {
            bytes: Some(kernel),
            ..Self::detect()
        }));
        cpus.collect()
    }
}
