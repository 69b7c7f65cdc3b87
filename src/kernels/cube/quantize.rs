//! Packs the codes and updates the residual.

use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::columns::{BOUNDS, ColumnTable};
use super::launch::{Grid, WARP, allocate, buffer, cube_units, element_types, scalar, writable};
use super::levels::{Codes, Levels, code_of, levels_between, read_levels, value_of};
use super::range::{CHUNK_LEN, team_bounds, team_for, write_bounds};
use super::words::{Seat, Teams, take_seat};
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
    let units = cube_units(&input);

    // One team does all for a short column, so its second pass reads from the cache.
    let is_short = table.longest <= CHUNK_LEN;
    let (teams, teams_per_column) = if is_short {
        (Teams::of(&table, format, team_for(table.longest, units)), 1)
    } else {
        write_bounds(
            (&input, scale),
            &residual,
            &records,
            &table,
            format,
            statistic,
        );
        let teams = Teams::of(&table, format, WARP.min(units));
        (teams, teams.per_column)
    };
    let grid = Grid::covering(&input, table.count * teams_per_column * teams.units());
    encode::launch(
        &input.client,
        grid.count,
        grid.dim,
        buffer(&input),
        buffer(&table.runs),
        buffer(&residual),
        buffer(&records),
        scalar(scale, format.precision),
        teams.argument(),
        is_short,
        Codes::from(format),
        statistic,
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
    teams: Teams,
    #[comptime] is_short: bool,
    #[comptime] codes: Codes,
    #[comptime] statistic: Statistic,
    #[comptime] units: usize,
    #[define(F, W)] _types: [ElemType; 2],
) {
    let scale = scale.get::<F>();
    if is_short {
        let mut seat = take_seat(runs, &teams, 1, units);
        let (start, team) = (seat.column.start, teams.words * teams.sharers);
        let len = select(seat.has_column, seat.column.len, 0);
        let (lower, upper) = team_bounds::<F, W>(
            input, &*residual, scale, start, len, team, statistic, codes, units,
        );
        if seat.has_column && seat.word == 0 && seat.sharer == 0 {
            records[seat.column.record] = W::reinterpret(lower);
            records[seat.column.record + 1] = W::reinterpret(upper);
        }
        let levels = levels_between::<F>(lower, upper, codes);
        for _ in 0..teams.per_column {
            encode_word::<F, W>(
                input, residual, records, scale, &levels, &seat, &teams, codes, statistic, units,
            );
            seat.word += teams.words;
        }
    } else {
        let seat = take_seat(runs, &teams, teams.per_column, units);
        let levels = read_levels::<F, W>(
            &*records,
            select(seat.has_column, seat.column.record, 0),
            codes,
        );
        encode_word::<F, W>(
            input, residual, records, scale, &levels, &seat, &teams, codes, statistic, units,
        );
    }
}

/// Every unit of the cube must call it. Words are shared only if one team covers a column, so
/// repeated calls never meet in shared memory.
#[cube]
fn encode_word<F: Float, W: Int>(
    input: &[F],
    residual: &mut [F],
    records: &mut [W],
    scale: F,
    levels: &Levels<F>,
    seat: &Seat,
    teams: &Teams,
    #[comptime] codes: Codes,
    #[comptime] statistic: Statistic,
    #[comptime] units: usize,
) {
    let column = &seat.column;
    let is_live = seat.has_column && seat.word < column.items;
    let mut packed = W::new(0);
    if is_live {
        let mut slot = seat.sharer;
        while slot * column.items + seat.word < column.len {
            let index = column.start + slot * column.items + seat.word;
            let value = input[index] * scale + residual[index];
            let splits_at_zero = comptime!(statistic == Statistic::SplitAtZero);
            let code = code_of::<F, W>(levels, value, codes, splits_at_zero);
            if comptime!(codes.is_verbatim) {
                residual[index] = F::new(0.0f32);
            } else {
                residual[index] = value - value_of::<F, W>(levels, code, codes);
            }
            packed |= code << W::cast_from(slot * comptime!(codes.bits));
            slot += teams.sharers;
        }
    }

    let mut shared = Shared::<[W]>::new_slice(units);
    if teams.sharers > 1 {
        shared[UNIT_POS as usize] = packed;
        sync_cube();
    }
    if is_live && seat.sharer == 0 {
        for other in 1..teams.sharers {
            packed |= shared[UNIT_POS as usize + other * teams.words];
        }
        records[column.record + BOUNDS + seat.word] = packed;
    }
}
