//! Finds every column's bounds.
//!
//! A short column is reduced by one team of units, and many teams share a cube. For a long one, a
//! team summarises each chunk, and in a second launch a team merges those summaries.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::columns::{ColumnTable, column_at};
use super::launch::{Grid, WARP, allocate, buffer, cube_units, element_types, scalar};
use super::levels::{Codes, cells};
use crate::layout::{RecordFormat, Statistic};

pub(super) const CHUNK_LEN: usize = 4096;
/// Values that a unit takes before a team grows beyond a warp, to outweigh the merge.
const VALUES_PER_UNIT: usize = 8;
/// Values that a unit asks for at once, to hide the latency of memory.
const LOADS: usize = 4;
/// The numbers that a [`Statistic`] names.
const SUMMARY: usize = 4;

/// The units that reduce `len` values together: a power of two.
pub(super) fn team_for(len: usize, units: usize) -> usize {
    let len = len.next_power_of_two();
    (len / VALUES_PER_UNIT).max(len.min(WARP)).min(units)
}

/// Writes the bounds of `scale * input + residual` into `records`.
pub(super) fn write_bounds(
    (input, scale): (&CubeTensor, f64),
    residual: &CubeTensor,
    records: &CubeTensor,
    table: &ColumnTable,
    format: RecordFormat,
    statistic: Statistic,
) {
    let units = cube_units(input);
    let chunks = table.longest.div_ceil(CHUNK_LEN);
    let summaries = allocate(input, table.count * chunks * SUMMARY, input.dtype);

    let mean_first = (statistic == Statistic::SplitAtMean).then_some(Statistic::Sum);
    for statistic in mean_first.into_iter().chain([statistic]) {
        let team = team_for(CHUNK_LEN, units);
        let grid = Grid::covering(input, table.count * chunks * team);
        summarize_chunks::launch(
            &input.client,
            grid.count,
            grid.dim,
            buffer(input),
            buffer(residual),
            buffer(records),
            buffer(&table.runs),
            buffer(&summaries),
            scalar(scale, format.precision),
            chunks,
            team,
            statistic,
            units,
            element_types(format.precision),
        );
        let team = team_for(chunks, units);
        let grid = Grid::covering(input, table.count * team);
        finish_columns::launch(
            &input.client,
            grid.count,
            grid.dim,
            buffer(&summaries),
            buffer(&table.runs),
            buffer(records),
            chunks,
            team,
            statistic,
            Codes::from(format),
            units,
            element_types(format.precision),
        );
    }
}

#[cube(launch)]
fn summarize_chunks<F: Float, W: Int>(
    input: &[F],
    residual: &[F],
    records: &[W],
    runs: &[u32],
    summaries: &mut [F],
    scale: InputScalar,
    chunks: usize,
    team: usize,
    #[comptime] statistic: Statistic,
    #[comptime] units: usize,
    #[define(F, W)] _types: [ElemType; 2],
) {
    // Grouped so that no product outgrows 32 bits when there are many short columns.
    let task = CUBE_POS * (units / team) + UNIT_POS as usize / team;
    let member = UNIT_POS as usize % team;
    let is_live = task < summaries.len() / SUMMARY;

    let mut summary = empty_summary::<F>(statistic);
    if is_live {
        let column = column_at(runs, task / chunks);
        let mut threshold = F::new(0.0f32);
        if comptime!(statistic == Statistic::SplitAtMean) {
            threshold = F::reinterpret(records[column.record]);
        }
        let first = task % chunks * CHUNK_LEN;
        let end = column.start + min(first + CHUNK_LEN, column.len);
        let (start, scale) = (column.start + first + member, scale.get::<F>());
        add_values::<F, W>(
            &mut summary,
            input,
            residual,
            scale,
            start,
            end,
            team,
            threshold,
            statistic,
        );
    }

    merge_team::<F>(&mut summary, team, statistic, units);
    if is_live && member == 0 {
        #[unroll]
        for field in 0..SUMMARY {
            summaries[task * SUMMARY + field] = summary[field];
        }
    }
}

