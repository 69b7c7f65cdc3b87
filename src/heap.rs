//! Stops glibc from giving a step's temporaries back to the system, for programs that ask.

use std::hint::black_box;

/// Just under the largest block that glibc learns from.
const BLOCK_BYTES: usize = (32 << 20) - (128 << 10);

/// Makes glibc keep up to 64 MB of freed memory in each heap, for the rest of the process. Call it
/// once, at the start of a program that trains on a CPU.
///
/// Burn's optimizers make three or more temporaries of a tensor's size. glibc gives them back to the
/// system, so the next step faults their pages in again, and all ranks wait for the one that does.
///
/// Limits that you set in `GLIBC_TUNABLES` stay as they are. With another allocator it does nothing.
pub fn keep_freed_memory() {
    if cfg!(all(target_os = "linux", target_env = "gnu")) {
        // glibc keeps twice as much as the largest block that it has freed.
        let mut block = Vec::<u8>::new();
        // It is only a hint, so it may fail.
        let _ = block.try_reserve_exact(BLOCK_BYTES);
        black_box(block);
    }
}
