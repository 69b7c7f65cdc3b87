//! Quantizes and unquantizes whole tensors.
//!
//! A short column is finished while it is in the cache, so memory is crossed once. A long one is
//! cut into tiles that threads share.

use fearless_simd::{Level, dispatch, prelude::*};

use super::interleave::{pack, unpack};
use super::levels::{Codes, Levels, fit_vectors};
use super::range::{Input, bounds, merge, summarize};
use super::tasks::{self, decoding_groups, encoding_groups, tiles};
use super::vector::{MAX_LANES, Real, Word};
use crate::layout::{Columns, RecordFormat, Statistic, WriteMode};

/// Values in a tile. With their codes they fit any L2 cache.
const TILE_LEN: usize = 1 << 14;

/// Quantizes `scale * values + addend`, leaves the error in `values` and returns the records.
pub(crate) fn quantize<T: Real>(
    level: Level,
    values: &mut [T],
    input: Input<T>,
    columns: &Columns,
    format: RecordFormat,
    statistic: Statistic,
) -> Vec<Word<T>> {
    let mut records = vec![Word::<T>::default(); format.words(columns)];
    let words = |len| format.record_words(len);
    let groups = encoding_groups(columns, words, input.addend, values, &mut records);
    tasks::run(
        input.addend.len(),
        groups,
        |(len, addend, residual, records)| {
            let input = Input { addend, ..input };
            let records = records.chunks_exact_mut(format.record_words(len));
            let group = residual.chunks_exact_mut(len).zip(records).enumerate();
            let group = group
                .map(|(index, (values, record))| (input.part(index * len, len), values, record));
            if len <= TILE_LEN {
                dispatch!(level, simd => quantize_short(simd, group, len, format, statistic));
            } else {
                group.for_each(|column| quantize_long(level, column, format, statistic));
            }
        },
    );
    records
}

/// A column's input, residual and record.
type Column<'a, T> = (Input<'a, T>, &'a mut [T], &'a mut [Word<T>]);

#[inline(always)]
fn quantize_short<'a, S: Simd, T: Real>(
    simd: S,
    columns: impl Iterator<Item = Column<'a, T>>,
    len: usize,
    format: RecordFormat,
    statistic: Statistic,
) {
    let words = format.code_words(len);
    let slots = len.div_ceil(words);
    let is_packed = fit_vectors::<S, T>(len, words);
    let mut codes = code_buffer::<T>(slots * words);
    for (input, values, record) in columns {
        let bounds = bounds(
            len,
            statistic,
            format,
            #[inline(always)]
            |is_first, statistic, threshold| {
                summarize(
                    simd,
                    is_first.then_some(input),
                    values,
                    statistic,
                    threshold,
                )
            },
        );
        let packed = write_bounds(record, bounds);
        let levels = Levels::new(format, bounds);
        if is_packed {
            levels.encode(
                simd,
                statistic,
                values,
                Codes::Packed {
                    words: packed,
                    bits: format.bits,
                },
            );
        } else {
            levels.encode(simd, statistic, values, Codes::Loose(&mut codes));
            codes[len..slots * words].fill(Default::default());
            pack::<S, T>(simd, &codes, format.bits, slots, packed);
        }
    }
}

fn quantize_long<T: Real>(
    level: Level,
    (input, values, record): Column<T>,
    format: RecordFormat,
    statistic: Statistic,
) {
    let len = values.len();
    let bounds = bounds(len, statistic, format, |is_first, statistic, threshold| {
        let parts = values.chunks_mut(TILE_LEN).enumerate();
        let summaries = tasks::run(len, parts, |(index, part)| {
            let input = is_first.then(|| input.part(index * TILE_LEN, part.len()));
            dispatch!(level, simd => summarize(simd, input, part, statistic, threshold))
        });
        let merged = summaries.into_iter().reduce(|a, b| merge(statistic, a, b));
        merged.unwrap_or_default()
    });

    let packed = write_bounds(record, bounds);
    let levels = Levels::new(format, bounds);
    let tile_words = TILE_LEN / format.slots();
    let tiles = tiles(values, packed.len(), tile_words).zip(packed.chunks_mut(tile_words));
    tasks::run(len, tiles, |(tile, packed)| {
        let (slots, words) = (tile.len(), packed.len());
        let mut codes = code_buffer::<T>(slots * words);
        dispatch!(level, simd => {
            for (slot, values) in tile.into_iter().enumerate() {
                let codes = &mut codes[slot * words..];
                levels.encode(simd, statistic, values, Codes::Loose(codes));
                codes[values.len()..words].fill(Default::default());
            }
            pack::<_, T>(simd, &codes, format.bits, slots, packed);
        });
    });
}

