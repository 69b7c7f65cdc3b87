//! Top-K of short columns in one pass over memory. A cube keeps a column's keys in registers, and
//! finds the k-th largest bit by bit.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::columns::{ColumnTable, column_at};
use super::launch::{Grid, WARP, allocate, buffer, cube_units, element_types, scalar};
use super::select_long::{key_of, sum_before};
use crate::layout::Precision;

const KEYS_PER_UNIT: usize = 16;

pub(super) fn fits(like: &CubeTensor, table: &ColumnTable) -> bool {
    units_for(table) <= cube_units(like)
}

fn units_for(table: &ColumnTable) -> usize {
    (table.longest.next_power_of_two() / KEYS_PER_UNIT).max(WARP)
}

/// Adds `scale * input` to `values`. Returns the `entries` chosen indices, each counted from the
/// start of its column.
pub(super) fn add_and_choose(
    (input, scale): (&CubeTensor, f64),
    values: &CubeTensor,
    table: &ColumnTable,
    entries: usize,
    precision: Precision,
) -> CubeTensor {
    let (chosen, units) = (allocate(values, entries, DType::U32), units_for(table));
    let grid = Grid::of_cubes(values, table.count, units);
    choose_short::launch(
        &values.client,
        grid.count,
        grid.dim,
        buffer(input),
        buffer(&table.runs),
        buffer(values),
        buffer(&chosen),
        scalar(scale, precision),
        table.count,
        precision.bits() as usize,
        units,
        element_types(precision),
    );
    chosen
}

#[cube(launch)]
fn choose_short<F: Float, W: Int>(
    input: &[F],
    runs: &[u32],
    values: &mut [F],
    chosen: &mut [u32],
    scale: InputScalar,
    columns: usize,
    #[comptime] bits: usize,
    #[comptime] units: usize,
    #[define(F, W)] _types: [ElemType; 2],
) {
    if CUBE_POS >= columns {
        terminate!();
    }
    let (column, unit) = (column_at(runs, CUBE_POS), UNIT_POS as usize);
    let wanted = column.items as u32;

    // All loads come before any store, so that they can be in flight together.
    let mut sums = Array::<F>::new(KEYS_PER_UNIT);
    #[unroll]
    for turn in 0..KEYS_PER_UNIT {
        let index = column.start + min(turn * units + unit, column.len - 1);
        sums[turn] = input[index] * scale.get::<F>() + values[index];
    }
    let mut keys = Array::<W>::new(KEYS_PER_UNIT);
    #[unroll]
    for turn in 0..KEYS_PER_UNIT {
        keys[turn] = W::new(0);
        if turn * units + unit < column.len {
            values[column.start + turn * units + unit] = sums[turn];
            keys[turn] = key_of::<F, W>(sums[turn]);
        }
    }

    // A count for each round. Then one bit per value: those above the threshold, and those at it.
    let counts = Shared::<[Atomic<u32>]>::new_slice(bits);
    let marks = Shared::<[Atomic<u32>]>::new_slice(2 * units);
    for round in range_stepped(unit, bits, units) {
        counts[round].store(0);
    }
    marks[2 * unit].store(0);
    marks[2 * unit + 1].store(0);
    sync_cube();

    let mut threshold = W::new(0);
    let mut bit = bits.runtime() - 1;
    let mut reaching = wanted + 1;
    while bit > 0 && reaching != wanted {
        bit -= 1;
        let candidate = threshold | W::new(1) << W::cast_from(bit);
        reaching = count_from::<W>(&keys, candidate, &counts[bit]);
        threshold = select(reaching >= wanted, candidate, threshold);
    }
    let ties = wanted - count_from::<W>(&keys, threshold + W::new(1), &counts[bits - 1]);

    #[unroll]
    for turn in 0..KEYS_PER_UNIT {
        let index = turn * units + unit;
        if keys[turn] >= threshold && index < column.len {
            let place = index / 32 * 2 + usize::cast_from(keys[turn] == threshold);
            marks[place].fetch_or(1u32 << (index % 32) as u32);
        }
    }
    sync_cube();

    let (above_marks, equal_marks) = (marks[2 * unit].load(), marks[2 * unit + 1].load());
    let own = (above_marks.count_ones() << 16) + equal_marks.count_ones();
    let mut scratch = Shared::<[u32]>::new_slice(units);
    let earlier = sum_before(own, &mut scratch, units);
    let mut equal = earlier & 0xffff;
    let mut item = column.first_item + ((earlier >> 16) + min(equal, ties)) as usize;
    let mut left = above_marks | equal_marks;
    while left != 0 {
        let below = (left ^ (left - 1)) >> 1;
        let is_equal = equal_marks & (below + 1) != 0;
        if !is_equal || equal < ties {
            chosen[item] = 32 * UNIT_POS + below.count_ones();
            item += 1;
        }
        equal += u32::cast_from(is_equal);
        left &= left - 1;
    }
}

/// How many of the cube's keys are at least `floor`. Every unit must call it, with a zeroed `count`.
#[cube]
fn count_from<W: Int>(keys: &Array<W>, floor: W, count: &Atomic<u32>) -> u32 {
    let mut own = 0u32;
    #[unroll]
    for turn in 0..KEYS_PER_UNIT {
        own += u32::cast_from(keys[turn] >= floor);
    }
    count.fetch_add(own);
    sync_cube();
    count.load()
}
