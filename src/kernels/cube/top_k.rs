//! Moves the chosen values into sparse records, and scatters records back.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::bf16::round_to_bf16;
use super::columns::{Column, ColumnTable, ITEMS, Table, WORDS, column_of};
use super::floats::{divide, is_finite};
use super::launch::{Grid, allocate, buffer, element_types, fill_with_zeros, writable, zeros};
use super::{select_long, select_short};
use crate::layout::{Columns, SparseFormat, ValueFormat, WriteMode};

const INT8_TOP: f32 = SparseFormat::INT8_TOP;
const INT8_STEP: f32 = 1.0 / INT8_TOP;

/// Selects from `scale * input + residual`. Returns the records and the new residual.
pub(crate) fn top_k(
    (input, scale): (CubeTensor, f64),
    residual: CubeTensor,
    columns: &Columns,
    format: SparseFormat,
) -> (CubeTensor, CubeTensor) {
    let input = into_contiguous(input);
    let values = writable(residual, WriteMode::Add);
    let (client, types) = (&input.client, element_types(format.precision));
    let table = ColumnTable::sparse(&input, columns, format);
    let entries = columns.sum(|len| format.entries(len));
    let add_and_choose = match select_short::fits(&input, &table) {
        true => select_short::add_and_choose,
        false => select_long::add_and_choose,
    };
    let chosen = add_and_choose((&input, scale), &values, &table, entries, format.precision);

    let is_scaled = format.values == ValueFormat::Int8;
    let largest = match is_scaled {
        true => zeros(&input, table.count, DType::U32),
        false => allocate(&input, 1, DType::U32),
    };
    if is_scaled {
        let Grid { count, dim } = Grid::covering(&input, entries);
        find_largest::launch(
            client,
            count,
            dim,
            buffer(&values),
            table.argument(),
            buffer(&chosen),
            buffer(&largest),
            format.values,
            types,
        );
    }
    let codes = allocate(&input, entries, DType::U32);
    let Grid { count, dim } = Grid::covering(&input, entries);
    take_values::launch(
        client,
        count,
        dim,
        table.argument(),
        buffer(&chosen),
        buffer(&largest),
        buffer(&values),
        buffer(&codes),
        format.values,
        types,
    );

    let records = allocate(&input, format.words(columns), DType::U32);
    let Grid { count, dim } = Grid::covering(&input, format.words(columns));
    pack_entries::launch(
        client,
        count,
        dim,
        table.argument(),
        buffer(&chosen),
        buffer(&codes),
        buffer(&largest),
        buffer(&records),
        format.values,
    );
    (records, values)
}

/// Scatters `records` over, or onto, `values`.
pub(crate) fn scatter(
    records: CubeTensor,
    values: CubeTensor,
    columns: &Columns,
    format: SparseFormat,
    mode: WriteMode,
) -> CubeTensor {
    let records = into_contiguous(records);
    let values = writable(values, mode);
    if mode == WriteMode::Overwrite {
        fill_with_zeros(&values);
    }
    let table = ColumnTable::sparse(&values, columns, format);
    let entries = columns.sum(|len| format.entries(len));
    let Grid { count, dim } = Grid::covering(&values, entries);
    let float = dtype_to_storage_type(values.dtype);
    add_entries::launch(
        &values.client,
        count,
        dim,
        buffer(&records),
        table.argument(),
        buffer(&values),
        entries,
        format.values,
        float,
    );
    values
}

#[cube(launch)]
fn find_largest<F: Float, W: Int>(
    values: &[F],
    table: &Table,
    chosen: &[u32],
    largest: &mut [Atomic<u32>],
    #[comptime] format: ValueFormat,
    #[define(F, W)] _types: [ElemType; 2],
) {
    if ABSOLUTE_POS < chosen.len() {
        let column = column_of(table, ABSOLUTE_POS, ITEMS);
        let value = narrow::<F, W>(values[column.start + chosen[ABSOLUTE_POS] as usize], format);
        largest[column.index].fetch_max(u32::reinterpret(value) & 0x7fff_ffff);
    }
}

/// Encodes each chosen value, and leaves only its rounding error behind.
#[cube(launch)]
fn take_values<F: Float, W: Int>(
    table: &Table,
    chosen: &[u32],
    largest: &[u32],
    values: &mut [F],
    codes: &mut [u32],
    #[comptime] format: ValueFormat,
    #[define(F, W)] _types: [ElemType; 2],
) {
    if ABSOLUTE_POS < chosen.len() {
        let column = column_of(table, ABSOLUTE_POS, ITEMS);
        let index = column.start + chosen[ABSOLUTE_POS] as usize;
        let single = narrow::<F, W>(values[index], format);
        let mut code = u32::reinterpret(single);
        let mut scale = 0.0f32;
        if comptime!(format == ValueFormat::Bf16) {
            code = select(
                code & 0x7fff_ffff > 0x7f80_0000,
                0x7fc0,
                round_to_bf16(single),
            );
        } else if comptime!(format == ValueFormat::Int8) {
            scale = f32::reinterpret(largest[column.index]);
            let steps = select(scale > 0.0, divide::<f32>(single, scale) * INT8_TOP, 0.0).round();
            code = u32::reinterpret(i32::cast_from(steps)) & 0xff;
        }
        values[index] -= F::cast_from(value_of(code, scale, format));
        codes[ABSOLUTE_POS] = code;
    }
}

