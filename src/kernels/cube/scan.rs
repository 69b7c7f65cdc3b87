//! One read-only pass for a tensor's largest magnitude and a checksum. It works on bit patterns,
//! since a GPU compiler may assume that no float is NaN.

use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::launch::{Grid, allocate, buffer, cube_units, element_types};
use crate::layout::{Precision, scan_parts};

/// For each part, the largest bit pattern without its sign and the wrapping sum of all patterns.
pub(crate) fn scan(values: CubeTensor, precision: Precision) -> CubeTensor {
    let values = into_contiguous(values);
    let parts = scan_parts(values.meta.num_elements());
    let results = allocate(&values, 2 * parts, precision.word());
    let units = cube_units(&values);
    let grid = Grid::covering(&values, parts * units);
    scan_part::launch(
        &values.client,
        grid.count,
        grid.dim,
        buffer(&values),
        buffer(&results),
        units,
        element_types(precision),
    );
    results
}

#[cube(launch)]
fn scan_part<F: Float, W: Int>(
    values: &[F],
    results: &mut [W],
    #[comptime] units: usize,
    #[define(F, W)] _types: [ElemType; 2],
) {
    let one = W::new(1);
    let mut largest = W::new(0);
    let mut sum = W::new(0);
    let mut index = ABSOLUTE_POS;
    while index < values.len() {
        let word = W::reinterpret(values[index]);
        largest = max(largest, (word << one) >> one);
        sum += word;
        index += results.len() / 2 * units;
    }

    let unit = UNIT_POS as usize;
    let mut shared = Shared::<[W]>::new_slice(2 * units);
    #[unroll]
    for round in 0..comptime!(units.ilog2() as usize) {
        let stride = units >> (round + 1);
        if unit >= stride && unit < 2 * stride {
            shared[unit] = largest;
            shared[units + unit] = sum;
        }
        sync_cube();
        if unit < stride {
            largest = max(largest, shared[unit + stride]);
            sum += shared[units + unit + stride];
        }
    }
    if unit == 0 {
        results[2 * CUBE_POS] = largest;
        results[2 * CUBE_POS + 1] = sum;
    }
}
