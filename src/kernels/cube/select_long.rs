//! Finds each long column's k largest magnitudes by radix select, and lists them by rising index.
//!
//! A key is a value's bit pattern without its sign. Histograms of one byte of the keys at a time
//! narrow down the k-th largest. That takes two launches per byte, with a cube for each chunk.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::columns::{Column, ColumnTable, Table, column_at};
use super::cube_shape::{CubeShape, cube_sum, sum_before};
use super::floats::magnitudes;
use super::launch::{Grid, allocate, buffer, element_types, lanes_for, scalar, zeros};
use crate::layout::Precision;

const CHUNK_LEN: usize = 4096;
const BINS: usize = 256;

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
    let (client, [float, word]) = (&values.client, element_types(precision));
    let len = values.meta.num_elements();
    let lanes = lanes_for(&[input, values], len);
    let Grid { count, dim } = Grid::covering(values, len / lanes);
    let (source, sums, scale) = (buffer(input), buffer(values), scalar(scale, precision));
    // SAFETY: the two tensors have one length, to which the kernel holds its index.
    unsafe { add_input::launch_unchecked(client, count, dim, lanes, source, sums, scale, float) };

    let chunks = table.longest.div_ceil(CHUNK_LEN);
    let shape = CubeShape::of(values, precision);
    let lanes = lanes_for(&[values], table.common_len());
    let per_column = || Grid::of_cubes(values, table.count, shape.units);
    let per_chunk = || Grid::of_cubes(values, table.count * chunks, shape.units);

    // For each column, the k-th largest key and how many of its equals are still wanted.
    let state = || [precision.word(), DType::U32].map(|dtype| allocate(values, table.count, dtype));
    let [mut thresholds, mut ties] = state();
    // For each chunk, the keys above and at the threshold in the chunks before it.
    let before = allocate(values, 2 * table.count * chunks, DType::U32);

    let histograms = zeros(values, table.count * BINS, DType::U32);
    for byte in (0..precision.bytes()).rev() {
        let is_first = u32::from(byte + 1 == precision.bytes());
        let Grid { count, dim } = per_chunk();
        // SAFETY: a chunk lies within its column, and a digit is tested before it picks a bin.
        unsafe {
            count_chunks::launch_unchecked(
                client,
                count,
                dim,
                lanes,
                buffer(values),
                table.argument(),
                buffer(&thresholds),
                buffer(&histograms),
                chunks,
                byte,
                is_first,
                shape,
                word,
            );
        }
        // Writing in place would need a barrier for storage, which CubeCL's CPU runtime lacks.
        let [next_thresholds, next_ties] = state();
        let Grid { count, dim } = per_column();
        narrow_long::launch(
            client,
            count,
            dim,
            table.argument(),
            buffer(&histograms),
            buffer(&thresholds),
            buffer(&ties),
            buffer(&next_thresholds),
            buffer(&next_ties),
            byte,
            is_first,
            shape,
            word,
        );
        (thresholds, ties) = (next_thresholds, next_ties);
    }
    let Grid { count, dim } = per_chunk();
    // SAFETY: a chunk lies within its column, and has two tallies.
    unsafe {
        tally_chunks::launch_unchecked(
            client,
            count,
            dim,
            lanes,
            buffer(values),
            table.argument(),
            buffer(&thresholds),
            buffer(&before),
            chunks,
            shape,
            word,
        );
    }
    let Grid { count, dim } = per_column();
    accumulate_tallies::launch(client, count, dim, buffer(&before), chunks, shape);

    let chosen = allocate(values, entries, DType::U32);
    let Grid { count, dim } = per_chunk();
    // SAFETY: as for the tallies, which leave exactly a column's items to be listed.
    unsafe {
        list_chosen::launch_unchecked(
            client,
            count,
            dim,
            lanes,
            buffer(values),
            table.argument(),
            buffer(&thresholds),
            buffer(&ties),
            buffer(&before),
            buffer(&chosen),
            chunks,
            shape,
            word,
        );
    }
    chosen
}

