//! Packs the codes and updates the residual.

use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::columns::{BOUNDS, ColumnTable, column_at};
use super::launch::{Grid, WARP, allocate, buffer, cube_units, element_types, scalar, writable};
use super::levels::{Codes, code_of, read_levels, value_of};
use super::range::write_bounds;
use crate::layout::{Columns, RecordFormat, Statistic, WriteMode};

/// Quantizes `scale * input + residual`. Returns the records and the new residual.
pub(crate) fn quantize(
    (input, scale): (CubeTensor, f64),
    residual: CubeTensor,
    columns: &Columns,
    format: RecordFormat,
    statistic: Statistic,
) -> (CubeTensor, CubeTensor) {
    let input = into_contiguous(input);
    let residual = writable(residual, WriteMode::Add);
    let records = allocate(&input, format.words(columns), format.precision.word());
    let table = ColumnTable::quantized(&input, columns, format);
    write_bounds(
        (&input, scale),
        &residual,
        &records,
        &table,
        format,
        statistic,
    );

    // A unit per word reads neighbouring values only if a column has a warp's worth of words.
    // With fewer, several units share a word and take its slots in turn.
    let units = cube_units(&input);
    let warp = WARP.min(units);
    let words = format.code_words(table.longest);
    let team_words = words.next_power_of_two().min(warp);
    let sharers = table
        .longest
        .div_ceil(words)
        .next_power_of_two()
        .min(warp / team_words);
    let teams_per_column = words.div_ceil(team_words);

    let grid = Grid::covering(
        &input,
        table.count * teams_per_column * team_words * sharers,
    );
    encode::launch(
        &input.client,
        grid.count,
        grid.dim,
        buffer(&input),
        buffer(&table.runs),
        buffer(&residual),
        buffer(&records),
        scalar(scale, format.precision),
        table.count,
        teams_per_column,
        team_words,
        sharers,
        Codes::from(format),
        statistic == Statistic::SplitAtZero,
        units,
        element_types(format.precision),
    );
    (records, residual)
}

#[cube(launch)]
fn encode<F: Float, W: Int>(
    input: &[F],
    runs: &[u32],
    residual: &mut [F],
    records: &mut [W],
    scale: InputScalar,
    columns: usize,
    teams_per_column: usize,
    team_words: usize,
    sharers: usize,
    #[comptime] codes: Codes,
    #[comptime] splits_at_zero: bool,
    #[comptime] units: usize,
    #[define(F, W)] _types: [ElemType; 2],
) {
    let unit = UNIT_POS as usize;
    let team_size = team_words * sharers;
    let team = CUBE_POS * (units / team_size) + unit / team_size;
    let word = team % teams_per_column * team_words + unit % team_words;
    let sharer = unit % team_size / team_words;
    let column = column_at(runs, team / teams_per_column);
    let is_live = team / teams_per_column < columns && word < column.items;

    let mut packed = W::new(0);
    if is_live {
        let levels = read_levels::<F, W>(&*records, column.record, codes);
        let mut slot = sharer;
        while slot * column.items + word < column.len {
            let index = column.start + slot * column.items + word;
            let value = input[index] * scale.get::<F>() + residual[index];
            let code = code_of::<F, W>(&levels, value, codes, splits_at_zero);
            if comptime!(codes.is_verbatim) {
                residual[index] = F::new(0.0f32);
            } else {
                residual[index] = value - value_of::<F, W>(&levels, code, codes);
            }
            packed |= code << W::cast_from(slot * comptime!(codes.bits));
            slot += sharers;
        }
    }

    let mut shared = Shared::<[W]>::new_slice(units);
    shared[unit] = packed;
    sync_cube();
    if is_live && sharer == 0 {
        for other in 1..sharers {
            packed |= shared[unit + other * team_words];
        }
        records[column.record + BOUNDS + word] = packed;
    }
}