#[cube(launch)]
fn finish_columns<F: Float, W: Int>(
    summaries: &[F],
    runs: &[u32],
    records: &mut [W],
    chunks: usize,
    team: usize,
    #[comptime] statistic: Statistic,
    #[comptime] codes: Codes,
    #[comptime] units: usize,
    #[define(F, W)] _types: [ElemType; 2],
) {
    let index = ABSOLUTE_POS / team;
    let member = ABSOLUTE_POS % team;
    let is_live = index < summaries.len() / SUMMARY / chunks;

    let mut summary = empty_summary::<F>(statistic);
    let mut chunk = member;
    while is_live && chunk < chunks {
        #[unroll]
        for field in 0..SUMMARY {
            let other = summaries[(index * chunks + chunk) * SUMMARY + field];
            summary[field] = merge::<F>(summary[field], other, field, statistic);
        }
        chunk += team;
    }

    merge_team::<F>(&mut summary, team, statistic, units);
    if is_live && member == 0 {
        let column = column_at(runs, index);
        let len = F::cast_from(column.len);
        if comptime!(statistic == Statistic::Sum) {
            // The lower bound's place holds the mean until the second pass is done.
            records[column.record] = W::reinterpret(summary[0] / len);
        } else {
            let mean = F::reinterpret(records[column.record]);
            let (lower, upper) = bounds::<F>(&summary, len, mean, statistic, codes);
            records[column.record] = W::reinterpret(lower);
            records[column.record + 1] = W::reinterpret(upper);
        }
    }
}

/// The bounds of the `len` values from `start`, for every member of the team that calls it. Every
/// unit of the cube must do so.
#[cube]
pub(super) fn team_bounds<F: Float, W: Int>(
    input: &[F],
    residual: &[F],
    scale: F,
    start: usize,
    len: usize,
    team: usize,
    #[comptime] statistic: Statistic,
    #[comptime] codes: Codes,
    #[comptime] units: usize,
) -> (F, F) {
    let (first, end) = (start + UNIT_POS as usize % team, start + len);
    let mut mean = F::new(0.0f32);
    if comptime!(statistic == Statistic::SplitAtMean) {
        let only_sum = comptime!(Statistic::Sum);
        let mut sum = empty_summary::<F>(only_sum);
        add_values::<F, W>(
            &mut sum, input, residual, scale, first, end, team, mean, only_sum,
        );
        merge_team::<F>(&mut sum, team, only_sum, units);
        mean = sum[0] / F::cast_from(len);
    }
    let mut summary = empty_summary::<F>(statistic);
    add_values::<F, W>(
        &mut summary,
        input,
        residual,
        scale,
        first,
        end,
        team,
        mean,
        statistic,
    );
    merge_team::<F>(&mut summary, team, statistic, units);
    bounds::<F>(&summary, F::cast_from(len), mean, statistic, codes)
}

#[cube]
fn add_values<F: Float, W: Int>(
    summary: &mut Array<F>,
    input: &[F],
    residual: &[F],
    scale: F,
    start: usize,
    end: usize,
    stride: usize,
    threshold: F,
    #[comptime] statistic: Statistic,
) {
    for first in range_stepped(start, end, LOADS * stride) {
        let mut values = Array::<F>::new(LOADS);
        #[unroll]
        for load in 0..LOADS {
            let index = min(first + load * stride, end - 1);
            values[load] = input[index] * scale + residual[index];
        }
        #[unroll]
        for load in 0..LOADS {
            if first + load * stride < end {
                add_value::<F, W>(summary, values[load], threshold, statistic);
            }
        }
    }
}

#[cube]
fn empty_summary<F: Float>(#[comptime] statistic: Statistic) -> Array<F> {
    let mut summary = Array::<F>::new(SUMMARY);
    #[unroll]
    for field in 0..SUMMARY {
        summary[field] = F::new(0.0f32);
    }
    if comptime!(statistic == Statistic::Extremes) {
        summary[0] = F::max_value();
        summary[1] = F::min_value();
    }
    summary
}