#[cube(launch_unchecked)]
fn add_input<F: Float, N: Size>(
    input: &[Vector<F, N>],
    values: &mut [Vector<F, N>],
    scale: InputScalar,
    #[define(F)] _type: ElemType,
) {
    let index = ABSOLUTE_POS;
    if index < values.len() {
        values[index] = fma(values[index], Vector::new(scale.get::<F>()), input[index]);
    }
}

/// Counts byte `byte` of the keys whose higher bytes are the threshold's.
#[cube(launch_unchecked)]
fn count_chunks<W: Int, N: Size>(
    patterns: &[Vector<W, N>],
    table: &Table,
    thresholds: &[W],
    histograms: &mut [Atomic<u32>],
    chunks: usize,
    byte: usize,
    is_first: u32,
    #[comptime] shape: CubeShape,
    #[define(W)] _type: ElemType,
) {
    if CUBE_POS / chunks >= table.columns {
        terminate!();
    }
    let (column, unit) = (column_at(table, CUBE_POS / chunks), UNIT_POS as usize);
    let prefix = Vector::new(select(is_first == 1, W::new(0), thresholds[column.index]));
    let histogram = Shared::<[Atomic<u32>]>::new_slice(BINS);
    for bin in range_stepped(unit, BINS, shape.units) {
        histogram[bin].store(0);
    }
    sync_cube();
    let (first, end) = chunk_of::<N>(&column, CUBE_POS % chunks);
    let shift = Vector::new(W::cast_from(8 * byte));
    // All units take every turn. Mesa 22 loses counts if they leave this loop apart.
    for start in range_stepped(first, end, shape.units) {
        let index = start + unit;
        let digits = (magnitudes::<W, N>(patterns[min(index, end - 1)]) ^ prefix) >> shift;
        #[unroll]
        for lane in 0..N::value() {
            if index < end && digits.extract(lane) < W::new(256) {
                histogram[usize::cast_from(digits.extract(lane))].fetch_add(1);
            }
        }
    }
    sync_cube();
    for bin in range_stepped(unit, BINS, shape.units) {
        let count = histogram[bin].load();
        if count > 0 {
            histograms[column.index * BINS + bin].fetch_add(count);
        }
    }
}

/// Finds the bin that holds the wanted key, and that key's rank within it. Empties the bins.
#[cube(launch)]
fn narrow_long<W: Int>(
    table: &Table,
    histograms: &mut [Atomic<u32>],
    thresholds: &[W],
    ties: &[u32],
    next_thresholds: &mut [W],
    next_ties: &mut [u32],
    byte: usize,
    is_first: u32,
    #[comptime] shape: CubeShape,
    #[define(W)] _type: ElemType,
) {
    if CUBE_POS >= table.columns {
        terminate!();
    }
    let column = column_at(table, CUBE_POS);
    let prefix = select(is_first == 1, W::new(0), thresholds[CUBE_POS]);
    let wanted = select(is_first == 1, column.items as u32, ties[CUBE_POS]);

    let share = comptime!(BINS / shape.units);
    let top = BINS - 1 - UNIT_POS as usize * share;
    let mut own = 0u32;
    for step in 0..share {
        own += histograms[CUBE_POS * BINS + top - step].load();
    }
    let mut above = sum_before(own, shape);
    for step in 0..share {
        let bin = CUBE_POS * BINS + top - step;
        let count = histograms[bin].load();
        histograms[bin].store(0);
        if above < wanted && wanted <= above + count {
            next_thresholds[CUBE_POS] = prefix | W::cast_from(top - step) << W::cast_from(8 * byte);
            next_ties[CUBE_POS] = wanted - above;
        }
        above += count;
    }
}

