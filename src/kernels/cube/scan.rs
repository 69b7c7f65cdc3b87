//! One read-only pass for a tensor's largest magnitude and a checksum.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::crew::{Crew, cube_max, cube_sum};
use super::floats::{largest_lane, magnitudes};
use super::launch::{Grid, allocate, buffer, lanes_for, most_cube_units};
use crate::layout::{Precision, scan_parts};

/// Vectors that a unit asks for at once, to hide the latency of memory.
const LOADS: usize = 4;

/// For each part, the largest bit pattern without its sign and the wrapping sum of all patterns.
pub(crate) fn scan(values: CubeTensor, precision: Precision) -> CubeTensor {
    let values = into_contiguous(values);
    let len = values.meta.num_elements();
    let results = allocate(&values, 2 * scan_parts(len), precision.word());
    // There are few parts, so only large cubes fill the device.
    let crew = Crew::of(&values, precision).with_units(most_cube_units(&values));
    let Grid { count, dim } = Grid::of_cubes(&values, scan_parts(len), crew.units);
    // SAFETY: the kernel clamps its reads, and there is one cube for each part, on one axis.
    unsafe {
        scan_part::launch_unchecked(
            &values.client,
            count,
            dim,
            lanes_for(&[&values], len),
            buffer(&values),
            buffer(&results),
            crew,
            dtype_to_storage_type(precision.word()),
        );
    }
    results
}

#[cube(launch_unchecked)]
fn scan_part<W: Int, N: Size>(
    patterns: &[Vector<W, N>],
    results: &mut [W],
    #[comptime] crew: Crew,
    #[define(W)] _type: ElemType,
) {
    let (len, per_cube) = (patterns.len(), comptime!(LOADS * crew.units));
    let zero = Vector::<W, N>::new(W::new(0));
    let mut largest = zero;
    let mut sums = zero;
    let start = CUBE_POS * per_cube + UNIT_POS as usize;
    for first in range_stepped(start, len, results.len() / 2 * per_cube) {
        #[unroll]
        for load in 0..LOADS {
            let index = first + load * crew.units;
            let pattern = patterns[min(index, len - 1)];
            largest = max(largest, magnitudes::<W, N>(pattern));
            sums += select(index < len, pattern, zero);
        }
    }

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