/// Decodes `records` over, or onto, `values`.
pub(crate) fn unquantize<T: Real>(
    level: Level,
    records: &[Word<T>],
    values: &mut [T],
    columns: &Columns,
    format: RecordFormat,
    mode: WriteMode,
) {
    let groups = decoding_groups(columns, |len| format.record_words(len), records, values);
    tasks::run(columns.values(), groups, |(len, records, values)| {
        let records = records.chunks_exact(format.record_words(len));
        let group = records.zip(values.chunks_exact_mut(len));
        if len <= TILE_LEN {
            dispatch!(level, simd => unquantize_short(simd, group, len, format, mode));
        } else {
            group.for_each(|(record, values)| unquantize_long(level, record, values, format, mode));
        }
    });
}

#[inline(always)]
fn unquantize_short<'a, S: Simd, T: Real>(
    simd: S,
    columns: impl Iterator<Item = (&'a [Word<T>], &'a mut [T])>,
    len: usize,
    format: RecordFormat,
    mode: WriteMode,
) {
    let words = format.code_words(len);
    let slots = len.div_ceil(words);
    let is_packed = fit_vectors::<S, T>(len, words);
    let mut codes = code_buffer::<T>(slots * words);
    for (record, values) in columns {
        let (levels, packed) = read_levels::<T>(record, format);
        if is_packed {
            let (words, bits) = (packed, format.bits);
            levels.decode(simd, Codes::Packed { words, bits }, values, mode);
        } else {
            unpack::<S, T>(simd, packed, format.bits, slots, &mut codes);
            levels.decode(simd, Codes::Loose(&codes), values, mode);
        }
    }
}

fn unquantize_long<T: Real>(
    level: Level,
    record: &[Word<T>],
    values: &mut [T],
    format: RecordFormat,
    mode: WriteMode,
) {
    let len = values.len();
    let (levels, packed) = read_levels::<T>(record, format);
    let tile_words = TILE_LEN / format.slots();
    let tiles = tiles(values, packed.len(), tile_words).zip(packed.chunks(tile_words));
    tasks::run(len, tiles, |(tile, packed)| {
        let (slots, words) = (tile.len(), packed.len());
        let mut codes = code_buffer::<T>(slots * words);
        dispatch!(level, simd => {
            unpack::<_, T>(simd, packed, format.bits, slots, &mut codes);
            for (slot, values) in tile.into_iter().enumerate() {
                levels.decode(simd, Codes::Loose(&codes[slot * words..]), values, mode);
            }
        });
    });
}

/// Room for `len` codes, and for the last vector to overhang.
fn code_buffer<T: Real>(len: usize) -> Vec<Word<T>> {
    vec![Default::default(); len + MAX_LANES]
}

/// Writes the bounds and returns the rest of the record.
#[inline(always)]
fn write_bounds<T: Real>(record: &mut [Word<T>], (lower, upper): (T, T)) -> &mut [Word<T>] {
    (record[0], record[1]) = (bytemuck::cast(lower), bytemuck::cast(upper));
    &mut record[RecordFormat::BOUNDS..]
}

#[inline(always)]
fn read_levels<T: Real>(record: &[Word<T>], format: RecordFormat) -> (Levels<T>, &[Word<T>]) {
    let bounds = (bytemuck::cast(record[0]), bytemuck::cast(record[1]));
    (Levels::new(format, bounds), &record[RecordFormat::BOUNDS..])
}