#[cube(launch_unchecked)]
fn tally_chunks<W: Int, N: Size>(
    patterns: &[Vector<W, N>],
    table: &Table,
    thresholds: &[W],
    tallies: &mut [u32],
    chunks: usize,
    #[comptime] shape: CubeShape,
    #[define(W)] _type: ElemType,
) {
    if CUBE_POS / chunks >= table.columns {
        terminate!();
    }
    let column = column_at(table, CUBE_POS / chunks);
    let (first, end) = chunk_of::<N>(&column, CUBE_POS % chunks);
    let threshold = thresholds[column.index];
    let mut own = 0u32;
    for index in range_stepped(first + UNIT_POS as usize, end, shape.units) {
        own += tally::<W, N>(patterns[index], threshold);
    }
    let total = cube_sum::<u32>(own, shape);
    if UNIT_POS == 0 {
        tallies[2 * CUBE_POS] = total >> 16;
        tallies[2 * CUBE_POS + 1] = total & 0xffff;
    }
}

/// Replaces each chunk's tallies with the sums of those before it in its column.
#[cube(launch)]
fn accumulate_tallies(tallies: &mut [u32], chunks: usize, #[comptime] shape: CubeShape) {
    if CUBE_POS >= tallies.len() / 2 / chunks {
        terminate!();
    }
    let share = chunks.div_ceil(shape.units);
    let first = CUBE_POS * chunks + min(UNIT_POS as usize * share, chunks);
    let end = min(first + share, (CUBE_POS + 1) * chunks);
    for field in 0..2usize {
        let mut own = 0u32;
        for chunk in first..end {
            own += tallies[2 * chunk + field];
        }
        let mut sum = sum_before(own, shape);
        for chunk in first..end {
            let count = tallies[2 * chunk + field];
            tallies[2 * chunk + field] = sum;
            sum += count;
        }
    }
}

#[cube(launch_unchecked)]
fn list_chosen<W: Int, N: Size>(
    patterns: &[Vector<W, N>],
    table: &Table,
    thresholds: &[W],
    ties: &[u32],
    before: &[u32],
    chosen: &mut [u32],
    chunks: usize,
    #[comptime] shape: CubeShape,
    #[define(W)] _type: ElemType,
) {
    if CUBE_POS / chunks >= table.columns {
        terminate!();
    }
    let column = column_at(table, CUBE_POS / chunks);
    let (threshold, wanted) = (thresholds[column.index], ties[column.index]);
    // Each unit takes a consecutive part, so that it can list by rising index.
    let (chunk_start, chunk_end) = chunk_of::<N>(&column, CUBE_POS % chunks);
    let share = (chunk_end - chunk_start).div_ceil(shape.units);
    let first = min(chunk_start + UNIT_POS as usize * share, chunk_end);
    let end = min(first + share, chunk_end);

    let mut own = 0u32;
    for index in first..end {
        own += tally::<W, N>(patterns[index], threshold);
    }
    let earlier = sum_before(own, shape);
    let mut above = before[2 * CUBE_POS] + (earlier >> 16);
    let mut equal = before[2 * CUBE_POS + 1] + (earlier & 0xffff);
    for index in first..select(own > 0, end, first) {
        let keys = magnitudes::<W, N>(patterns[index]);
        #[unroll]
        for lane in 0..N::value() {
            let key = keys.extract(lane);
            if key > threshold || (key == threshold && equal < wanted) {
                chosen[column.first_item + (above + min(equal, wanted)) as usize] =
                    (index * N::value() + lane - column.start) as u32;
            }
            above += u32::cast_from(key > threshold);
            equal += u32::cast_from(key == threshold);
        }
    }
}

/// Where a chunk starts and ends among all vectors. Beyond its column's end it is empty.
#[cube]
fn chunk_of<N: Size>(column: &Column, chunk: usize) -> (usize, usize) {
    let first = column.start + min(chunk * CHUNK_LEN, column.len);
    let end = column.start + min((chunk + 1) * CHUNK_LEN, column.len);
    (first / N::value(), end / N::value())
}

/// The keys above `threshold` in the high half, and those at it in the low half.
#[cube]
fn tally<W: Int, N: Size>(patterns: Vector<W, N>, threshold: W) -> u32 {
    let keys = magnitudes::<W, N>(patterns);
    let mut counts = 0u32;
    #[unroll]
    for lane in 0..N::value() {
        let key = keys.extract(lane);
        counts += (u32::cast_from(key > threshold) << 16) + u32::cast_from(key == threshold);
    }
    counts
}
