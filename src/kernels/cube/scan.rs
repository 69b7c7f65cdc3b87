//! One read-only pass for each tensor's largest magnitude, and its checksum or the sum of its squares.

use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::cube_shape::{CubeShape, cube_max, cube_sum, exchange};
use super::floats::{largest_lane, magnitudes};
use super::launch::{Grid, allocate, buffer, element_types, lanes_for, most_cube_units};
use crate::layout::{Precision, SCAN_GROUP, ScanSum, scan_parts};

/// Vectors that a unit asks for at once, to hide the latency of memory.
const LOADS: usize = 4;

const INDEX_FACTOR: u32 = ScanSum::INDEX_FACTOR;
const FIRST_MIXER: u32 = ScanSum::MIXERS[0];
const SECOND_MIXER: u32 = ScanSum::MIXERS[1];

/// For each part of the first `count` tensors, the largest bit pattern without its sign, and the
/// bits of its `sum`.
pub(crate) fn scan(
    tensors: [CubeTensor; SCAN_GROUP],
    count: usize,
    sum: ScanSum,
    precision: Precision,
) -> CubeTensor {
    let tensors = tensors.map(into_contiguous);
    let lens = tensors.each_ref().map(|tensor| tensor.meta.num_elements());
    let [first_end, second_end, third_end, parts] = std::array::from_fn(|last| {
        let scanned = &lens[..count.min(last + 1)];
        scanned.iter().map(|&len| scan_parts(len)).sum::<usize>()
    });
    let [first, second, third, fourth] = &tensors;
    let results = allocate(first, 2 * parts, precision.word());
    // There are few parts, so only large cubes fill the device.
    let shape = CubeShape::of(first, precision).with_units(most_cube_units(first));
    let grid = Grid::of_cubes(first, parts, shape.units);
    // The bits of all lengths together are a multiple of what divides each.
    let lanes = lanes_for(
        &tensors.each_ref(),
        lens.iter().fold(0, |all, len| all | len),
    );
    // SAFETY: the kernel clamps its reads, and there is one cube for each part, on one axis.
    unsafe {
        scan_part::launch_unchecked(
            &first.client,
            grid.count,
            grid.dim,
            lanes,
            buffer(first),
            buffer(second),
            buffer(third),
            buffer(fourth),
            buffer(&results),
            first_end,
            second_end,
            third_end,
            sum,
            precision.bits() / 2,
            shape,
            element_types(precision),
        );
    }
    results
}

/// Each tensor's parts end at the cube of that name.
#[cube(launch_unchecked)]
fn scan_part<F: Float, W: Int, N: Size>(
    first: &[Vector<W, N>],
    second: &[Vector<W, N>],
    third: &[Vector<W, N>],
    fourth: &[Vector<W, N>],
    results: &mut [W],
    first_end: usize,
    second_end: usize,
    third_end: usize,
    #[comptime] sum: ScanSum,
    #[comptime] half_bits: u32,
    #[comptime] shape: CubeShape,
    #[define(F, W)] _types: [ElemType; 2],
) {
    let (mut found, end) = (Array::<Vector<W, N>>::new(2usize), results.len() / 2);
    if CUBE_POS < first_end {
        pass::<F, W, N>(first, 0, first_end, &mut found, sum, half_bits, shape);
    } else if CUBE_POS < second_end {
        pass::<F, W, N>(
            second, first_end, second_end, &mut found, sum, half_bits, shape,
        );
    } else if CUBE_POS < third_end {
        pass::<F, W, N>(
            third, second_end, third_end, &mut found, sum, half_bits, shape,
        );
    } else {
        pass::<F, W, N>(fourth, third_end, end, &mut found, sum, half_bits, shape);
    }
    let largest = cube_max::<W>(largest_lane::<W, N>(found[0]), shape);
    let total = total_of::<F, W, N>(found[1], sum, shape);
    if UNIT_POS == 0 {
        results[2 * CUBE_POS] = largest;
        results[2 * CUBE_POS + 1] = total;
    }
}

/// The total of all lanes in the cube. All its units must call it.
#[cube]
fn total_of<F: Float, W: Int, N: Size>(
    sums: Vector<W, N>,
    #[comptime] sum: ScanSum,
    #[comptime] shape: CubeShape,
) -> W {
    let mut total = W::new(0);
    if comptime!(sum == ScanSum::Checksum) {
        #[unroll]
        for lane in 0..N::value() {
            total += sums.extract(lane);
        }
        total = cube_sum::<W>(total, shape);
    } else if comptime!(sum == ScanSum::Squares) {
        let mut squares = F::new(0.0f32);
        #[unroll]
        for lane in 0..N::value() {
            squares += F::reinterpret(sums.extract(lane));
        }
        for round in 0..comptime!(shape.units.ilog2() as usize) {
            squares += exchange::<F>(squares, 1usize << round, shape);
        }
        total = W::reinterpret(squares);
    }
    total
}

/// Finds the largest and the sum in this unit's share of `patterns`, which the cubes from
/// `first_cube` to `end` divide.
#[cube]
fn pass<F: Float, W: Int, N: Size>(
    patterns: &[Vector<W, N>],
    first_cube: usize,
    end: usize,
    found: &mut Array<Vector<W, N>>,
    #[comptime] sum: ScanSum,
    #[comptime] half_bits: u32,
    #[comptime] shape: CubeShape,
) {
    let (len, per_cube) = (patterns.len(), comptime!(LOADS * shape.units));
    let zero = Vector::<W, N>::new(W::new(0));
    let mut largest = zero;
    let mut sums = zero;
    let start = (CUBE_POS - first_cube) * per_cube + UNIT_POS as usize;
    for first in range_stepped(start, len, (end - first_cube) * per_cube) {
        #[unroll]
        for load in 0..LOADS {
            let index = first + load * shape.units;
            let pattern = patterns[min(index, len - 1)];
            largest = max(largest, magnitudes::<W, N>(pattern));
            if comptime!(sum == ScanSum::Checksum) {
                sums += select(index < len, hashes::<W, N>(pattern, index, half_bits), zero);
            } else if comptime!(sum == ScanSum::Squares) {
                let values = Vector::<F, N>::reinterpret(select(index < len, pattern, zero));
                let squares = fma(values, values, Vector::<F, N>::reinterpret(sums));
                sums = Vector::<W, N>::reinterpret(squares);
            }
        }
    }
    found[0] = largest;
    found[1] = sums;
}

/// What [`ScanSum::Checksum`] adds up, for the vector at `index`.
#[cube]
fn hashes<W: Int, N: Size>(
    patterns: Vector<W, N>,
    index: usize,
    #[comptime] half_bits: u32,
) -> Vector<W, N> {
    let mut indices = patterns;
    #[unroll]
    for lane in 0..N::value() {
        indices.insert(lane, W::cast_from(index * N::value() + lane));
    }
    let half = Vector::new(W::cast_from(half_bits));
    let start = patterns + indices * Vector::new(W::cast_from(INDEX_FACTOR));
    let once = (start ^ (start >> half)) * Vector::new(W::cast_from(FIRST_MIXER));
    let twice = (once ^ (once >> half)) * Vector::new(W::cast_from(SECOND_MIXER));
    twice ^ (twice >> half)
}
