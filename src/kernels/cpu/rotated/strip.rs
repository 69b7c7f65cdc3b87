//! Copies a few columns of a matrix into the cache, where several passes over them cost little.
//!
//! They cannot be worked on where they lie: rows that are a power of two apart share a few cache sets.

use std::ops::Range;
use std::sync::Mutex;

use super::vectors::Lanes;
use crate::kernels::cpu::panels::LANES;
use crate::kernels::cpu::prefetch::prefetch;

/// The panels of a strip. Fewer would leave memory idle, and more would not fit the cache.
pub(super) const PANELS: usize = 4;
pub(super) const WIDTH: usize = PANELS * LANES;
/// How many rows ahead a strip's cache lines are asked for.
const AHEAD: usize = 16;

/// One row of a strip.
pub(super) type StripRow = [Lanes; PANELS];

#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub values: &'a [f32],
    pub rows: usize,
    /// Whether each column lies in one piece, and not each row.
    pub is_transposed: bool,
}

impl Matrix<'_> {
    pub(super) fn columns(self) -> usize {
        self.values.len() / self.rows
    }

    /// Fills `strip` with `columns` of the rows from `first`, and with zeros beyond those.
    #[inline(always)]
    pub(super) fn read(self, first: usize, columns: Range<usize>, strip: &mut [StripRow]) {
        let (strip, beyond) = strip.split_at_mut(strip.len().min(self.rows - first));
        beyond.fill(StripRow::default());
        if self.is_transposed {
            if columns.len() < WIDTH {
                strip.fill(StripRow::default());
            }
            return self.read_transposed(first, columns, strip);
        }
        let (stride, start) = (self.columns(), first * self.columns() + columns.start);
        let rows = strip
            .iter_mut()
            .zip(self.values.get(start..).unwrap_or_default().chunks(stride));
        // One loop for both widths would call the C library for every row.
        if columns.len() < WIDTH {
            return rows.for_each(|(row, values)| *row = across(&values[..columns.len()]));
        }
        for (row, values) in rows {
            // A strip that starts within a cache line reaches into one more.
            for line in 0..=PANELS {
                prefetch(values.as_ptr().wrapping_add(AHEAD * stride + line * LANES));
            }
            bytemuck::cast_slice_mut(row).copy_from_slice(&values[..WIDTH]);
        }
    }

    #[inline(always)]
    fn read_transposed(self, first: usize, columns: Range<usize>, strip: &mut [StripRow]) {
        for (band, rows) in strip.chunks_mut(LANES).enumerate() {
            for (place, column) in columns.clone().enumerate() {
                let values = &self.values[column * self.rows + first + band * LANES..];
                prefetch(values.as_ptr().wrapping_add(2 * LANES));
                for (row, &value) in rows.iter_mut().zip(values) {
                    row[place / LANES].0[place % LANES] = value;
                }
            }
        }
    }
}

/// The strips that tasks have finished with, so that each thread fills only one with zeros.
#[derive(Default)]
pub(super) struct Strips(Mutex<Vec<Vec<StripRow>>>);

impl Strips {
    /// `work` gets a strip of `rows` rows, with any values.
    pub fn with<T>(&self, rows: usize, work: impl FnOnce(&mut [StripRow]) -> T) -> T {
        let spare = || self.0.lock().expect("no work is done under the lock");
        let mut strip = spare().pop().unwrap_or_default();
        strip.resize(rows, StripRow::default());
        let result = work(&mut strip);
        spare().push(strip);
        result
    }
}

/// A value for each of a strip's columns, filled up with zeros.
#[inline(always)]
pub(super) fn across(values: &[f32]) -> StripRow {
    let mut row = StripRow::default();
    bytemuck::cast_slice_mut(&mut row)[..values.len()].copy_from_slice(values);
    row
}