#[cube]
fn add_value<F: Float, W: Int>(
    summary: &mut Array<F>,
    value: F,
    threshold: F,
    #[comptime] statistic: Statistic,
) {
    let zero = F::new(0.0f32);
    if comptime!(statistic == Statistic::Sum) {
        summary[0] += value;
    } else if comptime!(statistic == Statistic::Squares) {
        summary[0] += value * value;
    } else if comptime!(statistic == Statistic::Extremes) {
        summary[0] = min(summary[0], value);
        summary[1] = max(summary[1], value);
        // `min` and `max` may drop a NaN, and a compiler may assume that no float is one.
        let magnitude = W::reinterpret(value) << W::new(1);
        let is_finite = magnitude <= W::reinterpret(F::max_value()) << W::new(1);
        summary[2] += select(is_finite, zero, value);
    } else {
        let is_low = value < threshold;
        summary[0] += select(is_low, value, zero);
        summary[1] += select(is_low, zero, value);
        summary[2] += F::cast_from(is_low);
        summary[3] += F::cast_from(!is_low);
    }
}

#[cube]
fn merge<F: Float>(a: F, b: F, #[comptime] field: usize, #[comptime] statistic: Statistic) -> F {
    if comptime!(statistic == Statistic::Extremes && field == 0) {
        min(a, b)
    } else if comptime!(statistic == Statistic::Extremes && field == 1) {
        max(a, b)
    } else {
        a + b
    }
}

/// Leaves each team's merged summary with all its members. Every unit of the cube must call it.
#[cube]
fn merge_team<F: Float>(
    summary: &mut Array<F>,
    team: usize,
    #[comptime] statistic: Statistic,
    #[comptime] units: usize,
) {
    let mut shared = Shared::<[F]>::new_slice(SUMMARY * units);
    let (unit, member) = (UNIT_POS as usize, UNIT_POS as usize % team);
    let mut stride = team / 2;
    while stride > 0 {
        // A round writes only places that no earlier round reads, so one barrier is enough.
        if member >= stride && member < 2 * stride {
            #[unroll]
            for field in 0..SUMMARY {
                shared[field * units + unit] = summary[field];
            }
        }
        sync_cube();
        if member < stride {
            #[unroll]
            for field in 0..SUMMARY {
                let other = shared[field * units + unit + stride];
                summary[field] = merge::<F>(summary[field], other, field, statistic);
            }
        }
        stride /= 2;
    }
    if member == 0 {
        #[unroll]
        for field in 0..SUMMARY {
            shared[field * units + unit] = summary[field];
        }
    }
    sync_cube();
    #[unroll]
    for field in 0..SUMMARY {
        summary[field] = shared[field * units + unit - member];
    }
}

/// The same formulas as on the CPU, in CNTK's order of operations.
#[cube]
fn bounds<F: Float>(
    summary: &Array<F>,
    len: F,
    mean: F,
    #[comptime] statistic: Statistic,
    #[comptime] codes: Codes,
) -> (F, F) {
    let (half, one, two) = (F::new(0.5f32), F::new(1.0f32), F::new(2.0f32));
    if comptime!(statistic == Statistic::SplitAtZero) {
        let low = summary[0] / max(summary[2], one);
        let high = summary[1] / max(summary[3], one);
        let centre = half * (low + high);
        let reach = two * (high - centre);
        (centre - reach, centre + reach)
    } else if comptime!(statistic == Statistic::SplitAtMean) {
        let deviation = (summary[2] * mean - summary[0]) + (summary[1] - summary[3] * mean);
        let reach = two * (deviation / len);
        (mean - reach, mean + reach)
    } else if comptime!(statistic == Statistic::Squares) {
        let reach = F::new(4.0f32) * (summary[0] / len).sqrt();
        (F::new(0.0f32) - reach, reach)
    } else {
        let cell = (summary[1] - summary[0]) / cells::<F>(codes);
        let shift = half * cell + summary[2];
        (summary[0] - shift, summary[1] - shift)
    }
}
