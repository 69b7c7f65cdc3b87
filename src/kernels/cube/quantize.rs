//! Finds the bounds, packs the codes and updates the residual.
//!
//! A column of one tile takes one kernel, and one pass over memory. For longer ones, teams summarise
//! the tiles, a second kernel merges those summaries, and a third packs.

use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::columns::{BOUNDS, ColumnTable, Table, column_at};
use super::cube_shape::{CubeShape, exchange};
use super::launch::{Grid, allocate, buffer, element_types, scalar, writable};
use super::levels::{Codes, codes_of, levels_between, values_of};
use super::range::{
    SUMMARY_WORDS, Summary, bounds, empty_summary, mean_of, merge, merge_team, summarize,
};
use super::tiles::{Role, Share, Teams, Tiling, place_of, role_of, word_of};
use crate::layout::{Columns, RecordFormat, Statistic, WriteMode};

/// Quantizes `scale * values + addend`. Returns the records, and the error in place of `values`.
pub(crate) fn quantize(
    values: CubeTensor,
    scale: f64,
    addend: CubeTensor,
    columns: &Columns,
    format: RecordFormat,
    statistic: Statistic,
) -> (CubeTensor, CubeTensor) {
    let input = into_contiguous(addend);
    let residual = writable(values, WriteMode::Add);
    let records = allocate(&input, format.words(columns), format.precision.word());
    let table = ColumnTable::quantized(&input, columns, format);
    let tiling = Tiling::of(&[&input, &residual], &table, format);

    let is_whole = tiling.teams.per_column == 1;
    if !is_whole {
        let mean_first = (statistic == Statistic::SplitAtMean).then_some(Statistic::Sum);
        for statistic in mean_first.into_iter().chain([statistic]) {
            let tensors = [&input, &residual, &records];
            write_bounds(tensors, scale, &table, &tiling, format, statistic);
        }
    }
    let Grid { count, dim } = tiling.grid(&input);
    // SAFETY: a unit's places and words lie within its column, and the table covers the tensors.
    unsafe {
        encode::launch_unchecked(
            &input.client,
            count,
            dim,
            tiling.share.lanes,
            buffer(&input),
            buffer(&residual),
            buffer(&records),
            table.argument(),
            scalar(scale, format.precision),
            tiling.argument(),
            is_whole,
            Codes::from(format),
            statistic,
            tiling.share,
            tiling.shape,
            element_types(format.precision),
        );
    }
    (records, residual)
}

/// For [`Statistic::Sum`], it writes the mean in the lower bound's place.
fn write_bounds(
    [input, residual, records]: [&CubeTensor; 3],
    scale: f64,
    table: &ColumnTable,
    tiling: &Tiling,
    format: RecordFormat,
    statistic: Statistic,
) {
    let summaries = allocate(input, tiling.tiles * SUMMARY_WORDS, records.dtype);
    let Grid { count, dim } = tiling.grid(input);
    // SAFETY: as for `encode`, and there is a summary for each tile.
    unsafe {
        summarize_tiles::launch_unchecked(
            &input.client,
            count,
            dim,
            tiling.share.lanes,
            buffer(input),
            buffer(residual),
            buffer(records),
            buffer(&summaries),
            table.argument(),
            scalar(scale, format.precision),
            tiling.argument(),
            statistic,
            tiling.share,
            tiling.shape,
            element_types(format.precision),
        );
    }
    let (units, per_column) = (tiling.shape.units, tiling.teams.per_column);
    let team = per_column.next_power_of_two().min(units);
    let Grid { count, dim } = Grid::of_cubes(input, table.count.div_ceil(units / team), units);
    merge_tiles::launch(
        &input.client,
        count,
        dim,
        buffer(&summaries),
        buffer(records),
        table.argument(),
        per_column,
        team.ilog2() as usize,
        statistic,
        Codes::from(format),
        tiling.shape,
        element_types(format.precision),
    );
}

/// If a tile `is_whole` column, it finds the bounds too. Otherwise they are in the records.
#[cube(launch_unchecked)]
fn encode<F: Float, W: Int, N: Size>(
    input: &[Vector<F, N>],
    residual: &mut [Vector<F, N>],
    records: &mut [W],
    table: &Table,
    scale: InputScalar,
    teams: Teams,
    #[comptime] is_whole: bool,
    #[comptime] codes: Codes,
    #[comptime] statistic: Statistic,
    #[comptime] share: Share,
    #[comptime] shape: CubeShape,
    #[define(F, W)] _types: [ElemType; 2],
) {
    let role = role_of(table, &teams, share, shape);
    let values = load::<F, N>(input, &*residual, scale.get::<F>(), &role, share);
    let record = role.column.record;
    let levels = if comptime!(is_whole) {
        let (lower, upper) =
            team_bounds::<F, W, N>(&values, &role, &teams, statistic, codes, share, shape);
        if role.is_leader {
            records[record] = lower;
            records[record + 1] = upper;
        }
        levels_between::<F, W>(lower, upper, codes)
    } else {
        levels_between::<F, W>(records[record], records[record + 1], codes)
    };

    let splits_at_zero = comptime!(statistic == Statistic::SplitAtZero);
    #[unroll]
    for word_turn in 0..share.words {
        let nothing = Vector::<W, N>::new(W::new(0));
        let mut packed = nothing;
        #[unroll]
        for slot_turn in 0..share.slots {
            let turn = word_turn * share.slots + slot_turn;
            let place = place_of(&role, turn, share);
            let code = codes_of::<F, W, N>(&levels, values[turn], codes, splits_at_zero);
            let shift = Vector::new(W::cast_from(place.slot * codes.bits));
            packed |= select(place.is_live, code << shift, nothing);
            let left = if comptime!(codes.is_verbatim) {
                Vector::new(F::new(0.0f32))
            } else {
                values[turn] - values_of::<F, W, N>(&levels, code, codes)
            };
            // With these choices, neither of CUDA's compilers spills in a hot variant.
            let index = if comptime!(statistic == Statistic::Squares) {
                place.live_index
            } else {
                place.index
            };
            if place.is_live {
                residual[index] = left;
            }
        }
        // A unit with several words has all their slots.
        if comptime!(share.words == 1) {
            for round in teams.word_bits..teams.team_bits {
                packed |= exchange::<Vector<W, N>>(packed, 1usize << round, shape);
            }
        }
        let word = word_of(&role, word_turn, share);
        if role.has_tile && role.sharer == 0 && word < role.column.items {
            // The bounds put the words out of line for a vector store.
            #[unroll]
            for lane in 0..N::value() {
                records[record + BOUNDS + word + lane] = packed.extract(lane);
            }
        }
    }
}

