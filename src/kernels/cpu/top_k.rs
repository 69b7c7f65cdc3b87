//! Selects into sparse records, and scatters them back, for whole tensors.

use fearless_simd::{Level, dispatch, prelude::*};

use super::bf16::round_to_bf16;
use super::range::Input;
use super::select::{add_and_group, gather, keep_largest, key_of, kth_largest};
use super::tasks::{self, TASK_LEN, decoding_groups, encoding_groups};
use super::vector::Real;
use crate::layout::{Columns, SparseFormat, ValueFormat, WriteMode};

/// Selects from `scale * values + addend`, leaves the rest in `values` and returns the records.
pub(crate) fn top_k<T: Real>(
    level: Level,
    values: &mut [T],
    input: Input<T>,
    columns: &Columns,
    format: SparseFormat,
) -> Vec<u32> {
    let mut records = vec![0; format.words(columns)];
    let words = |len| format.record_words(len);
    let groups = encoding_groups(columns, words, input.addend, values, &mut records);
    tasks::run(
        input.addend.len(),
        groups,
        |(len, addend, residual, records)| {
            let input = Input { addend, ..input };
            if len <= TASK_LEN {
                dispatch!(level, simd => select_short(simd, input, residual, records, len, format));
            } else {
                // So long a column is a group of its own.
                let chosen = select_long(level, input, residual, format.entries(len));
                write_record(&chosen, residual, records, format);
            }
        },
    );
    records
}

#[inline(always)]
fn select_short<S: Simd, T: Real>(
    simd: S,
    input: Input<T>,
    residual: &mut [T],
    records: &mut [u32],
    len: usize,
    format: SparseFormat,
) {
    let (k, mut keys, mut chosen) = (format.entries(len), Vec::new(), Vec::new());
    let records = records.chunks_exact_mut(format.record_words(len));
    for (column, (values, record)) in residual.chunks_exact_mut(len).zip(records).enumerate() {
        keys.clear();
        chosen.clear();
        add_and_group(
            simd,
            input.part(column * len, len),
            values,
            2 * k,
            &mut keys,
        );
        let bound = kth_largest::<S, T>(simd, &mut keys, k);
        gather(simd, values, 0, (bound, k), &mut chosen);
        keep_largest(simd, values, k, &mut chosen, &mut keys);
        write_record(&chosen, values, record, format);
    }
}

/// The same steps, with threads sharing the two passes.
fn select_long<T: Real>(level: Level, input: Input<T>, values: &mut [T], k: usize) -> Vec<u32> {
    let len = values.len();
    let groups = (2 * k).div_ceil(len / TASK_LEN);
    let maxima = tasks::run(
        len,
        values.chunks_mut(TASK_LEN).enumerate(),
        |(index, part)| {
            let (input, mut maxima) = (input.part(index * TASK_LEN, part.len()), Vec::new());
            dispatch!(level, simd => add_and_group(simd, input, part, groups, &mut maxima));
            maxima
        },
    );
    let mut keys = maxima.concat();
    let bound = dispatch!(level, simd => kth_largest::<_, T>(simd, &mut keys, k));

    let candidates = tasks::run(len, values.chunks(TASK_LEN).enumerate(), |(index, part)| {
        let mut candidates = Vec::new();
        dispatch!(level, simd => gather(simd, part, index * TASK_LEN, (bound, k), &mut candidates));
        candidates
    });
    let mut chosen = candidates.concat();
    dispatch!(level, simd => keep_largest(simd, values, k, &mut chosen, &mut keys));
    chosen
}

/// Moves the chosen values into a zeroed record, all but their rounding error.
#[inline(always)]
fn write_record<T: Real>(
    chosen: &[u32],
    values: &mut [T],
    record: &mut [u32],
    format: SparseFormat,
) {
    let limit = T::of(format.values.largest().into());
    let narrow = |value: T| -> f32 {
        if value.is_finite() {
            value.max(-limit).min(limit).as_()
        } else {
            value.as_()
        }
    };
    let mut largest = 0.0;
    if format.values.is_scaled() {
        let key = chosen
            .iter()
            .map(|&index| key_of(values[index as usize]))
            .max();
        largest = narrow(bytemuck::cast(key.unwrap_or_default()));
        record[0] = f32::to_bits(largest);
    }
    let stream = &mut record[format.values.header_words()..];
    let mut position = 0;
    let mut push = |field: u32, bits: usize| {
        let shifted = u64::from(field) << (position % 32);
        stream[position / 32] |= shifted as u32;
        if let Some(next) = stream.get_mut(position / 32 + 1) {
            *next |= (shifted >> 32) as u32;
        }
        position += bits;
    };
    let index_bits = SparseFormat::index_bits(values.len());
    for &index in chosen {
        let value = &mut values[index as usize];
        let single = narrow(*value);
        let code = match format.values {
            ValueFormat::F32 => single.to_bits(),
            ValueFormat::Bf16 if single.is_nan() => f32::NAN.to_bits() >> 16,
            ValueFormat::Bf16 => round_to_bf16(single).into(),
            scaled => {
                let steps = (single / largest * scaled.top()).round_ties_even() as i32;
                steps as u32 & ((1 << scaled.bits()) - 1)
            }
        };
        *value -= T::of(format.value_of(code, largest).into());
        push(index, index_bits);
        push(code, format.values.bits());
    }
}

/// Scatters `records` over, or onto, `values`. The work follows the entries, but for the zeroing.
pub(crate) fn scatter<T: Real>(
    records: &[u32],
    values: &mut [T],
    columns: &Columns,
    format: SparseFormat,
    mode: WriteMode,
) {
    let groups = decoding_groups(columns, |len| format.record_words(len), records, values);
    let work = match mode {
        WriteMode::Overwrite => columns.values(),
        WriteMode::Add => 8 * format.words(columns),
    };
    tasks::run(work, groups, |(len, records, values)| {
        if mode == WriteMode::Overwrite {
            values.fill(T::zero());
        }
        let records = records.chunks_exact(format.record_words(len));
        for (record, values) in records.zip(values.chunks_exact_mut(len)) {
            for (index, value) in format.read(|word| record[word], len) {
                values[index] += T::of(value.into());
            }
        }
    });
}
