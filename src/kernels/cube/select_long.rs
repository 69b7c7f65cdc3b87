//! Finds each long column's k largest magnitudes by radix select, and lists them by rising index.
//!
//! A key is a value's bit pattern without its sign. Histograms of one byte of the keys at a time
//! narrow down the k-th largest. That takes two launches per byte, with a cube for each chunk.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::columns::{Column, ColumnTable, column_at};
use super::launch::{Grid, allocate, buffer, cube_units, element_types, zeros};
use crate::layout::Precision;

const CHUNK_LEN: usize = 4096;
const BINS: usize = 256;

/// Returns the `entries` chosen indices, each counted from the start of its column.
pub(super) fn choose(
    values: &CubeTensor,
    table: &ColumnTable,
    entries: usize,
    precision: Precision,
) -> CubeTensor {
    let (client, types) = (&values.client, element_types(precision));
    let chunks = table.longest.div_ceil(CHUNK_LEN);
    let units = cube_units(values);
    let per_column = || Grid::of_cubes(values, table.count, units);
    let per_chunk = || Grid::of_cubes(values, table.count * chunks, units);

    // For each column, the k-th largest key and how many of its equals are still wanted.
    let thresholds = allocate(values, table.count, precision.word());
    let ties = allocate(values, table.count, DType::U32);
    // For each chunk, the keys above and at the threshold in the chunks before it.
    let before = allocate(values, 2 * table.count * chunks, DType::U32);
    let runs = || buffer(&table.runs);

    let histograms = zeros(values, table.count * BINS, DType::U32);
    for byte in (0..precision.bytes()).rev() {
        let is_first = u32::from(byte + 1 == precision.bytes());
        let Grid { count, dim } = per_chunk();
        count_chunks::launch(
            client,
            count,
            dim,
            buffer(values),
            runs(),
            buffer(&thresholds),
            buffer(&histograms),
            chunks,
            byte,
            is_first,
            units,
            types,
        );
        let Grid { count, dim } = per_column();
        narrow_long::launch(
            client,
            count,
            dim,
            runs(),
            buffer(&histograms),
            buffer(&thresholds),
            buffer(&ties),
            byte,
            is_first,
            units,
            types[1],
        );
    }
    let Grid { count, dim } = per_chunk();
    tally_chunks::launch(
        client,
        count,
        dim,
        buffer(values),
        runs(),
        buffer(&thresholds),
        buffer(&before),
        chunks,
        units,
        types,
    );
    let Grid { count, dim } = per_column();
    accumulate_tallies::launch(client, count, dim, buffer(&before), chunks, units);

    let chosen = allocate(values, entries, DType::U32);
    let Grid { count, dim } = per_chunk();
    list_chosen::launch(
        client,
        count,
        dim,
        buffer(values),
        runs(),
        buffer(&thresholds),
        buffer(&ties),
        buffer(&before),
        buffer(&chosen),
        chunks,
        units,
        types,
    );
    chosen
}

#[cube(launch)]
fn count_chunks<F: Float, W: Int>(
    values: &[F],
    runs: &[u32],
    thresholds: &[W],
    histograms: &mut [Atomic<u32>],
    chunks: usize,
    byte: usize,
    is_first: u32,
    #[comptime] units: usize,
    #[define(F, W)] _types: [ElemType; 2],
) {
    if CUBE_POS / chunks >= thresholds.len() {
        terminate!();
    }
    let column = column_at(runs, CUBE_POS / chunks);
    let prefix = select(is_first == 1, W::new(0), thresholds[column.index]);
    let mut histogram = Shared::<[Atomic<u32>]>::new_slice(BINS);
    count_digits::<F, W>(
        values,
        &column,
        CUBE_POS % chunks,
        prefix,
        byte,
        &mut histogram,
        units,
    );
    for round in 0..BINS / units {
        let bin = round * units + UNIT_POS as usize;
        let count = histogram[bin].load();
        if count > 0 {
            histograms[column.index * BINS + bin].fetch_add(count);
        }
    }
}

