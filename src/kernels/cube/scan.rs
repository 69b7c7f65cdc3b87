//! One read-only pass for each tensor's largest magnitude and a checksum.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::crew::{Crew, cube_max, cube_sum};
use super::floats::{largest_lane, magnitudes};
use super::launch::{Grid, allocate, buffer, lanes_for, most_cube_units};
use crate::layout::{Precision, SCAN_GROUP, scan_parts};

/// Vectors that a unit asks for at once, to hide the latency of memory.
const LOADS: usize = 4;

/// For each part of the first `count` tensors, the largest bit pattern without its sign and the
/// wrapping sum of all patterns.
pub(crate) fn scan(
    tensors: [CubeTensor; SCAN_GROUP],
    count: usize,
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
    let crew = Crew::of(first, precision).with_units(most_cube_units(first));
    let grid = Grid::of_cubes(first, parts, crew.units);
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
            crew,
            dtype_to_storage_type(precision.word()),
        );
    }
    results
}

/// Each tensor's parts end at the cube of that name.
#[cube(launch_unchecked)]
fn scan_part<W: Int, N: Size>(
    first: &[Vector<W, N>],
    second: &[Vector<W, N>],
    third: &[Vector<W, N>],
    fourth: &[Vector<W, N>],
    results: &mut [W],
    first_end: usize,
    second_end: usize,
    third_end: usize,
    #[comptime] crew: Crew,
    #[define(W)] _type: ElemType,
) {
    let mut found = Array::<Vector<W, N>>::new(2usize);
    if CUBE_POS < first_end {
        pass::<W, N>(first, 0, first_end, &mut found, crew);
    } else if CUBE_POS < second_end {
        pass::<W, N>(second, first_end, second_end, &mut found, crew);
    } else if CUBE_POS < third_end {
        pass::<W, N>(third, second_end, third_end, &mut found, crew);
    } else {
        pass::<W, N>(fourth, third_end, results.len() / 2, &mut found, crew);
    }
    let (largest, sums) = (found[0], found[1]);

    let mut sum = W::new(0);
    #[unroll]
    for lane in 0..N::value() {
        sum += sums.extract(lane);
    }
    let largest = cube_max::<W>(largest_lane::<W, N>(largest), crew);
    let sum = cube_sum::<W>(sum, crew);
    if UNIT_POS == 0 {
        results[2 * CUBE_POS] = largest;
        results[2 * CUBE_POS + 1] = sum;
    }
}

/// Finds the largest and the sum in this unit's share of `patterns`, which the cubes from
/// `first_cube` to `end` divide.
#[cube]
fn pass<W: Int, N: Size>(
    patterns: &[Vector<W, N>],
    first_cube: usize,
    end: usize,
    found: &mut Array<Vector<W, N>>,
    #[comptime] crew: Crew,
) {
    let (len, per_cube) = (patterns.len(), comptime!(LOADS * crew.units));
    let zero = Vector::<W, N>::new(W::new(0));
    let mut largest = zero;
    let mut sums = zero;
    let start = (CUBE_POS - first_cube) * per_cube + UNIT_POS as usize;
    for first in range_stepped(start, len, (end - first_cube) * per_cube) {
        #[unroll]
        for load in 0..LOADS {
            let index = first + load * crew.units;
            let pattern = patterns[min(index, len - 1)];
            largest = max(largest, magnitudes::<W, N>(pattern));
            sums += select(index < len, pattern, zero);
        }
    }
    found[0] = largest;
    found[1] = sums;
}
