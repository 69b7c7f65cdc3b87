//! Turns floats into symmetric integer codes: inputs by rows, and weights by columns.
//!
//! The inner loops have no branches, so the compiler vectorises them for the instruction set that
//! `dispatch!` selects.

use fearless_simd::{Level, dispatch};
use num_traits::{Float, ToPrimitive};

use super::panels::{LANES, Panels, Step, flipped_bits};
use super::prefetch::prefetch;
use super::select::key_of;
use super::tasks::{self, TASK_LEN};
use super::vector::{Real, Word};
use crate::layout::{Encoding, Width};

/// The columns of a task: enough of each row for the hardware's prefetcher to follow.
const TASK_COLUMNS: usize = 16 * LANES;

/// The values between two requests for the next row.
const STRETCH: usize = 128;

/// Encodes rows of `len` values. Returns their padded words, and a scale for each.
pub(crate) fn encode_rows<T: Real>(
    level: Level,
    values: &[T],
    len: usize,
    encoding: Encoding,
) -> (Vec<i32>, Vec<T>) {
    let rule = Rule::new(level, values, encoding);
    let (rows, row_words) = (values.len() / len, encoding.width().row_words(len));
    let (mut words, mut scales) = (vec![0; rows * row_words], vec![T::of(0.0); rows]);
    let task_rows = TASK_LEN.div_ceil(len);
    let outputs = (words.chunks_mut(task_rows * row_words)).zip(scales.chunks_mut(task_rows));
    let parts = values.chunks(task_rows * len).zip(outputs);
    tasks::run(values.len(), parts, |(values, (words, scales))| {
        let rows = values.chunks(len).zip(words.chunks_mut(row_words));
        for ((row, words), scale) in rows.zip(scales) {
            *scale = dispatch!(level, _simd => encode_row(row, rule, words));
        }
    });
    (words, scales)
}

/// Encodes each column of a row-major matrix, straight into panels. Returns those and the scales.
pub(crate) fn encode_columns<T: Real>(
    level: Level,
    values: &[T],
    columns: usize,
    encoding: Encoding,
) -> (Panels, Vec<T>) {
    let rule = Rule::new(level, values, encoding);
    let panel_steps = encoding.width().row_words(values.len() / columns);
    let mut packed = Panels::zeros(columns, panel_steps, encoding.width());
    let mut scales = vec![T::of(0.0); columns];
    let panels = packed
        .steps()
        .chunks_mut(TASK_COLUMNS / LANES * panel_steps);
    let parts = panels.zip(scales.chunks_mut(TASK_COLUMNS)).enumerate();
    tasks::run(values.len(), parts, |(task, (panels, scales))| {
        let values = &values[task * TASK_COLUMNS..];
        dispatch!(level, _simd => encode_panels(values, columns, rule, panels, scales));
    });
    (packed, scales)
}

#[derive(Clone, Copy)]
struct Rule<T: Real> {
    width: Width,
    top: T,
    /// The whole matrix's largest magnitude, if it has one scale.
    shared: Option<Word<T>>,
}

impl<T: Real> Rule<T> {
    fn new(level: Level, values: &[T], encoding: Encoding) -> Self {
        let is_whole = matches!(encoding, Encoding::Whole { .. });
        Self {
            width: encoding.width(),
            top: T::of(encoding.top()),
            shared: is_whole.then(|| dispatch!(level, _simd => largest(values))),
        }
    }
}

/// The factor is zero if the codes are to be, and the scale is NaN if a value is not finite.
#[inline(always)]
pub(super) fn factor_and_scale<T: Real>(largest: Word<T>, top: T) -> (T, T) {
    let (largest, zero) = (bytemuck::cast::<_, T>(largest), T::of(0.0));
    if !Float::is_finite(largest) {
        return (zero, T::nan());
    }
    if largest == zero {
        return (zero, zero);
    }
    // The floor keeps the factor finite and the scale normal.
    let factor = top / Float::max(largest, top * T::min_positive_value());
    (factor, T::of(1.0) / factor)
}

/// As a bit pattern, which orders NaN above everything.
#[inline(always)]
fn largest<T: Real>(values: &[T]) -> Word<T> {
    let mut largest = Word::<T>::default();
    for &value in values {
        largest = Ord::max(largest, key_of(value));
    }
    largest
}

/// The code in two's complement, in the low 16 bits.
#[inline(always)]
fn code<T: Real>(value: T, factor: T) -> u32 {
    let shifted = Float::round(value * factor) + T::WHOLE * T::of(1.5);
    let word = bytemuck::cast::<_, Word<T>>(shifted);
    word.to_u64().unwrap_or_default() as u32
}

#[inline(always)]
fn encode_row<T: Real>(row: &[T], rule: Rule<T>, words: &mut [i32]) -> T {
    let largest = match rule.shared {
        Some(shared) => shared,
        None => largest(row),
    };
    let (factor, scale) = factor_and_scale(largest, rule.top);
    match rule.width {
        _ if factor == T::of(0.0) => {}
        Width::I8 => {
            encode_values(
                row,
                bytemuck::cast_slice_mut(words),
                #[inline(always)]
                |value| code(value, factor) as u8,
            );
        }
        Width::I16 => {
            encode_values(
                row,
                bytemuck::cast_slice_mut(words),
                #[inline(always)]
                |value| code(value, factor) as u16,
            );
        }
    }
    scale
}

/// This pass finds its row in the cache, so it asks for the next one meanwhile.
#[inline(always)]
fn encode_values<T: Copy, C>(row: &[T], codes: &mut [C], code: impl Fn(T) -> C) {
    for (codes, values) in codes.chunks_mut(STRETCH).zip(row.chunks(STRETCH)) {
        for line in (0..STRETCH).step_by(64 / size_of::<T>()) {
            prefetch(values.as_ptr().wrapping_add(row.len() + line));
        }
        for (slot, &value) in codes.iter_mut().zip(values) {
            *slot = code(value);
        }
    }
}

/// Encodes the first `scales.len()` columns of `values`, whose rows are `stride` apart.
#[inline(always)]
fn encode_panels<T: Real>(
    values: &[T],
    stride: usize,
    rule: Rule<T>,
    panels: &mut [Step],
    scales: &mut [T],
) {
    let columns = scales.len();
    let mut largest = [rule.shared.unwrap_or_default(); TASK_COLUMNS];
    if rule.shared.is_none() {
        for row in values.chunks(stride) {
            for (largest, &value) in largest.iter_mut().zip(&row[..columns]) {
                *largest = Ord::max(*largest, key_of(value));
            }
        }
    }
    let mut factors = [T::of(0.0); TASK_COLUMNS];
    for column in 0..columns {
        (factors[column], scales[column]) = factor_and_scale(largest[column], rule.top);
    }

    let panel_steps = panels.len() / columns.div_ceil(LANES);
    let (bits, mask) = (rule.width.bits(), u32::MAX >> (32 - rule.width.bits()));
    for (step, rows) in values.chunks(stride * rule.width.per_word()).enumerate() {
        let mut words = [flipped_bits(rule.width); TASK_COLUMNS];
        for (slot, row) in rows.chunks(stride).enumerate() {
            for ((word, &factor), &value) in words.iter_mut().zip(&factors).zip(&row[..columns]) {
                let mask = if factor == T::of(0.0) { 0 } else { mask };
                *word ^= ((code(value, factor) & mask) << (slot * bits)) as i32;
            }
        }
        for (panel, words) in panels.chunks_mut(panel_steps).zip(words.as_chunks().0) {
            panel[step] = *words;
        }
    }
}