#[cube(launch)]
fn narrow_long<W: Int>(
    runs: &[u32],
    histograms: &mut [Atomic<u32>],
    thresholds: &mut [W],
    ties: &mut [u32],
    byte: usize,
    is_first: u32,
    #[comptime] units: usize,
    #[define(W)] _type: ElemType,
) {
    if CUBE_POS >= ties.len() {
        terminate!();
    }
    let column = column_at(runs, CUBE_POS);
    let prefix = select(is_first == 1, W::new(0), thresholds[CUBE_POS]);
    let wanted = select(is_first == 1, column.items as u32, ties[CUBE_POS]);
    let mut scratch = Shared::<[u32]>::new_slice(units + 2);
    let (digit, left) = pick_digit(&*histograms, CUBE_POS * BINS, wanted, &mut scratch, units);
    // Every unit has read its bins and `ties` by now, and may not see them change before.
    sync_storage();
    for round in 0..BINS / units {
        histograms[CUBE_POS * BINS + round * units + UNIT_POS as usize].store(0);
    }
    if UNIT_POS == 0 {
        thresholds[CUBE_POS] = prefix | W::cast_from(digit) << W::cast_from(8 * byte);
        ties[CUBE_POS] = left;
    }
}

#[cube(launch)]
fn tally_chunks<F: Float, W: Int>(
    values: &[F],
    runs: &[u32],
    thresholds: &[W],
    tallies: &mut [u32],
    chunks: usize,
    #[comptime] units: usize,
    #[define(F, W)] _types: [ElemType; 2],
) {
    if CUBE_POS / chunks >= thresholds.len() {
        terminate!();
    }
    let column = column_at(runs, CUBE_POS / chunks);
    let (first, end) = stretch(&column, CUBE_POS % chunks, units);
    let own = tally::<F, W>(values, first, end, thresholds[column.index]);
    let mut scratch = Shared::<[u32]>::new_slice(units);
    let total = sum_before(own, &mut scratch, units) + own;
    if UNIT_POS as usize == units - 1 {
        tallies[2 * CUBE_POS] = total >> 16;
        tallies[2 * CUBE_POS + 1] = total & 0xffff;
    }
}

/// Replaces each chunk's tallies with the sums of those before it in its column.
#[cube(launch)]
fn accumulate_tallies(tallies: &mut [u32], chunks: usize, #[comptime] units: usize) {
    if CUBE_POS >= tallies.len() / 2 / chunks {
        terminate!();
    }
    let share = chunks.div_ceil(units);
    let first = CUBE_POS * chunks + min(UNIT_POS as usize * share, chunks);
    let end = min(first + share, (CUBE_POS + 1) * chunks);
    let mut scratch = Shared::<[u32]>::new_slice(units);
    for field in 0..2usize {
        let mut own = 0u32;
        for chunk in first..end {
            own += tallies[2 * chunk + field];
        }
        let mut sum = sum_before(own, &mut scratch, units);
        for chunk in first..end {
            let count = tallies[2 * chunk + field];
            tallies[2 * chunk + field] = sum;
            sum += count;
        }
    }
}

#[cube(launch)]
fn list_chosen<F: Float, W: Int>(
    values: &[F],
    runs: &[u32],
    thresholds: &[W],
    ties: &[u32],
    before: &[u32],
    chosen: &mut [u32],
    chunks: usize,
    #[comptime] units: usize,
    #[define(F, W)] _types: [ElemType; 2],
) {
    if CUBE_POS / chunks >= ties.len() {
        terminate!();
    }
    let column = column_at(runs, CUBE_POS / chunks);
    let (threshold, wanted) = (thresholds[column.index], ties[column.index]);
    let (first, end) = stretch(&column, CUBE_POS % chunks, units);
    let mut scratch = Shared::<[u32]>::new_slice(units);
    let earlier = sum_before(
        tally::<F, W>(values, first, end, threshold),
        &mut scratch,
        units,
    );
    let mut above = before[2 * CUBE_POS] + (earlier >> 16);
    let mut equal = before[2 * CUBE_POS + 1] + (earlier & 0xffff);
    for index in first..end {
        let key = key_of::<F, W>(values[index]);
        if key > threshold || (key == threshold && equal < wanted) {
            chosen[column.first_item + (above + min(equal, wanted)) as usize] =
                (index - column.start) as u32;
        }
        above += u32::cast_from(key > threshold);
        equal += u32::cast_from(key == threshold);
    }
}

