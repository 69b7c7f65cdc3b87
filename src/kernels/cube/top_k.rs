//! Moves the chosen values into sparse records, and scatters records back.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::bf16::round_to_bf16;
use super::columns::{Column, ColumnTable, ITEMS, Table, VALUES, WORDS, column_of};
use super::floats::{divide, is_finite};
use super::launch::{Grid, allocate, buffer, element_types, fill_with_zeros, writable, zeros};
use super::{select_long, select_short};
use crate::layout::{Columns, SparseFormat, ValueFormat, WriteMode};

/// Selects from `scale * values + addend`. Returns the records, and the rest in place of `values`.
pub(crate) fn top_k(
    values: CubeTensor,
    scale: f64,
    addend: CubeTensor,
    columns: &Columns,
    format: SparseFormat,
) -> (CubeTensor, CubeTensor) {
    let input = into_contiguous(addend);
    let values = writable(values, WriteMode::Add);
    let (client, types) = (&input.client, element_types(format.precision));
    let table = ColumnTable::sparse(&input, columns, format);
    let entries = columns.sum(|len| format.entries(len));
    let add_and_choose = if select_short::fits(&input, &table) {
        select_short::add_and_choose
    } else {
        select_long::add_and_choose
    };
    let chosen = add_and_choose(&values, scale, &input, &table, entries, format.precision);

    let is_scaled = format.values.is_scaled();
    let largest = if is_scaled {
        zeros(&input, table.count, DType::U32)
    } else {
        allocate(&input, 1, DType::U32)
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

/// Scatters the payloads in `records` over, or onto, `values`.
pub(crate) fn scatter(
    records: CubeTensor,
    values: CubeTensor,
    columns: &Columns,
    format: SparseFormat,
    mode: WriteMode,
) -> CubeTensor {
    let records = into_contiguous(records);
    let values = writable(values, mode);
    let table = ColumnTable::sparse(&values, columns, format);
    let float = dtype_to_storage_type(values.dtype);
    if records.meta.num_elements() > format.words(columns) {
        let Grid { count, dim } = Grid::covering(&values, columns.values());
        look_up_entries::launch(
            &values.client,
            count,
            dim,
            buffer(&records),
            table.argument(),
            buffer(&values),
            format.words(columns),
            format.values,
            mode,
            float,
        );
        return values;
    }
    if mode == WriteMode::Overwrite {
        fill_with_zeros(&values);
    }
    let entries = columns.sum(|len| format.entries(len));
    let Grid { count, dim } = Grid::covering(&values, entries);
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
        } else if comptime!(format.is_scaled()) {
            scale = f32::reinterpret(largest[column.index]);
            let top = comptime!(format.top());
            let steps = select(scale > 0.0, divide::<f32>(single, scale) * top, 0.0).round();
            code = u32::reinterpret(i32::cast_from(steps)) & comptime!((1u32 << format.bits()) - 1);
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
        let index = index_of(records, 0, &column, entry, format);
        let value = entry_value(records, 0, &column, entry, format);
        values[column.start + index] += F::cast_from(value);
    }
}

/// Several payloads can have the same index. So one unit takes a value, and searches each payload
/// for it in turn, which adds them in order.
#[cube(launch)]
fn look_up_entries<F: Float>(
    records: &[u32],
    table: &Table,
    values: &mut [F],
    payload_words: usize,
    #[comptime] format: ValueFormat,
    #[comptime] mode: WriteMode,
    #[define(F)] _type: ElemType,
) {
    if ABSOLUTE_POS < values.len() {
        let column = column_of(table, ABSOLUTE_POS, VALUES);
        let wanted = ABSOLUTE_POS - column.start;
        let mut sum = F::new(0.0f32);
        if comptime!(mode == WriteMode::Add) {
            sum = values[ABSOLUTE_POS];
        }
        for payload in range_stepped(0, records.len(), payload_words) {
            let mut low = 0usize;
            let mut high = column.items;
            while high - low > 1 {
                let middle = (low + high) / 2;
                if index_of(records, payload, &column, middle, format) <= wanted {
                    low = middle;
                } else {
                    high = middle;
                }
            }
            if index_of(records, payload, &column, low, format) == wanted {
                sum += F::cast_from(entry_value(records, payload, &column, low, format));
            }
        }
        values[ABSOLUTE_POS] = sum;
    }
}

/// `payload` is the index of the payload's first word.
#[cube]
fn index_of(
    records: &[u32],
    payload: usize,
    column: &Column,
    entry: usize,
    #[comptime] format: ValueFormat,
) -> usize {
    let (group, start) = place_of_entry(column, entry, format);
    read_field(records, payload + group, start, index_bits(column)) as usize
}

#[cube]
fn entry_value(
    records: &[u32],
    payload: usize,
    column: &Column,
    entry: usize,
    #[comptime] format: ValueFormat,
) -> f32 {
    let (group, start) = place_of_entry(column, entry, format);
    let bits = comptime!(format.bits()).runtime();
    let code = read_field(records, payload + group, start + index_bits(column), bits);
    value_of(
        code,
        f32::reinterpret(records[payload + column.record]),
        format,
    )
}

/// The first word of the entry's group of 32, and the entry's first bit in that group.
#[cube]
fn place_of_entry(
    column: &Column,
    entry: usize,
    #[comptime] format: ValueFormat,
) -> (usize, usize) {
    let entry_bits = index_bits(column) + comptime!(format.bits());
    let group = column.record + comptime!(format.header_words()) + entry / 32 * entry_bits;
    (group, entry % 32 * entry_bits)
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
        let unused = comptime!(32 - format.bits() as u32);
        let steps = i32::reinterpret(code << unused) >> comptime!(unused as i32);
        f32::cast_from(steps) * (largest * comptime!(1.0 / format.top()))
    }
}
