//! Keeps memory busy while the CPU computes.
//!
//! A column is worked on in the cache, so the hardware's prefetcher sees no misses and idles. The
//! first pass over a column therefore asks for the next one's input, and the second pass for its
//! residual. At 1 bit the second pass is too short to hide that, so the first asks for both. The
//! integer products do likewise for their next row, weights and output.

#![allow(unsafe_code)]

/// How far a single pass looks ahead, since the hardware's prefetcher starts afresh on each page.
pub(super) const PAGE_BYTES: usize = 4096;

/// Asks for the cache line at `address`, which need not exist.
#[inline(always)]
#[allow(unused_variables, reason = "other CPUs do without")]
pub(super) fn prefetch<T>(address: *const T) {
    let address = address.cast::<i8>();
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, whatever the address, and changes no register or memory.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
