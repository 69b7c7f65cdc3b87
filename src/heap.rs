//! Stops glibc from giving a step's temporaries back to the system.
//!
//! Burn's optimizers make three or more temporaries of a tensor's size. glibc shrinks the heap once
//! twice its largest block so far lies free at the top, so the next step faults those pages in
//! again. Ranks do that on different steps, and all wait for the one that does.

use std::hint::black_box;
use std::sync::Once;

/// Just under the largest block that glibc learns from.
const BLOCK_BYTES: usize = (32 << 20) - (128 << 10);

/// Frees one untouched block, after which glibc keeps up to twice as much. Limits that the user has
/// set stay as they are.
pub(crate) fn keep_freed_memory() {
    static ONCE: Once = Once::new();
    if cfg!(all(target_os = "linux", target_env = "gnu")) {
        ONCE.call_once(|| {
            let mut block = Vec::<u8>::new();
            // It is only a hint, so it may fail.
            let _ = block.try_reserve_exact(BLOCK_BYTES);
            black_box(block);
        });
    }
}