#[cube(launch_unchecked)]
fn summarize_tiles<F: Float, W: Int, N: Size>(
    input: &[Vector<F, N>],
    residual: &[Vector<F, N>],
    records: &[W],
    summaries: &mut [Summary<W>],
    table: &Table,
    scale: InputScalar,
    teams: Teams,
    #[comptime] statistic: Statistic,
    #[comptime] share: Share,
    #[comptime] shape: CubeShape,
    #[define(F, W)] _types: [ElemType; 2],
) {
    let role = role_of(table, &teams, share, shape);
    let values = load::<F, N>(input, residual, scale.get::<F>(), &role, share);
    let mut threshold = F::new(0.0f32);
    if comptime!(statistic == Statistic::SplitAtMean) {
        threshold = F::reinterpret(records[role.column.record]);
    }
    let own = summarize::<F, W, N>(&values, &role, threshold, statistic, share);
    let summary = merge_team::<F, W>(own, teams.team_bits, statistic, shape);
    if role.is_leader {
        summaries[role.tile] = summary;
    }
}

#[cube(launch)]
fn merge_tiles<F: Float, W: Int>(
    summaries: &[Summary<W>],
    records: &mut [W],
    table: &Table,
    per_column: usize,
    team_bits: usize,
    #[comptime] statistic: Statistic,
    #[comptime] codes: Codes,
    #[comptime] shape: CubeShape,
    #[define(F, W)] _types: [ElemType; 2],
) {
    let (index, team) = (ABSOLUTE_POS >> team_bits, 1usize << team_bits);
    let member = ABSOLUTE_POS & (team - 1);
    let column = column_at(table, min(index, table.columns - 1));
    let mut own = empty_summary::<F, W>(statistic);
    for tile in range_stepped(member, per_column, team) {
        own = merge::<F, W>(own, summaries[column.index * per_column + tile], statistic);
    }
    let summary = merge_team::<F, W>(own, team_bits, statistic, shape);
    if index < table.columns && member == 0 {
        if comptime!(statistic == Statistic::Sum) {
            records[column.record] = W::reinterpret(mean_of::<F, W>(summary, column.len));
        } else {
            let mean = F::reinterpret(records[column.record]);
            let (lower, upper) = bounds::<F, W>(summary, column.len, mean, statistic, codes);
            records[column.record] = lower;
            records[column.record + 1] = upper;
        }
    }
}

/// The explicit `fma` gives every kernel the same sums.
#[cube]
fn load<F: Float, N: Size>(
    input: &[Vector<F, N>],
    residual: &[Vector<F, N>],
    scale: F,
    role: &Role,
    #[comptime] share: Share,
) -> Array<Vector<F, N>> {
    let mut values = Array::<Vector<F, N>>::new(comptime!(share.vectors()));
    #[unroll]
    for turn in 0..comptime!(share.vectors()) {
        let index = place_of(role, turn, share).index;
        values[turn] = fma(residual[index], Vector::new(scale), input[index]);
    }
    values
}

/// The bounds of a column that one team holds. All units of the cube must call it.
#[cube]
fn team_bounds<F: Float, W: Int, N: Size>(
    values: &Array<Vector<F, N>>,
    role: &Role,
    teams: &Teams,
    #[comptime] statistic: Statistic,
    #[comptime] codes: Codes,
    #[comptime] share: Share,
    #[comptime] shape: CubeShape,
) -> (W, W) {
    let mut mean = F::new(0.0f32);
    if comptime!(statistic == Statistic::SplitAtMean) {
        let only_sum = comptime!(Statistic::Sum);
        let own = summarize::<F, W, N>(values, role, mean, only_sum, share);
        let sum = merge_team::<F, W>(own, teams.team_bits, only_sum, shape);
        mean = mean_of::<F, W>(sum, role.column.len);
    }
    let own = summarize::<F, W, N>(values, role, mean, statistic, share);
    let summary = merge_team::<F, W>(own, teams.team_bits, statistic, shape);
    bounds::<F, W>(summary, role.column.len, mean, statistic, codes)
}
