//! Top-K of short columns in one pass over memory. A cube keeps a column's magnitudes in registers,
//! and halves a range of them until it has the k-th largest.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::columns::{ColumnTable, Table, column_at};
use super::cube_shape::{CubeShape, cube_max, cube_sum, sum_before};
use super::floats::{largest_lane, magnitudes_of};
use super::launch::{Grid, WARP, allocate, buffer, cube_units, element_types, lanes_for, scalar};
use crate::layout::Precision;

const KEYS_PER_UNIT: usize = 16;

pub(super) fn fits(like: &CubeTensor, table: &ColumnTable) -> bool {
    units_for(table) <= cube_units(like)
}

fn units_for(table: &ColumnTable) -> usize {
    (table.longest.next_power_of_two() / KEYS_PER_UNIT).max(WARP)
}

/// Scales `values` and adds `input`. Returns the `entries` chosen indices, each counted from the
/// start of its column.
pub(super) fn add_and_choose(
    values: &CubeTensor,
    scale: f64,
    input: &CubeTensor,
    table: &ColumnTable,
    entries: usize,
    precision: Precision,
) -> CubeTensor {
    let chosen = allocate(values, entries, DType::U32);
    let shape = CubeShape::of(values, precision).with_units(units_for(table));
    let Grid { count, dim } = Grid::of_cubes(values, table.count, shape.units);
    // SAFETY: the kernel stays within its column and lists at most that column's items. Each round
    // of its search narrows the range, or is the last.
    unsafe {
        choose_short::launch_unchecked(
            &values.client,
            count,
            dim,
            lanes_for(&[input, values], table.common_len()),
            buffer(input),
            buffer(values),
            buffer(&chosen),
            table.argument(),
            scalar(scale, precision),
            shape,
            element_types(precision),
        );
    }
    chosen
}

#[cube(launch_unchecked)]
fn choose_short<F: Float, W: Int, N: Size>(
    input: &[Vector<F, N>],
    values: &mut [Vector<F, N>],
    chosen: &mut [u32],
    table: &Table,
    scale: InputScalar,
    #[comptime] shape: CubeShape,
    #[define(F, W)] _types: [ElemType; 2],
) {
    if CUBE_POS >= table.columns {
        terminate!();
    }
    let (column, unit) = (column_at(table, CUBE_POS), UNIT_POS as usize);
    let lanes = N::value();
    let turns = comptime!(KEYS_PER_UNIT / lanes);
    let (start, len, wanted) = (
        column.start / lanes,
        column.len / lanes,
        column.items as u32,
    );

    // All loads come before any store, so that they can be in flight together.
    let mut sums = Array::<Vector<F, N>>::new(turns);
    #[unroll]
    for turn in 0..turns {
        let index = start + min(turn * shape.units + unit, len - 1);
        sums[turn] = fma(values[index], Vector::new(scale.get::<F>()), input[index]);
    }
    let mut keys = Array::<Vector<W, N>>::new(turns);
    #[unroll]
    for turn in 0..turns {
        let is_live = turn * shape.units + unit < len;
        let key = magnitudes_of::<F, W, N>(sums[turn]);
        keys[turn] = select(is_live, key, Vector::new(W::new(0)));
        if is_live {
            values[start + turn * shape.units + unit] = sums[turn];
        }
    }

    // One bit per value, for those above the range and for those in it.
    let marks = Shared::<[Atomic<u32>]>::new_slice(2 * shape.units);
    marks[2 * unit].store(0);
    marks[2 * unit + 1].store(0);
    // Its barriers also come between those stores and the marking.
    let (low, high, ties) = search::<W, N>(&keys, wanted, turns, shape);
    #[unroll]
    for turn in 0..turns {
        let mut above = 0u32;
        let mut reaching = 0u32;
        #[unroll]
        for lane in 0..lanes {
            above |= u32::cast_from(keys[turn].extract(lane) > high) << lane as u32;
            reaching |= u32::cast_from(keys[turn].extract(lane) >= low) << lane as u32;
        }
        let first = (turn * shape.units + unit) * lanes;
        if reaching != 0 && first < column.len {
            marks[first / 32 * 2].fetch_or(above << (first % 32) as u32);
            marks[first / 32 * 2 + 1].fetch_or((reaching ^ above) << (first % 32) as u32);
        }
    }
    sync_cube();

    let (above_marks, tied_marks) = (marks[2 * unit].load(), marks[2 * unit + 1].load());
    let own = (above_marks.count_ones() << 16) + tied_marks.count_ones();
    let earlier = sum_before(own, shape);
    let mut tied = earlier & 0xffff;
    let mut item = column.first_item + ((earlier >> 16) + min(tied, ties)) as usize;
    let mut left = above_marks | tied_marks;
    while left != 0 {
        let below = (left ^ (left - 1)) >> 1;
        let is_tied = tied_marks & (below + 1) != 0;
        if !is_tied || tied < ties {
            chosen[item] = 32 * UNIT_POS + below.count_ones();
            item += 1;
        }
        tied += u32::cast_from(is_tied);
        left &= left - 1;
    }
}

/// Returns a range and a count. The `wanted` keys are all above the range, and the first so many in
/// it. All units of the cube must call it.
#[cube]
fn search<W: Int, N: Size>(
    keys: &Array<Vector<W, N>>,
    wanted: u32,
    #[comptime] turns: usize,
    #[comptime] shape: CubeShape,
) -> (W, W, u32) {
    let mut own = keys[0];
    #[unroll]
    for turn in 1..turns {
        own = max(own, keys[turn]);
    }
    let own = largest_lane::<W, N>(own);
    let mut high = cube_max::<W>(own, shape);
    // Every unit has a key that reaches this. It saves about half of the rounds.
    let least = high - cube_max::<W>(high - own, shape);
    let mut low = select(wanted as usize <= shape.units, least, W::new(0));
    let mut above = 0u32;

    // Rounds take turns with the two places, so one barrier in each is enough.
    let mut verdicts = Shared::<[u32]>::new_slice(2usize);
    let mut place = 0usize;
    loop {
        let middle = high - (high - low) / W::new(2);
        let mut own = 0u32;
        #[unroll]
        for turn in 0..turns {
            #[unroll]
            for lane in 0..N::value() {
                own += u32::cast_from(keys[turn].extract(lane) >= middle);
            }
        }
        let reaching = cube_sum::<u32>(own, shape);
        let is_enough = reaching >= wanted;
        low = select(is_enough, middle, low);
        high = select(is_enough, high, middle - W::new(1));
        above = select(is_enough, above, reaching);
        // All units agree, but WGSL wants proof of that before a barrier may depend on it.
        if UNIT_POS == 0 {
            verdicts[place] = u32::cast_from(reaching == wanted || low >= high);
        }
        if workgroup_uniform_load(&verdicts[place]) == 1 {
            break;
        }
        place ^= 1;
    }
    (low, high, wanted - above)
}
