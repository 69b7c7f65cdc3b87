//! Decodes records, one unit to a value, so that writes coalesce at any column length.

use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::columns::{BOUNDS, ColumnTable, VALUES, column_of};
use super::launch::{Grid, buffer, element_types, writable};
use super::levels::{Codes, read_levels, value_of};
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
    let grid = Grid::covering(&values, columns.values());
    decode::launch(
        &values.client,
        grid.count,
        grid.dim,
        buffer(&records),
        buffer(&table.runs),
        buffer(&values),
        Codes::from(format),
        mode,
        element_types(format.precision),
    );
    values
}

#[cube(launch)]
fn decode<F: Float, W: Int>(
    records: &[W],
    runs: &[u32],
    values: &mut [F],
    #[comptime] codes: Codes,
    #[comptime] mode: WriteMode,
    #[define(F, W)] _types: [ElemType; 2],
) {
    let index = ABSOLUTE_POS;
    if index < values.len() {
        let column = column_of(runs, index, VALUES);
        let offset = index - column.start;
        let mut code = records[column.record + BOUNDS + offset % column.items];
        if comptime!(!codes.is_verbatim) {
            let shift = offset / column.items * comptime!(codes.bits);
            code = (code >> W::cast_from(shift)) & W::cast_from(comptime!(codes.top));
        }
        let levels = read_levels::<F, W>(records, column.record, codes);
        write::<F>(values, index, value_of::<F, W>(&levels, code, codes), mode);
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