#[cube]
pub(super) fn key_of<F: Float, W: Int>(value: F) -> W {
    (W::reinterpret(value) << W::new(1)) >> W::new(1)
}

/// Fills `histogram` with byte `byte` of a chunk's keys whose higher bytes are those of `prefix`.
#[cube]
fn count_digits<F: Float, W: Int>(
    values: &[F],
    column: &Column,
    chunk: usize,
    prefix: W,
    byte: usize,
    histogram: &mut [Atomic<u32>],
    #[comptime] units: usize,
) {
    for round in 0..BINS / units {
        histogram[round * units + UNIT_POS as usize].store(0);
    }
    sync_cube();
    let end = min((chunk + 1) * CHUNK_LEN, column.len);
    let mut index = chunk * CHUNK_LEN + UNIT_POS as usize;
    while index < end {
        let digit =
            (key_of::<F, W>(values[column.start + index]) ^ prefix) >> W::cast_from(8 * byte);
        if digit < W::new(256) {
            histogram[usize::cast_from(digit)].fetch_add(1);
        }
        index += units;
    }
    sync_cube();
}

/// The bin that holds the `wanted`-th largest key, and that key's rank within it.
#[cube]
fn pick_digit(
    histogram: &[Atomic<u32>],
    start: usize,
    wanted: u32,
    scratch: &mut [u32],
    #[comptime] units: usize,
) -> (u32, u32) {
    let share = comptime!(BINS / units);
    let top = BINS - 1 - UNIT_POS as usize * share;
    let mut own = 0u32;
    for step in 0..share {
        own += histogram[start + top - step].load();
    }
    let mut above = sum_before(own, scratch, units);
    for step in 0..share {
        let count = histogram[start + top - step].load();
        if above < wanted && wanted <= above + count {
            scratch[units] = (top - step) as u32;
            scratch[units + 1] = wanted - above;
        }
        above += count;
    }
    sync_cube();
    (scratch[units], scratch[units + 1])
}

/// This unit's consecutive part of a chunk, as indices into all values.
#[cube]
fn stretch(column: &Column, chunk: usize, #[comptime] units: usize) -> (usize, usize) {
    let share = min(column.len, CHUNK_LEN).div_ceil(units);
    let end = min((chunk + 1) * CHUNK_LEN, column.len);
    let first = min(chunk * CHUNK_LEN + UNIT_POS as usize * share, end);
    (column.start + first, column.start + min(first + share, end))
}

/// The keys above `threshold` in the high half, and those at it in the low half.
#[cube]
fn tally<F: Float, W: Int>(values: &[F], first: usize, end: usize, threshold: W) -> u32 {
    let mut counts = 0u32;
    for index in first..end {
        let key = key_of::<F, W>(values[index]);
        counts += (u32::cast_from(key > threshold) << 16) + u32::cast_from(key == threshold);
    }
    counts
}

/// The sum of `own` over the units before this one. Every unit of the cube must call it.
#[cube]
pub(super) fn sum_before(own: u32, scratch: &mut [u32], #[comptime] units: usize) -> u32 {
    let unit = UNIT_POS as usize;
    let mut sum = own;
    let mut stride = 1usize;
    while stride < units {
        scratch[unit] = sum;
        sync_cube();
        if unit >= stride {
            sum += scratch[unit - stride];
        }
        sync_cube();
        stride *= 2;
    }
    sum - own
}
