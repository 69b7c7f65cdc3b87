//! Counts the weights that are not zero.

use fearless_simd::{Level, dispatch};

use super::strip::Matrix;
use crate::kernels::cpu::tasks::{self, TASK_LEN};

/// A count for each row, and then for each column.
pub(crate) fn count_nonzero(level: Level, matrix: Matrix) -> Vec<f32> {
    let (values, columns) = (matrix.values, matrix.columns());
    let (lines, len) = match matrix.is_transposed {
        true => (columns, matrix.rows),
        false => (matrix.rows, columns),
    };
    let mut along = vec![0.0; lines];
    let group = lines.div_ceil(tasks::wanted(values.len()));
    let group = group.max(TASK_LEN / len);
    let bands = values.chunks(group * len).zip(along.chunks_mut(group));
    let zeros = tasks::run(values.len(), bands, |(band, counts)| {
        let mut zeros = vec![0u32; len];
        dispatch!(level, _simd => for (line, count) in band.chunks(len).zip(counts) {
            *count = (len - add_zeros(line, &mut zeros)) as f32;
        });
        zeros
    });
    let mut across = vec![lines as u32; len];
    for zeros in zeros {
        (across.iter_mut().zip(zeros)).for_each(|(count, zeros)| *count -= zeros);
    }
    let across = Vec::from_iter(across.into_iter().map(|count| count as f32));
    match matrix.is_transposed {
        true => [across, along].concat(),
        false => [along, across].concat(),
    }
}

/// Adds one at the place of each zero, and returns their number.
#[inline(always)]
fn add_zeros(line: &[f32], zeros: &mut [u32]) -> usize {
    let count: u32 = line.iter().map(|&value| u32::from(value == 0.0)).sum();
    // Most lines have none, and are read only once.
    if count > 0 {
        for (zeros, &value) in zeros.iter_mut().zip(line) {
            *zeros += u32::from(value == 0.0);
        }
    }
    count as usize
}
