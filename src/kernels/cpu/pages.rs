//! Advice to Linux about the part of some memory that fills whole huge pages. It may be refused.

#![allow(unsafe_code)]
#![allow(unused_variables, reason = "other systems do without")]

use std::mem::MaybeUninit;

/// Call it before the first write.
pub(super) fn ask_for_huge_pages<T>(memory: &mut [MaybeUninit<T>]) {
    #[cfg(target_os = "linux")]
    advise(memory, libc::MADV_HUGEPAGE);
}

/// The system may take each page when it runs short, until that page is written again.
pub(super) fn offer_back<T>(memory: &mut [MaybeUninit<T>]) {
    #[cfg(target_os = "linux")]
    advise(memory, libc::MADV_FREE);
}

#[cfg(target_os = "linux")]
fn advise<T>(memory: &mut [MaybeUninit<T>], advice: libc::c_int) {
    const HUGE_PAGE: usize = 2 << 20;
    let start = memory.as_mut_ptr().cast::<u8>();
    let skipped = start.addr().wrapping_neg() % HUGE_PAGE;
    let len = size_of_val(memory).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the range lies in `memory`, which holds no values.
        unsafe { libc::madvise(start.add(skipped).cast(), len, advice) };
    }
}
