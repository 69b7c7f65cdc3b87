//! Decodes records.

use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::columns::{BOUNDS, ColumnTable};
use super::launch::{Grid, WARP, buffer, cube_units, element_types, writable};
use super::levels::{Codes, read_levels, value_of};
use super::words::{Teams, take_seat};
use crate::layout::{Columns, RecordFormat, WriteMode};

/// Decodes `records` over, or onto, `values`.
pub(crate) fn unquantize(
    records: CubeTensor,
    values: CubeTensor,
    columns: &Columns,
    format: RecordFormat,
    mode: WriteMode,
) -> CubeTensor {
    let records = into_contiguous(records);
    let values = writable(values, mode);
    let table = ColumnTable::quantized(&values, columns, format);
    let units = cube_units(&values);
    let teams = Teams::of(&table, format, WARP.min(units));
    let grid = Grid::covering(&values, table.count * teams.per_column * teams.units());
    decode::launch(
        &values.client,
        grid.count,
        grid.dim,
        buffer(&records),
        buffer(&table.runs),
        buffer(&values),
        teams.argument(),
        Codes::from(format),
        mode,
        units,
        element_types(format.precision),
    );
    values
}

#[cube(launch)]
fn decode<F: Float, W: Int>(
    records: &[W],
    runs: &[u32],
    values: &mut [F],
    teams: Teams,
    #[comptime] codes: Codes,
    #[comptime] mode: WriteMode,
    #[comptime] units: usize,
    #[define(F, W)] _types: [ElemType; 2],
) {
    let seat = take_seat(runs, &teams, teams.per_column, units);
    let column = &seat.column;
    if seat.has_column && seat.word < column.items {
        let levels = read_levels::<F, W>(records, column.record, codes);
        let word = records[column.record + BOUNDS + seat.word];
        let mut slot = seat.sharer;
        while slot * column.items + seat.word < column.len {
            let mut code = word;
            if comptime!(!codes.is_verbatim) {
                let shift = W::cast_from(slot * comptime!(codes.bits));
                code = (word >> shift) & W::cast_from(comptime!(codes.top));
            }
            let index = column.start + slot * column.items + seat.word;
            write::<F>(values, index, value_of::<F, W>(&levels, code, codes), mode);
            slot += teams.sharers;
        }
    }
}

#[cube]
pub(super) fn write<F: Float>(
    values: &mut [F],
    index: usize,
    value: F,
    #[comptime] mode: WriteMode,
) {
    if comptime!(mode == WriteMode::Add) {
        values[index] += value;
    } else {
        values[index] = value;
    }
}
