//! Adds uncompressed payloads.

use fearless_simd::{Level, dispatch};

use super::tasks::{self, TASK_LEN};
use super::vector::Real;

/// The sum of the consecutive rows of `len` values, from the first to the last.
pub(crate) fn add_rows<T: Real>(level: Level, rows: &[T], len: usize) -> Vec<T> {
    let (first, others) = rows.split_at(len);
    let mut sums = first.to_vec();
    let parts = sums.chunks_mut(TASK_LEN).enumerate();
    tasks::run(rows.len(), parts, |(index, sums)| {
        for row in others.chunks_exact(len) {
            dispatch!(level, _simd => add(sums, &row[index * TASK_LEN..]));
        }
    });
    sums
}

/// The compiler vectorises it for the instruction set that `dispatch!` selects.
#[inline(always)]
fn add<T: Real>(sums: &mut [T], row: &[T]) {
    for (sum, &value) in sums.iter_mut().zip(row) {
        *sum += value;
    }
}