/// One unit to a word, so that no two write the same one.
#[cube(launch)]
fn pack_entries(
    table: &Table,
    chosen: &[u32],
    codes: &[u32],
    largest: &[u32],
    records: &mut [u32],
    #[comptime] format: ValueFormat,
) {
    if ABSOLUTE_POS < records.len() {
        let column = column_of(table, ABSOLUTE_POS, WORDS);
        let stream = column.record + comptime!(format.header_words());
        if ABSOLUTE_POS < stream {
            records[ABSOLUTE_POS] = largest[column.index];
        } else {
            // 32 entries fill whole words. Counting bits within such a group cannot overflow.
            let index_bits = index_bits(&column);
            let entry_bits = index_bits + comptime!(format.bits());
            let first = (ABSOLUTE_POS - stream) / entry_bits * 32;
            let start = (ABSOLUTE_POS - stream) % entry_bits * 32;
            let mut word = 0u32;
            let mut entry = start / entry_bits;
            while entry * entry_bits < start + 32 && first + entry < column.items {
                let item = column.first_item + first + entry;
                word |= part_in_word(chosen[item], entry * entry_bits, start);
                word |= part_in_word(codes[item], entry * entry_bits + index_bits, start);
                entry += 1;
            }
            records[ABSOLUTE_POS] = word;
        }
    }
}

/// No two entries of a column have the same index, so the writes cannot clash.
#[cube(launch)]
fn add_entries<F: Float>(
    records: &[u32],
    table: &Table,
    values: &mut [F],
    entries: usize,
    #[comptime] format: ValueFormat,
    #[define(F)] _type: ElemType,
) {
    if ABSOLUTE_POS < entries {
        let column = column_of(table, ABSOLUTE_POS, ITEMS);
        let entry = ABSOLUTE_POS - column.first_item;
        let index_bits = index_bits(&column);
        let entry_bits = index_bits + comptime!(format.bits());
        let group = column.record + comptime!(format.header_words()) + entry / 32 * entry_bits;
        let start = entry % 32 * entry_bits;
        let index = read_field(records, group, start, index_bits);
        let code = read_field(records, group, start + index_bits, entry_bits - index_bits);
        let value = value_of(code, f32::reinterpret(records[column.record]), format);
        values[column.start + index as usize] += F::cast_from(value);
    }
}

/// The nearest f32 that `format` can carry, unless `value` is not finite.
#[cube]
fn narrow<F: Float, W: Int>(value: F, #[comptime] format: ValueFormat) -> f32 {
    let limit = F::new(comptime!(format.largest()));
    let magnitude = (W::reinterpret(value) << W::new(1)) >> W::new(1);
    let is_too_large = magnitude > W::reinterpret(limit) && is_finite::<F, W>(magnitude);
    f32::cast_from(select(
        is_too_large,
        select(value > limit, limit, -limit),
        value,
    ))
}

#[cube]
fn index_bits(column: &Column) -> usize {
    (32 - ((column.len - 1) as u32).leading_zeros()) as usize
}

/// The bits of `field`, which starts at bit `at`, that fall in the word from bit `start`.
#[cube]
fn part_in_word(field: u32, at: usize, start: usize) -> u32 {
    let mut part = 0u32;
    if at >= start && at < start + 32 {
        part = field << (at - start) as u32;
    } else if at < start && start < at + 32 {
        part = field >> (start - at) as u32;
    }
    part
}

#[cube]
fn read_field(records: &[u32], group: usize, start: usize, bits: usize) -> u32 {
    let (word, shift) = (group + start / 32, start % 32);
    let mut field = records[word] >> shift as u32;
    if shift + bits > 32 {
        field |= records[word + 1] << (32 - shift) as u32;
    }
    if bits < 32 {
        field &= (1u32 << bits as u32) - 1;
    }
    field
}

#[cube]
fn value_of(code: u32, largest: f32, #[comptime] format: ValueFormat) -> f32 {
    if comptime!(format == ValueFormat::F32) {
        f32::reinterpret(code)
    } else if comptime!(format == ValueFormat::Bf16) {
        f32::reinterpret(code << 16)
    } else {
        f32::cast_from(i32::reinterpret(code << 24) >> 24) * (largest * INT8_STEP)
    }
}
